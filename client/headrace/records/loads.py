"""Load marks: which rows of which `headrace load` a table record holds.

A mark follows the column statistics in the record's header, so it is stored, replicated and lost
together with its rows, and the broker's indexes have it. Statistics take 16 bytes a column and a
mark takes 40, so the header's size says whether it has one.
"""

import struct
from collections.abc import Iterable
from typing import Annotated

import msgspec

_MARK = struct.Struct("<QQIIQQ")
MARK_BYTES = _MARK.size


class Load(msgspec.Struct, frozen=True, array_like=True):
    """One load, however many times it is resumed."""

    contents: int
    """A digest of its files' bytes, and of how they were read."""
    first_path: int
    """A digest of its first file's path, by which it is known after the files have been edited."""
    number: int
    """Greater than that of each load that the topic had when it began."""
    nonce: int
    """Tells apart loads that began together."""
    rows: int


class LoadQuery(msgspec.Struct):
    topic: Annotated[str, msgspec.Meta(max_length=1024)]
    detailed: Load | None = None
    """The load whose spans are wanted."""


class StoredRows(msgspec.Struct, array_like=True):
    """What a topic holds of a load."""

    load: Load
    rows: int = 0
    has_last_row: bool = False
    spans: list[tuple[int, int]] = []
    """Each block's first row, and the row after its last."""


def encode_mark(load: Load, first_row: int) -> bytes:
    return _MARK.pack(*msgspec.structs.astuple(load), first_row)


def has_mark(statistics: bytes) -> bool:
    return len(statistics) >= MARK_BYTES and (len(statistics) - MARK_BYTES) % 16 == 0


def read_marks(blocks: Iterable[tuple[bytes, int]], detailed: Load | None) -> list[StoredRows]:
    """Sum up blocks, each given as its statistics and its number of rows."""
    found: dict[Load, StoredRows] = {}
    for statistics, rows in blocks:
        if has_mark(statistics):
            *fields, first_row = _MARK.unpack(statistics[-MARK_BYTES:])
            load = Load(*fields)
            stored = found.get(load) or found.setdefault(load, StoredRows(load))
            stored.rows += rows
            stored.has_last_row |= first_row + rows == load.rows
            if load == detailed and first_row + rows <= load.rows:
                stored.spans.append((first_row, first_row + rows))
    return list(found.values())


def combine(partitions: Iterable[list[StoredRows]]) -> list[StoredRows]:
    found: dict[Load, StoredRows] = {}
    for partition in partitions:
        for each in partition:
            stored = found.setdefault(each.load, StoredRows(each.load))
            stored.rows += each.rows
            stored.has_last_row |= each.has_last_row
            stored.spans += each.spans
    return list(found.values())
