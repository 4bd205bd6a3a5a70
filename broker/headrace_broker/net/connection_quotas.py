"""The limits that all client listeners share: connection count, buffered bytes and idle time.

No connection waits for buffer space, since those that hold it may never give it back. Instead,
responses shrink as the space runs out, and past `max_buffered` the connections that have gone
longest without progress are closed.

`max_connections` counts *admitted* connections. A connection is admitted when it has logged in or,
with auth off, when it is known not to be a health probe. A reserve beyond the limit lets a full
broker still accept connections and learn whose they are. Super users may be admitted into half of
that reserve. The rest always stays for connections that are not admitted: logins under way, and
probes.
"""

import asyncio
import resource
import socket
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from enum import IntEnum
from functools import partial
from ssl import SSLContext
from typing import Any, NoReturn, cast

from headrace.units import KIB, format_size
from headrace_broker.clock import monotonic
from headrace_broker.errors import warn_seldom
from headrace_broker.settings import Settings

LOGIN_S = 10.0
"""How long a connection has to be admitted, if logins are required or the broker is full."""
_SPARE_FILES = 1024
_RESERVED_CONNECTIONS = 128
_GRACE_S = 0.25
"""How long a new connection has to log in, or to probe, before a newer one may take its place."""
_ROOM_POLL_S = 0.005
_MIN_ANSWER_BYTES = 64 * KIB
_ANSWERS_PER_ROOM = 32
_TURNS = 16
_RETRY_S = 0.5


class BufferKind(IntEnum):
    """What a connection's memory holds: request bytes, a request in progress, or unsent
    responses."""

    RECEIVED = 0
    WORKING = 1
    UNSENT = 2


