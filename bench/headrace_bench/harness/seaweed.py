"""SeaweedFS as S3-compatible storage: on loopback, with dummy credentials and no telemetry."""

import json
import shutil
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from headrace.errors import Error
from headrace_bench.harness.process import ServerProcess, free_ports

ACCESS_KEY, SECRET_KEY, BUCKET = "dummy-access-key", "dummy-secret-key", "headrace"
_SERVICES = ("master", "volume", "filer", "s3")


class Seaweed(ServerProcess):
    """A running SeaweedFS, with its data and log in `folder`.

    Its bucket accepts objects once the constructor returns.
    """

    name = "SeaweedFS"

    def __init__(self, folder: Path, *, host: str = "127.0.0.1") -> None:
        if (weed := shutil.which("weed")) is None:
            raise Error("SeaweedFS is not installed: there is no `weed` on PATH")
        (data := folder / "data").mkdir(parents=True)
        keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        identity = {"name": "dummy", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
        (config := folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        flags: dict[str, object] = {
            "dir": data,
            "ip": host,
            "ip.bind": host,
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "s3.config": config,
            "s3.port.iceberg": 0,
            **ports,
        }
        options = [f"-{name}={value}" for name, value in flags.items()]
        command = [weed, f"-logdir={folder}", "server", "-s3", *options]
        super().__init__(command, folder / "seaweed.log")
        self._ports = list(ports.values())
        self.address = f"http://{host}:{ports['s3.port']}"
        connect = partial(
            S3Store,
            BUCKET,
            endpoint=self.address,
            aws_endpoint_url_s3=self.address,
            access_key_id=ACCESS_KEY,
            secret_access_key=SECRET_KEY,
            retry_config={"max_retries": 0},
        )
        self.store = connect(client_options={"allow_http": True})
        short_timeout_store = connect(
            client_options={"allow_http": True, "timeout": timedelta(seconds=0.5)}
        )
        # The first put makes the bucket, and the next has to wait while the master warms up.
        for _ in range(2):
            self._wait_for_start(partial(_takes_objects, short_timeout_store))

    def settings(self, prefix: str) -> dict[str, str]:
        """Return what a broker needs to keep its objects here."""
        return {
            "object_store": f"s3://{BUCKET}/{prefix}",
            "object_endpoint": self.address,
            "object_access_key": ACCESS_KEY,
            "object_secret_key": SECRET_KEY,
        }

    def stop(self) -> int:
        self.kill()  # The data is disposable, and a clean stop takes many seconds.
        return self.process.wait()

    def kill(self) -> None:
        super().kill()
        for port in self._ports:
            for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket.unlink(missing_ok=True)


def _takes_objects(store: S3Store) -> bool:
    with suppress(OSError, BaseError):
        store.put("ready", bytes(4096))
        return True
    return False
