"""Builds a `headrace serve` command, and waits for the log line that says the broker is ready."""

import re
import sys
from collections.abc import Mapping

from headrace.connection.address import Endpoint, parse_address
from headrace.embedding.child import Child

_READY = re.compile(r"ready: Kafka on (\S+), HTTP on (\S+)\n")


def serve_command(settings: Mapping[str, object]) -> list[str]:
    """Return the command for a broker. It takes any free ports, unless `settings` gives them."""
    given = {"port": 0, "http_port": 0, **settings}
    flags = [f"--set={name}={_text(value)}" for name, value in given.items()]
    return [sys.executable, "-P", "-m", "headrace", "serve", *flags]


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value)


def wait_until_ready(broker: Child) -> tuple[Endpoint, Endpoint]:
    """Return the broker's Kafka and HTTP addresses once it is ready. On failure, stop it."""
    try:
        ready = broker.wait_for(lambda: _READY.search(broker.log), "start")
    except BaseException:
        broker.stop()
        raise
    kafka, http = parse_address(",".join(ready.groups()))
    return kafka, http
