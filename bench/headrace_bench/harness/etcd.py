"""Running the `etcd` on PATH, alone or as a member of an etcd cluster."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from headrace.errors import Error
from headrace_bench.harness.process import ServerProcess, free_ports

_READY = re.compile("serving client traffic")
_ELECTION_TIMEOUT_MS = 500


class EtcdUnavailable(Error):
    pass


class MutualTls(NamedTuple):
    """The certificates for an etcd that requires clients to present one."""

    ca: Path
    identity: Path
    """etcd's key and certificate. Its gRPC gateway also uses them as a client's, so allow both."""


class Etcd(ServerProcess):
    """A running etcd, with its data and its log in `folder`.

    `ports` are the client port and the peer port, and `options` are further flags. The constructor
    waits until etcd is ready, except for a member of a cluster, which needs the others to start
    first. Such a member is given every member's peer port in `peer_ports`.
    """

    name = "etcd"

    def __init__(
        self,
        folder: Path,
        *,
        host: str = "127.0.0.1",
        ports: Sequence[int] = (),
        peer_ports: Sequence[int] = (),
        tls: MutualTls | None = None,
        options: Sequence[str] = (),
    ) -> None:
        if not (program := shutil.which("etcd")):
            raise EtcdUnavailable("etcd is not installed")
        folder.mkdir(parents=True, exist_ok=True)
        self.port, peer_port = ports or free_ports(2)
        self.address = f"{host}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        peers = {port: f"http://127.0.0.1:{port}" for port in peer_ports or [peer_port]}
        flags = {
            "name": peer_port,
            "data-dir": folder / "data",
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": peers[peer_port],
            "initial-advertise-peer-urls": peers[peer_port],
            "initial-cluster": ",".join(f"{port}={url}" for port, url in peers.items()),
            "election-timeout": _ELECTION_TIMEOUT_MS,
            "heartbeat-interval": _ELECTION_TIMEOUT_MS // 10,
            "logger": "zap",
        }
        if tls:
            flags |= {"cert-file": tls.identity, "key-file": tls.identity}
            flags |= {"trusted-ca-file": tls.ca, "client-cert-auth": "true"}
        self._command = [program, *(f"--{k}={v}" for k, v in flags.items()), *options]
        super().__init__(self._command, folder / "etcd.log")
        if not peer_ports:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        self._wait_for_start(lambda: _READY.search(self.log))

    def restart(self) -> None:
        """Kill etcd if it is running, and start it again on the same data and ports."""
        self.kill()
        super().__init__(self._command, self._log_path)
        self.wait_until_ready()

    def __exit__(self, *exception: object) -> None:
        self.kill()


@contextmanager
def etcd_cluster(folder: Path, size: int = 3) -> Iterator[list[Etcd]]:
    ports = free_ports(2 * size)
    with ExitStack() as stack:
        members = [
            stack.enter_context(
                Etcd(folder / str(i), ports=ports[i::size], peer_ports=ports[size:])
            )
            for i in range(size)
        ]
        for member in members:
            member.wait_until_ready()
        yield members
