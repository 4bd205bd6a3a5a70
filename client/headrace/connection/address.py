"""Parses the bootstrap addresses that a user gives, in the form of Kafka's `bootstrap.servers`."""

from typing import NamedTuple

from headrace.errors import InvalidArgument

DEFAULT_PORT = 9092
DEFAULT_ADDRESS = f"localhost:{DEFAULT_PORT}"


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(address: str) -> list[Endpoint]:
    """Parse a comma-separated list of `HOST:PORT`. The port defaults to 9092."""
    return [_parse_endpoint(part.strip()) for part in str(address).split(",")]


def _parse_endpoint(text: str) -> Endpoint:
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        host, port = text, str(DEFAULT_PORT)
    is_port = port.isdecimal() and len(port) < 10 and 0 < int(port) < 65536
    if not (host and "/" not in host and is_port):
        raise InvalidArgument(f"{text!r} is not an address; write it like {DEFAULT_ADDRESS}")
    return Endpoint(host.strip("[]"), int(port))
