"""Page-aligned buffers for direct I/O. They are reused, as fresh pages cost more than the I/O."""

import ctypes
import mmap
import weakref
from collections import deque
from collections.abc import Iterable, Iterator

from headrace.mapping import address_of
from headrace.units import KIB, MIB
from headrace_broker.tiers.device import PAGE_BYTES

BUFFER_BYTES = MIB + 128 * KIB
"""Enough for Kafka's default 1 MiB fetch, plus the bytes from the preceding index entry on."""
_GATHER_BELOW_BYTES = 512 * KIB

_spare: deque[mmap.mmap] = deque(maxlen=8)


def borrow() -> memoryview:
    """Return a buffer that is reused once no view of it is left. Any thread may call this."""
    try:
        memory = _spare.pop()
    except IndexError:
        memory = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
    loan = (ctypes.c_ubyte * BUFFER_BYTES).from_buffer(memory)
    weakref.finalize(loan, _spare.append, memory)
    return memoryview(loan).cast("B")


def aligned(parts: Iterable[memoryview], position: int) -> Iterator[memoryview]:
    """Yield the same bytes in large pieces, each aligned in memory as it will be in the file.

    Small or misaligned parts are copied into a buffer, so a piece is valid only until the next is
    requested.
    """
    buffer = borrow()
    start = end = position % PAGE_BYTES
    for part in parts:
        if len(part) >= _GATHER_BELOW_BYTES and address_of(part) % PAGE_BYTES == end % PAGE_BYTES:
            yield buffer[start:end]
            yield part
            start = end = (end + len(part)) % PAGE_BYTES
            continue
        while end + len(part) > BUFFER_BYTES:
            buffer[end:], part = part[: BUFFER_BYTES - end], part[BUFFER_BYTES - end :]
            yield buffer[start:]
            start = end = 0
        buffer[end : end + len(part)] = part
        end += len(part)
    yield buffer[start:end]
