"""Page-aligned buffers for direct I/O. They are reused, as fresh pages cost more than the I/O."""

import ctypes
import mmap
import weakref
from collections import deque

from headrace.units import KIB, MIB

BUFFER_BYTES = MIB + 128 * KIB
"""Enough for Kafka's default 1 MiB fetch, plus the bytes from the preceding index entry on."""

_spare: deque[mmap.mmap] = deque(maxlen=24)


def borrow() -> memoryview:
    """Return a buffer that is reused once no view of it is left. Any thread may call this."""
    try:
        memory = _spare.pop()
    except IndexError:
        memory = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
    loan = (ctypes.c_ubyte * BUFFER_BYTES).from_buffer(memory)
    weakref.finalize(loan, _spare.append, memory)
    return memoryview(loan).cast("B")
