"""Shared file mappings that hold no file descriptor.

`mmap.mmap` keeps a descriptor per mapping, and a broker or a trainer may map thousands of
blocks. A mapping made here is unmapped when the last view of it is collected.
"""

import ctypes
import mmap
import os
import weakref

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


def map_file(
    fd: int, size_bytes: int, *, writable: bool, flags: int = mmap.MAP_SHARED
) -> memoryview:
    """Map the start of a file. The caller may close `fd` at once."""
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address = _libc.mmap(None, size_bytes, protection, flags, fd, 0)
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    memory = (ctypes.c_ubyte * size_bytes).from_address(address)
    # Do not unmap at interpreter exit, when other threads may still be reading.
    weakref.finalize(memory, _libc.munmap, address, size_bytes).atexit = False
    view = memoryview(memory).cast("B")
    return view if writable else view.toreadonly()


def address_of(view: memoryview) -> int:
    """Return where a writable, non-empty view starts in memory."""
    return ctypes.addressof(ctypes.c_ubyte.from_buffer(view))


def erase(view: memoryview) -> None:
    """Fill a writable view with zeros."""
    if view:
        ctypes.memset(address_of(view), 0, len(view))
