"""Finding the one bit that has flipped in a few bytes that carry a check.

It tries every bit, so it is for headers and other small things. Over 4 KiB, CRC-32C never takes two
flips for one, and takes wider damage for one less than once in 100,000 times.
"""

import logging
from collections.abc import Callable

from headrace.checksum import crc32c

log = logging.getLogger(__name__)

CRC_BYTES = 4


def unflip(data: memoryview, holds: Callable[[memoryview], bool]) -> memoryview | None:
    """Return a copy of `data` that differs in one bit and passes the check, if there is one."""
    copy = memoryview(bytearray(data))
    for position, byte in enumerate(data):
        for bit in range(8):
            copy[position] = byte ^ 1 << bit
            if holds(copy):
                return copy
        copy[position] = byte
    return None


def sealed(data: bytes) -> bytes:
    return data + crc32c(data).to_bytes(CRC_BYTES, "little")


def unsealed(data: memoryview, size_bytes: int, *, of: object) -> memoryview | None:
    """Return the `size_bytes` that were sealed at the start of `data`, unless they are lost."""
    whole = data[: size_bytes + CRC_BYTES]
    if len(whole) < size_bytes + CRC_BYTES:
        return None
    if _seal_holds(whole):
        return whole[:size_bytes]
    if any(whole) and (mended := unflip(whole, _seal_holds)):
        log.warning("corrected a flipped bit in %s", of)
        return mended[:size_bytes]
    return None


def _seal_holds(data: memoryview) -> bool:
    return crc32c(data[:-CRC_BYTES]) == int.from_bytes(data[-CRC_BYTES:], "little")
