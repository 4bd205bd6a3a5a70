"""`headrace serve` as another program sees it: a command, and the line that says it is ready."""

import re
import sys
from collections.abc import Mapping

from headrace.connection.address import Endpoint, parse_address
from headrace.embedding.child import Child

_READY = re.compile(r"ready: Kafka on (\S+), HTTP on (\S+)\n")


def serve_command(settings: Mapping[str, object]) -> list[str]:
    """Its ports are any free ones, unless `settings` names them."""
    given = {"port": 0, "http_port": 0, **settings}
    flags = [f"--set={name}={_text(value)}" for name, value in given.items()]
    return [sys.executable, "-P", "-m", "headrace", "serve", *flags]


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value)


def wait_until_ready(broker: Child) -> tuple[Endpoint, Endpoint]:
    """Return its Kafka and its HTTP address. If this raises, the broker has been stopped."""
    try:
        ready = broker.wait_for(lambda: _READY.search(broker.log), "start")
    except BaseException:
        broker.stop()
        raise
    kafka, http = parse_address(",".join(ready.groups()))
    return kafka, http
