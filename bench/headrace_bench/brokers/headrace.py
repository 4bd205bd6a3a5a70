"""Headrace, started as a user would start it."""

import re
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from headrace.address import Endpoint
from headrace.credentials import Credentials
from headrace.web_client import WebClient
from headrace_bench.brokers.process import BrokerProcess

_READY = re.compile(r"ready: Kafka on \S+:(\d+), HTTP on \S+:(\d+)\n")


class Headrace(BrokerProcess):
    """It keeps its data and its log in `folder`, and is ready once this returns."""

    name = "Headrace"
    credentials = Credentials()

    def __init__(self, folder: Path, launcher: Sequence[str] = (), /, **settings: object) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.data_dir = folder / "data"
        settings = {"data_dir": self.data_dir, "port": 0, "http_port": 0} | settings
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        command = [*launcher, sys.executable, "-P", "-m", "headrace", "serve", *flags]
        super().__init__(command, folder / "headrace.log")
        try:
            ready = self.wait_for(lambda: _READY.search(self.log), "start")
        except BaseException:
            self.stop()
            raise
        self.port, self.http_port = map(int, ready.groups())
        self.host = str(settings.get("peer_address", "127.0.0.1")).partition(":")[0]
        self.address = f"{self.host}:{self.port}"

    def report(self) -> Any:
        with closing(WebClient(Endpoint(self.host, self.http_port), self.credentials)) as web:
            return web.get_json("broker")

    def wait_until_spilled(self) -> None:
        self.wait_for(lambda: self.report()["unspilled_bytes"] == 0, "finish spilling")
