"""Load marks, which say which rows of which `headrace load` a table record holds.

A *load* is one import of a set of files into a topic. A *load mark* is the load's identity plus the
number of the record's first row within the load. `files/loading.py` uses marks to resume an
interrupted load.

The mark is appended to the column statistics in the record's header. So it is stored, replicated
and lost together with its rows, and the broker's indexes include it. Statistics take 16 bytes per
column and a mark takes 40, so the header's size shows whether a mark is present.
"""

import struct
from collections.abc import Iterable
from typing import Annotated

import msgspec

_MARK = struct.Struct("<QQIIQQ")
MARK_BYTES = _MARK.size


class Load(msgspec.Struct, frozen=True, array_like=True):
    """The identity of one load, which stays the same however often the load is resumed."""

    contents: int
    """A digest of the files' bytes and of the options that they were read with."""
    first_path: int
    """A digest of the first file's path, which identifies the load after its files are edited."""
    number: int
    """A sequence number, greater than that of every load in the topic when this one began."""
    nonce: int
    """A random number that distinguishes loads that began at the same time."""
    rows: int


class LoadQuery(msgspec.Struct):
    """A request to the broker for the loads that a topic holds. The reply lists `StoredRows`."""

    topic: Annotated[str, msgspec.Meta(max_length=1024)]
    detailed: Load | None = None
    """The one load for which the reply should include `StoredRows.spans`."""


class StoredRows(msgspec.Struct, array_like=True):
    """A summary of the rows of one load that a topic, or a partition, holds."""

    load: Load
    rows: int = 0
    has_last_row: bool = False
    spans: list[tuple[int, int]] = []
    """Each block's rows within the load, as (first row, exclusive end)."""


def encode_mark(load: Load, first_row: int) -> bytes:
    return _MARK.pack(*msgspec.structs.astuple(load), first_row)


def has_mark(statistics: bytes) -> bool:
    return len(statistics) >= MARK_BYTES and (len(statistics) - MARK_BYTES) % 16 == 0


def read_marks(blocks: Iterable[tuple[bytes, int]], detailed: Load | None) -> list[StoredRows]:
    """Summarise blocks by load. Each block is given as its statistics header and row count.

    Spans are collected only for the load `detailed`.
    """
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
    """Merge the results of `read_marks` for several partitions into one summary per load."""
    found: dict[Load, StoredRows] = {}
    for partition in partitions:
        for each in partition:
            stored = found.setdefault(each.load, StoredRows(each.load))
            stored.rows += each.rows
            stored.has_last_row |= each.has_last_row
            stored.spans += each.spans
    return list(found.values())
