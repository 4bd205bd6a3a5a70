"""A Headrace broker in a child process, started with `headrace serve` as a user would."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from headrace.connection.address import Endpoint
from headrace.connection.credentials import Credentials
from headrace.connection.web_client import WebClient
from headrace.embedding.serving import serve_command, wait_until_ready
from headrace_bench.harness.process import ServerProcess


class Headrace(ServerProcess):
    """A running broker, with its data and log in `folder`, ready once the constructor returns.

    `launcher` is a prefix for the command line, and `settings` are the broker's.
    """

    name = "Headrace"
    credentials = Credentials()

    def __init__(self, folder: Path, launcher: Sequence[str] = (), /, **settings: object) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.data_dir = folder / "data"
        command = serve_command({"data_dir": self.data_dir} | settings)
        super().__init__([*launcher, *command], folder / "headrace.log")
        self.port, self.http_port = (endpoint.port for endpoint in wait_until_ready(self))
        self.host = str(settings.get("peer_address", "127.0.0.1")).partition(":")[0]
        self.address = f"{self.host}:{self.port}"

    def report(self) -> Any:
        """Return the broker's status from its HTTP API."""
        with closing(WebClient(Endpoint(self.host, self.http_port), self.credentials)) as web:
            return web.get_json("broker")

    def wait_until_spilled(self) -> None:
        """Wait until everything written to the hot tier is also on disk."""
        self.wait_for(lambda: self.report()["unspilled_bytes"] == 0, "finish spilling")
