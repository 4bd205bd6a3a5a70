"""From the Kafka address that a user gives to the broker behind it."""

import socket
import struct
from typing import NamedTuple

from headrace.errors import BrokerUnavailable, InvalidArgument
from headrace.formats.feed import HTTP_PORT_CONFIG

DEFAULT_ADDRESS = "localhost:9092"
_DEFAULT_PORT = 9092
_CONNECT_TIMEOUT_S = 4.0
_MAX_ANSWER_BYTES = 4096

_KEY = struct.pack(">h", len(HTTP_PORT_CONFIG)) + HTTP_PORT_CONFIG.encode()
# DescribeConfigs v1 with no client id, for one key of the broker resource, without synonyms.
_QUESTION = struct.pack(">hhihibhi", 32, 1, 0, -1, 1, 4, 0, 1) + _KEY + b"\0"


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(address: str) -> list[Endpoint]:
    """Read `HOST:PORT`, or several with commas between them."""
    return [_parse_endpoint(part.strip()) for part in str(address).split(",")]


def _parse_endpoint(text: str) -> Endpoint:
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        host, port = text, str(_DEFAULT_PORT)
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536):
        raise InvalidArgument(f"{text!r} is not an address; write it like {DEFAULT_ADDRESS}")
    return Endpoint(host.strip("[]"), int(port))


def connect(endpoints: list[Endpoint]) -> tuple[socket.socket, Endpoint]:
    """Return a connection to the first endpoint that accepts one."""
    causes = []
    for endpoint in endpoints:
        try:
            return socket.create_connection(endpoint, _CONNECT_TIMEOUT_S), endpoint
        except (OSError, UnicodeError) as error:
            causes.append(f"{endpoint} ({getattr(error, 'strerror', None) or error})")
    raise BrokerUnavailable(
        f"cannot reach a broker at {' or '.join(causes)}; "
        "start one with `headrace serve`, or correct the address"
    )


def find_http(endpoints: list[Endpoint]) -> Endpoint:
    """Ask a broker for its HTTP port. This is by hand, so that a trainer needs no Kafka library."""
    connection, endpoint = connect(endpoints)
    with connection, connection.makefile("rb") as reader:
        try:
            connection.sendall(len(_QUESTION).to_bytes(4) + _QUESTION)
            size_bytes = int.from_bytes(reader.read(4))
            answer = reader.read(size_bytes) if size_bytes <= _MAX_ANSWER_BYTES else b""
        except OSError as error:
            raise BrokerUnavailable(
                f"{endpoint} does not answer ({error.strerror or error}); if it is a Headrace "
                "broker's Kafka port, wait until the broker is ready"
            ) from error
    value = answer.partition(_KEY)[2]
    port = value[2 : 2 + int.from_bytes(value[:2])]
    if not port.isdigit():
        raise BrokerUnavailable(
            f"{endpoint} is not a Headrace broker's Kafka port; give the one that `headrace serve` "
            f"prints, which is {_DEFAULT_PORT} by default"
        )
    return Endpoint(endpoint.host, int(port))
