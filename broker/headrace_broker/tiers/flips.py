"""Finding the one bit that has flipped in bytes that carry a check.

CRC-32C never takes two flips for one. It takes wider damage for one flip about once in 2^32 / N
times, over N bits, so only small things may be mended on its word.
"""

import logging
from collections.abc import Callable

from headrace.checksum import crc32c

log = logging.getLogger(__name__)

CRC_BYTES = 4
_POLYNOMIAL = 0x82F63B78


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


def matching(data: memoryview, crc: int) -> memoryview | None:
    """Return `data` as it was when it had this CRC-32C, if the two have at most one flip."""
    difference, effect = crc32c(data) ^ crc, 1
    if difference.bit_count() <= 1:
        return data
    # What a flip does to a checksum depends only on how far it is from the end.
    for bit in reversed(range(8 * len(data))):
        effect = effect >> 1 ^ _POLYNOMIAL * (effect & 1)
        if effect == difference:
            copy = memoryview(bytearray(data))
            copy[bit // 8] ^= 1 << bit % 8
            return copy
    return None


def one_flip_apart(one: memoryview, other: memoryview) -> bool:
    return len(one) == len(other) and (int.from_bytes(one) ^ int.from_bytes(other)).bit_count() == 1


def sealed(data: bytes) -> bytes:
    return data + crc32c(data).to_bytes(CRC_BYTES, "little")


def is_sealed(data: memoryview, size_bytes: int) -> bool:
    return sealed(bytes(data[:size_bytes])) == data[: size_bytes + CRC_BYTES]


def unsealed(data: memoryview, size_bytes: int, *, of: object) -> memoryview | None:
    """Return the `size_bytes` that were sealed at the start of `data`, unless they are lost."""
    content, crc = data[:size_bytes], data[size_bytes : size_bytes + CRC_BYTES]
    if is_sealed(data, size_bytes):
        return content
    if len(crc) == CRC_BYTES and (mended := matching(content, int.from_bytes(crc, "little"))):
        log.warning("corrected a flipped bit in %s", of)
        return mended
    return None
