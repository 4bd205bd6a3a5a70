"""One connection's receive buffer, which is split into request frames without copying.

A connection borrows a buffer only while it has unread bytes. So idle connections cost no memory,
and busy ones share the same few buffers, which stay in the CPU's cache.

A frame is a view of the buffer. It is valid until `space` is next called, or `settle` returns the
buffer.
"""

import mmap
import struct
from typing import Final

from headrace.units import KIB, MIB
from headrace_broker.kafka.bounds import Malformed

_BUFFER_BYTES: Final = 2 * MIB
_READ_BYTES: Final = 256 * KIB
_MAX_SPARE_BUFFERS: Final = 16
_SIZE: Final = struct.Struct(">i").unpack_from
_NO_BUFFER: Final = memoryview(b"")

_spare: list[tuple[memoryview, int]] = []
"""Free buffers, each with the number of bytes ever written to it, which is its resident size."""


class Inbox:
    """A connection's unread bytes. An inbox is true if it has any."""

    def __init__(self, max_frame_bytes: int) -> None:
        self.max_frame_bytes = max_frame_bytes
        self._buffer = _NO_BUFFER
        self._touched_bytes = 0
        self._start = 0
        self._end = 0
        self._next_frame_bytes = 0
        """The size of the frame at `_start` with its prefix, once that is known."""

    def __bool__(self) -> bool:
        return self._start < self._end

    def space(self) -> memoryview:
        """Return the memory to receive into. Frames that `peek` returned may be overwritten."""
        if self._buffer is _NO_BUFFER:
            self._buffer, self._touched_bytes = _borrow(_READ_BYTES)
            return self._buffer[:_READ_BYTES]
        start, end = self._start, self._end
        missing_bytes = self._next_frame_bytes - (end - start)
        # Stop at the end of a large frame, so that no part of the next one has to be moved.
        large = self._next_frame_bytes >= _READ_BYTES and missing_bytes > 0
        wanted_bytes = missing_bytes if large else _READ_BYTES
        if end + wanted_bytes > len(self._buffer) or (start and not large):
            self._move_to_front(end - start + wanted_bytes)
        return self._buffer[self._end : self._end + wanted_bytes]

    def _move_to_front(self, size_bytes: int) -> None:
        unread = self._buffer[self._start : self._end]
        if size_bytes > len(self._buffer):
            self._buffer, self._touched_bytes = _borrow(size_bytes)
        self._buffer[: len(unread)] = unread
        self._start, self._end = 0, len(unread)

    def received(self, size_bytes: int) -> None:
        self._end += size_bytes

    def peek(self) -> memoryview | None:
        """Return the next frame, if it has all arrived. Raises `Malformed`."""
        start = self._start
        if self._end - start < 4:
            return None
        size_bytes = _SIZE(self._buffer, start)[0]
        if not 0 <= size_bytes <= self.max_frame_bytes:
            raise Malformed(
                f"a frame is larger than {self.max_frame_bytes} bytes (max_request_size, or less "
                "before a login); is the client speaking Kafka, and TLS only if this port does?"
            )
        self._next_frame_bytes = size_bytes + 4
        end = start + 4 + size_bytes
        return self._buffer[start + 4 : end] if end <= self._end else None

    def advance(self) -> None:
        """Consume the frame that `peek` returned."""
        self._start += self._next_frame_bytes
        self._next_frame_bytes = 0

    def settle(self, *, is_in_use: bool) -> int:
        """Release the buffer if it is empty and no frame is in use. Return the bytes still held."""
        if self._end > self._touched_bytes:
            self._touched_bytes = self._end
        if self._start == self._end and not is_in_use:
            if len(self._buffer) == _BUFFER_BYTES and len(_spare) < _MAX_SPARE_BUFFERS:
                _spare.append((self._buffer, self._touched_bytes))
            self._buffer, self._touched_bytes, self._start, self._end = _NO_BUFFER, 0, 0, 0
        return self._touched_bytes


def _borrow(size_bytes: int) -> tuple[memoryview, int]:
    if _spare and size_bytes <= _BUFFER_BYTES:
        return _spare.pop()
    # Pages are allocated as bytes arrive, so a frame that lies about its size costs nothing.
    return memoryview(mmap.mmap(-1, max(size_bytes, _BUFFER_BYTES), mmap.MAP_PRIVATE)), 0
