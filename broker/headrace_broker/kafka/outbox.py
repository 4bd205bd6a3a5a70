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
from functools import partial
from typing import Final

from headrace.units import KIB
from headrace_broker.kafka.messages import Body
from headrace_broker.net.connection_quotas import BufferKind, ConnectionState
from headrace_broker.tiers.threads import Offload

_COPY_BELOW_BYTES: Final = 32 * KIB
_SLICE_BYTES: Final = 256 * KIB
_MAX_IOVECS: Final = 1024
_NOTHING: Final = memoryview(b"")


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
        if self._transport.is_closing():
            return
        if size_bytes < _COPY_BELOW_BYTES:
            self._transport.write(b"".join(parts))
        else:
            fd = self._idle_socket()
            self._keep_rest(parts, 0 if fd is None else _write(fd, parts))

    async def send_from_thread(self, parts: Body, work: Offload) -> None:
        """As `send`, with the copy into the socket made in a thread. The parts must stay valid."""
        sent = 0
        if (fd := self._idle_socket()) is not None:
            # The thread gets its own descriptor, since a closed one's number is soon used again.
            with suppress(OSError):
                sent = await work(partial(_write_and_close, os.dup(fd), parts))
        self._keep_rest(parts, sent)

    def _idle_socket(self) -> int | None:
        """Return the socket's descriptor, if bytes may be written to it past the transport."""
        transport = self._transport
        if self._encrypted or transport.is_closing() or transport.get_write_buffer_size():
            return None
        fd: int = transport.get_extra_info("socket").fileno()
        return fd

    def _keep_rest(self, parts: Body, sent: int) -> None:
        rest = []
        for part in parts:
            if sent < len(part):
                rest.append(part[sent:])
            sent = max(0, sent - len(part))
        if rest and not self._transport.is_closing():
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


def _write(fd: int, parts: Body) -> int:
    """Write what a non-blocking socket takes, and return how many bytes that was."""
    try:
        return os.writev(fd, parts[:_MAX_IOVECS])
    except OSError:
        return 0  # The transport gets the same error, or waits for room.


def _write_and_close(fd: int, parts: Body) -> int:
    try:
        return _write(fd, parts)
    finally:
        os.close(fd)
