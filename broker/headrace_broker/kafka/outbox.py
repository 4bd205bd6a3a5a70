"""One connection's send buffer, for responses to every API but Produce.

Invariants:
- The transport is never given a view of a hot block. It may keep what it cannot send yet, and by
  then the block may have been reused.
- The transport is given one slice at a time, so that the bytes for a stalled client stay here,
  where they count against `max_buffered`.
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
    """The part of a response that the socket has not taken yet."""

    def __init__(
        self, transport: asyncio.Transport, state: ConnectionState, *, encrypted: bool
    ) -> None:
        self.is_clear = True
        """Whether another response may be sent."""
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
            with suppress(OSError):  # The transport gets the same error, or waits for room.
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
        """Write the remaining bytes to the transport, until they run out or it pauses writing."""
        while self._rest and not (self._paused or self._transport.is_closing()):
            part, self._rest = self._rest[:_SLICE_BYTES], self._rest[_SLICE_BYTES:]
            self._transport.write(part)
        self.is_clear = not (self._paused or self._rest)
        if self.is_clear:
            self._rest, self._held_bytes = _NOTHING, 0
        self._state.had_activity = True
        self._state.hold(BufferKind.UNSENT, self._held_bytes)
