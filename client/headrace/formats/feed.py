"""What a `Stream` and the broker's feed say to each other, as msgpack.

A *block* is one table record. A stream first asks for the manifest, which lists them all, and then
for ranges of them. The answer to a read has the same shape on both transports: an 8-byte length, an
`Answer`, and then the blocks that travel inline, all padded to multiples of 8 bytes. Over the Unix
socket, descriptors of leased files come with the first byte.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
from uuid import UUID

import msgspec

HTTP_PORT_CONFIG = "headrace.http.port"
ALIGNMENT = 8
LENGTH_BYTES = 8
MAX_FILES = 64
MAX_REQUEST_BYTES = 1 << 20
INLINE = -1

_MAX_SOCKET_PATH_BYTES = 100
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Blocks(msgspec.Struct):
    """One partition's blocks, as columns of little-endian 64-bit integers."""

    partition: int
    start_offset: int
    end_offset: int
    leader_epoch: int
    rows: bytes
    sizes: bytes


class Manifest(msgspec.Struct):
    topic_id: UUID
    schemas: list[bytes]
    """Each distinct schema, as an Arrow message, in order of first appearance."""
    partitions: list[Blocks]


class Range(msgspec.Struct, array_like=True):
    partition: _Count
    start_offset: _Count
    end_offset: _Count


class Read(msgspec.Struct):
    topic_id: UUID
    ranges: list[Range]
    columns: list[str] | None = None
    """Blocks that are copied carry only these. Leased ones are whole."""


class Place(msgspec.Struct, array_like=True):
    file: int
    """Which of the answer's descriptors holds the block, or `INLINE`."""
    position: int
    size_bytes: int


class Answer(msgspec.Struct):
    places: list[Place] = []
    """The first of the blocks that were asked for, in order; at least one unless it failed."""
    error: str | None = None


def framed(message: msgspec.Struct) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(LENGTH_BYTES, "little") + data + padding(len(data))


def padding(size_bytes: int) -> bytes:
    return bytes(-size_bytes % ALIGNMENT)


def padded(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGNMENT


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """Yield a name for a Unix socket that fits the address, however deep its folder is."""
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_BYTES:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
