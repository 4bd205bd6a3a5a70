"""Page-aligned memory for direct reads. It is reused, as fresh pages cost more than the read."""

import ctypes
import mmap
import weakref
from collections import deque

from headrace.units import KIB, MIB

BUFFER_BYTES = MIB + 128 * KIB
"""Enough for what Kafka's consumers ask of a partition, and what precedes it from an index mark."""

_spare: deque[mmap.mmap] = deque(maxlen=8)


def borrow() -> memoryview:
    """Return a buffer that comes back once no view of it is left. Any thread may call this."""
    try:
        memory = _spare.pop()
    except IndexError:
        memory = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
    loan = (ctypes.c_ubyte * BUFFER_BYTES).from_buffer(memory)
    weakref.finalize(loan, _spare.append, memory)
    return memoryview(loan).cast("B")
