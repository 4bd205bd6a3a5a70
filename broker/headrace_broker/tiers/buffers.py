"""Page-aligned buffers for direct I/O. They are reused, as fresh pages cost more than the I/O."""

import ctypes
import mmap
import sys
import weakref
from collections import deque
from contextlib import suppress

from headrace.units import KIB, MIB

BUFFER_BYTES = MIB + 128 * KIB
"""Enough for Kafka's default 1 MiB fetch, plus the bytes from the preceding index entry on."""

_HUGE_PAGE_BYTES = 2 * MIB

_spare: deque[memoryview] = deque(maxlen=16)


def _allocate() -> memoryview:
    """Map a buffer within one huge page, which a device can fill in one request.

    Direct reads into scattered small pages ran at 0.6 of the rate.
    """
    memory = mmap.mmap(-1, 2 * _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with suppress(OSError):  # The kernel has no transparent huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    start = -ctypes.addressof(ctypes.c_ubyte.from_buffer(memory)) % _HUGE_PAGE_BYTES
    return memoryview(memory)[start : start + BUFFER_BYTES]


def borrow() -> memoryview:
    """Return a buffer that is reused once no view of it is left. Any thread may call this."""
    try:
        memory = _spare.pop()
    except IndexError:
        memory = _allocate()
    loan = (ctypes.c_ubyte * BUFFER_BYTES).from_buffer(memory)
    weakref.finalize(loan, _spare.append, memory)
    return memoryview(loan).cast("B")