class ConnectionState:
    """The record that `ConnectionQuotas` keeps of one connection."""

    def __init__(
        self, quotas: "ConnectionQuotas", listener: socket.socket, abort: Callable[[], object]
    ) -> None:
        self.listener = listener
        self.abort = abort
        self.has_transport = False
        self.user: str | None = None
        self.is_busy = False
        """Whether the connection is waiting for the broker, and so does not count as idle."""
        self.had_activity = True
        """Set this whenever bytes move. A flag spares the I/O path from reading the clock."""
        self.arrived = self.active_at = monotonic()
        self.held_bytes = [0] * len(BufferKind)
        self.hold = partial(quotas.hold, self)
        self.leave = partial(quotas.leave, self)
        self.admit = partial(quotas.admit, self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.abort, self.has_transport = cast(asyncio.Transport, transport).abort, True


class ConnectionQuotas:
    """The broker-wide count of client connections and their memory, which enforces the limits."""

    def __init__(self, settings: Settings) -> None:
        self.held_bytes = 0
        self._max_bytes = settings.max_buffered
        self.reconfigure(settings)
        self.connections: set[ConnectionState] = set()
        self._of_users = Counter[str]()
        self.turns = asyncio.Semaphore(_TURNS)
        """Bounds how many responses of unknown size are built at once, since their memory cannot be
        counted until they are built."""
        self._asks_login = bool(settings.auth or settings.tls_cert)
        self._unadmitted = defaultdict[socket.socket, OrderedDict[ConnectionState, None]](
            OrderedDict
        )
        """The connections that are not admitted yet, by listener, oldest first."""
        self._holders: OrderedDict[ConnectionState, None] = OrderedDict()
        """The connections that may be closed to free memory, longest without progress first."""

    def reconfigure(self, settings: Settings) -> None:
        """Apply the limits that can change. Connections beyond a lower limit are left open."""
        self._max_idle_s = settings.max_idle / 1000
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare_files = min(files // 2, _SPARE_FILES)
        self.max_connections = min(settings.max_connections, files - spare_files)
        reserve = min(_RESERVED_CONNECTIONS, spare_files // 4)
        self._max_open = self.max_connections + reserve
        # With auth off everyone is a super user, so none is given the reserve.
        self._max_with_super_users = self.max_connections + (reserve // 2 if settings.auth else 0)
        if self.max_connections < settings.max_connections:
            warn_seldom(f"ulimit -n is {files}, which allows {self.max_connections} connections")
        self._min_evictable_bytes = self._max_bytes // self._max_open // 2
        """A connection that holds no more than this is never closed to free memory. All such
        connections together stay below `max_buffered`."""

    async def accept(
        self,
        listener: socket.socket,
        serve: Callable[[socket.socket, ConnectionState], Coroutine[Any, Any, None]],
    ) -> NoReturn:
        """Accept connections for ever, and run `serve` for each in a task of its own.

        `serve` must arrange for `admit` and `leave` to be called.
        """
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    connection, _ = await loop.sock_accept(listener)
                    while True:
                        connection.setblocking(False)
                        state = await self._enter(listener, connection)
                        tasks.create_task(serve(connection, state))
                        connection, _ = listener.accept()
                except (BlockingIOError, ConnectionAbortedError):
                    pass
                except OSError as error:
                    warn_seldom(f"cannot accept a connection: {error.strerror}")
                    await asyncio.sleep(_RETRY_S)

    async def _enter(self, listener: socket.socket, connection: socket.socket) -> ConnectionState:
        """Count a new connection, once there is room. Later ones wait in the listener's backlog."""
        try:
            while len(self.connections) >= self._max_open:
                # Take from the busiest listener, so that a flood of one port spares the others.
                if not (busiest := max(self._unadmitted.values(), key=len, default=None)):
                    break  # The limit has been lowered below the admitted connections.
                oldest = next(iter(busiest))
                if oldest.listener is listener and monotonic() - oldest.arrived < _GRACE_S:
                    await asyncio.sleep(_ROOM_POLL_S)
                else:
                    warn_seldom("closing connections that have not logged in (max_connections)")
                    self._evict(oldest)
        except asyncio.CancelledError:
            connection.close()
            raise
        state = ConnectionState(self, listener, partial(connection.shutdown, socket.SHUT_RDWR))
        self.connections.add(state)
        self._unadmitted[listener][state] = None
        return state

    def admit(self, state: ConnectionState, *, is_super: bool = False) -> bool:
        """Admit a connection if there is room, and say whether it is admitted."""
        if state in (waiting := self._unadmitted[state.listener]):
            admitted = len(self.connections) - sum(map(len, self._unadmitted.values()))
            if admitted >= (self._max_with_super_users if is_super else self.max_connections):
                warn_seldom(
                    f"refusing connections: there are {self.max_connections} (max_connections)"
                )
                return False
            del waiting[state]
        return True

    def assign(self, state: ConnectionState, user: str, limit: float) -> bool:
        """Count a connection as a user's, unless that would pass the user's limit."""
        if state.user != user and state in self.connections:
            if self._of_users[user] >= limit:
                warn_seldom(f"refusing connections: user {user!r} has {limit:.0f} (its quota)")
                return False
            self._unassign(state)
            state.user = user
            self._of_users[user] += 1
        return True

    def _unassign(self, state: ConnectionState) -> None:
        if (user := state.user) is not None:
            self._of_users[user] -= 1
            if not self._of_users[user]:
                del self._of_users[user]

    def leave(self, state: ConnectionState) -> None:
        """Stop counting a connection and its memory. Safe to call more than once."""
        if state in self.connections:
            self.connections.remove(state)
            self._unassign(state)
            self.held_bytes -= sum(state.held_bytes)
            self._unadmitted[state.listener].pop(state, None)
            self._holders.pop(state, None)

    def _evict(self, state: ConnectionState) -> None:
        self.leave(state)
        with suppress(OSError):
            state.abort()

    def hold(
        self, state: ConnectionState, kind: BufferKind, size_bytes: int, advanced: bool = True
    ) -> None:
        """Record how much memory of one kind a connection holds, and enforce `max_buffered`.

        `advanced` says whether a request or a response has just made progress.
        """
        held, holders = state.held_bytes, self._holders
        if state not in self.connections:
            return
        self.held_bytes += size_bytes - held[kind]
        held[kind] = size_bytes
        is_holder = sum(held) > self._min_evictable_bytes
        if advanced or not is_holder:
            holders.pop(state, None)
        if is_holder:
            holders[state] = None
        if self.held_bytes <= self._max_bytes or sum(held) > self._max_bytes:
            return  # Closing all the others would not make room for one that is too large alone.
        while self.held_bytes > self._max_bytes and len(holders) > 1:
            limit = format_size(self._max_bytes)
            warn_seldom(f"closing stuck connections, which hold over {limit} (max_buffered)")
            self._evict(next(iter(holders)))

    def answer_bytes(self, wanted_bytes: int) -> int:
        """Return the size limit for a response, which its first batch or block may exceed."""
        share_bytes = (self._max_bytes - self.held_bytes) // _ANSWERS_PER_ROOM
        return min(wanted_bytes, max(share_bytes, _MIN_ANSWER_BYTES))

    async def run(self) -> NoReturn:
        """Close connections that stay idle too long, or take too long to log in."""
        while True:
            await asyncio.sleep(min(self._max_idle_s, LOGIN_S) / 2)
            now = monotonic()
            limits_logins = self._asks_login or len(self.connections) > self.max_connections
            for state in list(self.connections):
                if state.had_activity or state.is_busy:
                    state.active_at, state.had_activity = now, False
                must_log_in = limits_logins and state in self._unadmitted[state.listener]
                late = must_log_in and now - state.arrived > LOGIN_S
                if late or now - state.active_at > self._max_idle_s:
                    self._evict(state)


async def attach(
    connection: socket.socket,
    state: ConnectionState,
    protocol: asyncio.BaseProtocol,
    tls: SSLContext | None,
) -> None:
    """Attach an accepted TCP connection to a protocol, after any TLS handshake."""
    host = "a client"
    try:
        host = connection.getpeername()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        loop = asyncio.get_running_loop()
        await loop.connect_accepted_socket(lambda: protocol, connection, ssl=tls)
    except OSError as error:
        if reason := getattr(error, "reason", None):
            warn_seldom(f"the TLS handshake with {host} failed: {reason}", by=host)
        state.leave()
        connection.close()
    except asyncio.CancelledError:
        # Cancelled here, uvloop closes a plain socket without telling the protocol, and without
        # setting `is_closing`. The protocol's next write would raise.
        if state.has_transport and not tls:
            protocol.connection_lost(None)
        raise


def host_of(transport: asyncio.BaseTransport, end: str = "peername") -> str:
    """Return an address as an ACL would name it, even on a socket that takes both families."""
    host: str = (transport.get_extra_info(end) or ("",))[0]
    return host.removeprefix("::ffff:") if "." in host else host
