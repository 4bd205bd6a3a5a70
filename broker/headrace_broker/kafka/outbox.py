"""One connection's answers, on their way to the socket.

The transport is never given a view of a hot block, because it may keep what it cannot send. It is
given a slice at a time, so that what a stalled reader holds is here, where it can be counted.
"""

import asyncio
import os
from contextlib import suppress

from headrace.units import KIB
from headrace_broker.kafka.messages import Body
from headrace_broker.net.connection_quotas import BufferKind, ConnectionState

_COPY_BELOW_BYTES = 32 * KIB
_SLICE_BYTES = 256 * KIB
_MAX_IOVECS = 1024
_NOTHING = memoryview(b"")


class Outbox:
    def __init__(
        self, transport: asyncio.Transport, state: ConnectionState, *, encrypted: bool
    ) -> None:
        self.is_clear = True
        """Whether another answer may follow."""
        self._transport = transport
        self._state = state
        self._encrypted = encrypted
        self._paused = False
        self._rest = _NOTHING
        self._held_bytes = 0

    def send(self, parts: Body, size_bytes: int) -> None:
        """Send what the socket takes straight from the parts, and keep a copy of the rest."""
        transport, sent = self._transport, 0
        if transport.is_closing():
            return
        if size_bytes < _COPY_BELOW_BYTES:
            transport.write(b"".join(parts))
            return
        if not (self._encrypted or transport.get_write_buffer_size()):
            with suppress(OSError):  # The transport will meet the same error, or wait.
                sent = os.writev(transport.get_extra_info("socket").fileno(), parts[:_MAX_IOVECS])
        rest = []
        for part in parts:
            if sent < len(part):
                rest.append(part[sent:])
            sent = max(0, sent - len(part))
        if rest:
            self._rest = memoryview(b"".join(rest))
            self._held_bytes = len(self._rest)
            self.feed()

    def pause(self) -> None:
        self._paused, self.is_clear = True, False

    def resume(self) -> None:
        self._paused = False

    def feed(self) -> None:
        while self._rest and not (self._paused or self._transport.is_closing()):
            part, self._rest = self._rest[:_SLICE_BYTES], self._rest[_SLICE_BYTES:]
            self._transport.write(part)
        self.is_clear = not (self._paused or self._rest)
        if self.is_clear:
            self._rest, self._held_bytes = _NOTHING, 0
        self._state.had_activity = True
        self._state.hold(BufferKind.UNSENT, self._held_bytes)
