"""A broker's listening sockets, and the addresses that it advertises for them."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from headrace_broker.app.host_resources import claim_port
from headrace_broker.metadata.records import Listener
from headrace_broker.settings import Address, Settings

_ANY_ADDRESS = ("0.0.0.0", "::")
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Ports:
    """The bound sockets of one broker. `kafka` maps each listener to its advertised address."""

    kafka: dict[socket.socket, Listener]
    http: socket.socket
    peers: socket.socket | None
    """The listener for other brokers, or None for a single broker."""

    @property
    def sockets(self) -> list[socket.socket]:
        return [*self.kafka, self.http, *filter(None, [self.peers])]

    def bound(self, settings: Settings) -> Settings:
        """Return the settings with the ports that were really bound, in place of any port 0."""
        return replace(settings, port=port_of(self.sockets[0]), http_port=port_of(self.http))


@contextmanager
def claim_ports(settings: Settings) -> Iterator[Ports]:
    """Bind all of a broker's ports for the `with` block. Raises `StartupError`."""
    with ExitStack() as stack:

        def claim(host: str, port: int | None, flag: str) -> socket.socket:
            return stack.enter_context(claim_port(host, port or 0, flag=flag))

        def advertise(listener: socket.socket, bound: str, given: Address | None) -> Listener:
            anywhere = peer_host(settings) if settings.etcd else None
            host, port = given or (anywhere if bound in _ANY_ADDRESS else bound, None)
            return Listener(host, port or port_of(listener))

        first = claim(settings.host, settings.port, "--port")
        kafka = {first: advertise(first, settings.host, settings.advertised_address)}
        if second := settings.second_listener:
            other = claim(*second, "second_listener")
            kafka[other] = advertise(other, second.host, settings.second_advertised_address)
        http, peers = claim(settings.host, settings.http_port, "--http-port"), None
        if settings.etcd or settings.shards > 1:
            port = settings.peer_address and settings.peer_address.port
            peers = claim(settings.host if settings.etcd else _LOOPBACK, port, "peer_address")
        yield Ports(kafka, http, peers)


def peer_host(settings: Settings) -> str:
    """Return the host at which other brokers reach this one."""
    if not settings.etcd:
        return _LOOPBACK
    if settings.peer_address:
        return settings.peer_address.host
    return socket.gethostname() if settings.host in _ANY_ADDRESS else settings.host


def port_of(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])


def ready_line(settings: Settings) -> str:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return (
        f"Headrace is ready: Kafka on {host}:{settings.port}, HTTP on {host}:{settings.http_port}"
    )
