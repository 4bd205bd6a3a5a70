"""Writes and checks bytes that are followed by their CRC-32C, in little-endian order.

This module only detects damage. `tools/verify/crc_repair.py` corrects it, for
`headrace verify --repair`.
"""

from headrace.checksum import crc32c

CRC_BYTES = 4
_POLYNOMIAL = 0x82F63B78


def with_crc(content: bytes) -> bytes:
    return content + crc32c(content).to_bytes(CRC_BYTES, "little")


def verify_crc(data: memoryview, size_bytes: int) -> memoryview | None:
    """Return the first `size_bytes` of `data` if their CRC follows them, and otherwise None."""
    content = data[:size_bytes]
    return content if with_crc(bytes(content)) == data[: size_bytes + CRC_BYTES] else None


def find_flipped_bit(data: memoryview, size_bytes: int) -> int | None:
    """Return the number of the single bit whose flip explains a CRC failure, or None.

    The bit may be in the content or in the CRC. Two flipped bits are never mistaken for one. Wider
    damage to N bits of content is mistaken for one flip about once in 2^32 / N times, so for large
    content the answer alone proves nothing.
    """
    if len(data) < size_bytes + CRC_BYTES:
        return None
    stored = int.from_bytes(data[size_bytes : size_bytes + CRC_BYTES], "little")
    syndrome, effect = crc32c(data[:size_bytes]) ^ stored, 1
    if syndrome.bit_count() <= 1:
        return 8 * size_bytes + syndrome.bit_length() - 1 if syndrome else None
    # A bit's effect on the CRC depends only on its distance from the end of the content.
    for bit in reversed(range(8 * size_bytes)):
        effect = effect >> 1 ^ _POLYNOMIAL * (effect & 1)
        if effect == syndrome:
            return bit
    return None
