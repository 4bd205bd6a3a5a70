"""The stored format of the hot tier: slab files, and the header of each block in them.

A slab begins with a directory of 128-byte headers, one for each block that it may hold. The blocks'
data follows. Users' bytes never lie in the directory, so none can pass for a header.

    0    label       magic, version, the data's page in the file, channel, position in the
                     channel, and the CRC-32C of these
    64   committed   the data's length times a prime, in one aligned 8-byte word

A block's data starts at a file position equal to its channel position modulo the page size, so that
whole pages can go to the segment file by direct I/O.

The committed word is stored last and cleared first. A reused slab still holds its old batches,
whose checksums are good, so recovery must read nothing past a committed length. The word is stored
atomically, and the label changes only while the word is zero. So no crash leaves a header that
fails its checks, and a header that does fail them is damaged.

Version 1 had a `.block` file for each block. Such a file reads as a slab with one header.
"""

import struct
from pathlib import Path
from typing import Final, NamedTuple
from uuid import UUID

from headrace.units import KIB
from headrace_broker.errors import require_version
from headrace_broker.tiers.crc import verify_crc, with_crc
from headrace_broker.tiers.device import PAGE_BYTES

VERSION: Final = 2
SLAB_SUFFIX: Final = ".slab"
SUFFIXES: Final = (SLAB_SUFFIX, ".block")
HEADER_BYTES: Final = 128
COMMITTED_AT: Final = 64
WORD_BYTES: Final = 8
PRIME: Final = 2_654_435_761
"""The committed word's check: every single-bit flip leaves a different, non-zero remainder."""
_MAGIC: Final = b"HRBK"
_LABEL: Final = struct.Struct("<4sI16siqq")
"""The second field has the version in its low byte, and the page in the others."""
LABEL_BYTES: Final = _LABEL.size
_BYTES_PER_HEADER: Final = 16 * KIB
_MIN_HEADERS: Final = 8
_MAX_HEADERS: Final = 512


class ChannelId(NamedTuple):
    """The identity of a log segment, and so of the channel that holds its bytes."""

    topic_id: UUID
    partition: int
    base_offset: int


class RecoveredBlock(NamedTuple):
    """What a block held when its broker stopped."""

    channel: ChannelId
    position: int
    data: memoryview


def header_count(slab_bytes: int) -> int:
    """Return how many headers the directory of a slab has, which its size alone decides."""
    return min(max(slab_bytes // _BYTES_PER_HEADER, _MIN_HEADERS), _MAX_HEADERS)


def encode_label(channel: ChannelId, position: int, data_start: int) -> bytes:
    topic_id, partition, base_offset = channel
    page_and_version = (data_start - HEADER_BYTES) // PAGE_BYTES << 8 | VERSION
    return with_crc(
        _LABEL.pack(_MAGIC, page_and_version, topic_id.bytes, partition, base_offset, position)
    )


def used_headers(path: Path, slab: memoryview) -> list[int]:
    """Return the positions of the headers whose committed word is not zero."""
    count = header_count(len(slab)) if path.suffix == SLAB_SUFFIX else 1
    directory = slab[: min(count, len(slab) // HEADER_BYTES) * HEADER_BYTES]
    words = directory.cast("Q")[COMMITTED_AT // WORD_BYTES :: HEADER_BYTES // WORD_BYTES]
    return [number * HEADER_BYTES for number, word in enumerate(words.tolist()) if word]


def committed_word(slab: memoryview, header_at: int) -> int:
    return int.from_bytes(slab[header_at + COMMITTED_AT :][:WORD_BYTES], "little")


def decode_length(word: int) -> int | None:
    """Return the length that a committed word stands for, or None if the word is damaged."""
    return None if word % PRIME else word // PRIME


def read_recovered_block(slab: memoryview, header_at: int) -> RecoveredBlock:
    """Return the committed bytes of one of the `used_headers`. Raises `ValueError` on damage."""
    if (length := decode_length(committed_word(slab, header_at))) is None:
        raise ValueError("its committed length is damaged")
    if (label := verify_crc(slab[header_at:], LABEL_BYTES)) is None:
        raise ValueError("its label is damaged")
    _, page_and_version, topic_id, partition, base_offset, position = _LABEL.unpack(label)
    page, version = divmod(page_and_version, 256)
    require_version(version, VERSION, of="a hot block")
    start = page * PAGE_BYTES + HEADER_BYTES + (position - HEADER_BYTES) % PAGE_BYTES
    if start + length > len(slab):
        raise ValueError("it is cut short")
    channel = ChannelId(UUID(bytes=topic_id), partition, base_offset)
    return RecoveredBlock(channel, position, slab[start : start + length])
