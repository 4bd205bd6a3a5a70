"""`dataset`, which opens a snapshot for reading rows by their numbers."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from operator import index
from typing import Any, Literal, Self, SupportsIndex

import numpy as np
import pyarrow as pa

from headrace.connection import feed
from headrace.connection.bootstrap import Bootstrap
from headrace.connection.credentials import Credentials
from headrace.connection.times import When
from headrace.errors import Error, InvalidArgument, SnapshotUnavailable, whole_number
from headrace.names import check_snapshot_name
from headrace.stream.arrays import Column
from headrace.stream.choice import Decode, RowChoice, Sample, Split, Types
from headrace.stream.prefetch import StreamThreads
from headrace.stream.rows import Ints
from headrace.stream.source import Source
from headrace.stream.summary import Summary
from headrace.stream.topics import TopicReader
from headrace.tables.failures import as_data_error
from headrace.tables.numbers import arrow_of
from headrace.units import MIB, seconds

_CACHE_BYTES = 256 * MIB
_BLOCKS_PER_READ = 16
_ROWS_PER_STEP = 1024


def dataset(
    address: str,
    topic: str,
    *,
    columns: Sequence[str] | None = None,
    filters: Sequence[Any] | None = None,
    snapshot: str | None = None,
    decode: Decode = None,
    registry: str | None = None,
    schema: pa.Schema | None = None,
    types: Types | None = None,
    metadata: Sequence[feed.Metadata] | None = None,
    since: When | None = None,
    until: When | None = None,
    split: Split | None = None,
    sample: Sample | None = None,
    seed: int = 0,
    on_error: Literal["raise", "skip"] = "raise",
    transport: Literal["auto", "local", "network"] = "auto",
    reconnect_timeout: float | str = 60,
    credentials: Credentials | None = None,
) -> "Dataset":
    """Open a snapshot of a topic, without reading its rows. The arguments are those of `Stream`.

    If `on_error="skip"` leaves records out, a warning counts them by cause.
    """
    if snapshot is not None:
        check_snapshot_name(snapshot)
    choice = RowChoice.of(
        columns=columns,
        filters=filters,
        decode=decode,
        schema=schema,
        types=types,
        registry=registry,
        metadata=metadata,
        since=since,
        until=until,
        on_error=on_error,
        split=split,
        sample=sample,
        seed=seed,
    )
    target, reconnect_s = (
        Bootstrap(address, credentials),
        seconds("reconnect_timeout", reconnect_timeout),
    )
    reader = TopicReader(target, topic, choice, transport=transport, reconnect_s=reconnect_s)
    blocks = _Blocks(reader, snapshot)
    source = reader.open(blocks.hold)
    reader.require_unexpired(source.snapshot)
    source.warn_of_skipped(topic)
    return Dataset(reader, snapshot, source, blocks)


class Dataset:
    """A snapshot's rows, numbered partition by partition. `headrace.dataset` opens one.

    It reads only the blocks that it needs, and is a map-style dataset for PyTorch. Threads may
    share it, and it may be forked or pickled. It holds its snapshot until closed or collected.
    """

    def __init__(
        self, reader: TopicReader, name: str | None, source: Source, blocks: "_Blocks"
    ) -> None:
        self.schema: pa.Schema = reader.manifests.schema
        self._reader, self._name, self._source = reader, name, source
        self._blocks: _Blocks | None = blocks
        self._starts = np.concatenate([[0], np.cumsum(source.rows)])
        self._closed = False

    def __len__(self) -> int:
        return int(self._starts[-1])

    def head(self, rows: int = 5) -> pa.Table:
        """Return the first rows."""
        return self.take(range(min(whole_number("rows", rows, 0), len(self))))

    def take(self, indexes: Iterable[SupportsIndex]) -> pa.Table:
        """Return some rows, in the order given. Raises `IndexError` if one does not exist."""
        return pa.Table.from_batches(self._batches(self._numbers(indexes)), self.schema)

    def __getitem__(self, key: Any) -> Any:
        """Return one row as a dict, or for a slice or a list of numbers, a table."""
        if isinstance(key, slice):
            return self.take(range(*key.indices(len(self))))
        if isinstance(key, list | tuple | range) or getattr(key, "ndim", 0) > 0:
            return self.take(key)
        return self.__getitems__([key])[0]

    def __getitems__(self, indexes: Iterable[SupportsIndex]) -> list[dict[str, Any]]:
        """Return some rows as dicts. A DataLoader calls this once for each batch."""
        return [row for batch in self._batches(self._numbers(indexes)) for row in _as_dicts(batch)]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), _ROWS_PER_STEP):
            yield from self.__getitems__(range(start, min(start + _ROWS_PER_STEP, len(self))))

    def _numbers(self, indexes: Any) -> Ints:
        count = len(self)
        given = indexes.tolist() if hasattr(indexes, "tolist") else indexes
        try:
            numbers = [_as_index(each) for each in given]
        except TypeError as error:
            raise _NotANumber(f"rows are chosen by whole numbers ({error})") from None
        for number in (min(numbers), max(numbers)) if numbers else ():
            if not -count <= number < count:
                raise _NoSuchRow(f"there is no row {number:,}; this dataset has {count:,}")
        return np.array(numbers, np.int64) % max(count, 1)

    def _batches(self, numbers: Ints) -> list[pa.RecordBatch]:
        """Read each needed block once, and keep of it only the rows that are asked for."""
        if not len(numbers):
            return []
        order = np.argsort(numbers, kind="stable")
        rising = numbers[order]
        wanted, firsts = np.unique(
            self._starts.searchsorted(rising, "right") - 1, return_index=True
        )
        found = self._own_blocks().read(self._source, wanted.tolist())
        with as_data_error("pyarrow cannot take rows of these tables"):
            pieces = [
                block.take(arrow_of(rows - self._starts[number]))
                for number, rows, block in zip(
                    wanted, np.split(rising, firsts[1:]), found, strict=True
                )
            ]
            if np.array_equal(numbers, rising):
                return pieces
            return [pa.concat_batches(pieces).take(arrow_of(np.argsort(order)))]

    def _own_blocks(self) -> "_Blocks":
        """Return this process's reader, since a fork or a copy needs a hold of its own."""
        if self._closed:
            raise Error("this dataset is closed; open a new one")
        if self._blocks is None or self._blocks.pid != os.getpid():
            (blocks := _Blocks(self._reader, self._name)).hold.take(self._source.snapshot)
            self._blocks = blocks
        return self._blocks

    def close(self) -> None:
        """Release the snapshot. Rows that were returned stay valid."""
        blocks, self._blocks, self._closed = self._blocks, None, True
        if blocks:
            blocks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_blocks": None}

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()

    def _summary(self) -> Summary:
        facts = [repr(self._reader.name), f"{len(self):,} rows", *["closed"] * self._closed]
        return Summary("Dataset", facts, self.schema)


class _Blocks:
    """One process's hold, connections and cache of the blocks that it used last."""

    def __init__(self, reader: TopicReader, name: str | None) -> None:
        self.pid = os.getpid()
        self._reader, self._threads = reader, StreamThreads()
        self.hold = reader.new_hold(name, self._threads.new_thread_group())
        self._transports = reader.blocks.connect(self.hold.thread_group.stopped)
        self._disconnect = weakref.finalize(self, self._transports.close)
        self._cache: OrderedDict[int, pa.RecordBatch] = OrderedDict()
        self._cache_bytes = 0
        self._lock = threading.Lock()

    def read(self, source: Source, numbers: list[int]) -> Iterator[pa.RecordBatch]:
        for at in range(0, len(numbers), _BLOCKS_PER_READ):
            with self._lock:
                found = self._read_some(source, numbers[at : at + _BLOCKS_PER_READ])
            yield from found

    def _read_some(self, source: Source, numbers: list[int]) -> list[pa.RecordBatch]:
        cache, missing = self._cache, [number for number in numbers if number not in self._cache]
        try:
            fetched = self._reader.blocks.read_group(
                source, source.group(missing), self._transports
            )
        except SnapshotUnavailable as error:
            raise self._reader.remote.explain(error) from None
        cache.update(zip(missing, fetched, strict=True))
        self._cache_bytes += int(source.sizes[missing].sum())
        found = [cache[number] for number in numbers]
        for number in numbers:
            cache.move_to_end(number)
        while self._cache_bytes > _CACHE_BYTES:
            self._cache_bytes -= int(source.sizes[cache.popitem(last=False)[0]])
        return found

    def close(self) -> None:
        self.hold.release()
        self._threads.join()
        self._disconnect()


class _NoSuchRow(InvalidArgument, IndexError):
    """An `IndexError`, as Python's sequences raise."""


class _NotANumber(InvalidArgument, TypeError):
    """A `TypeError`, as Python's sequences raise."""


def _as_index(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError("for a mask of booleans, pass numpy.flatnonzero(mask)")
    return index(value)


def _as_dicts(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    columns = map(_as_values, batch.schema, batch.columns)
    return [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _as_values(field: pa.Field, array: pa.Array) -> Sequence[Any]:
    """Return a column as Python values, with each tensor as a writable NumPy array."""
    kind = field.type
    if not isinstance(kind, pa.FixedShapeTensorType | pa.FixedSizeListType):
        return list(array.to_pylist())
    tensors = iter(Column(field, None)(array.drop_null()))
    return [next(tensors).copy() if is_valid else None for is_valid in array.is_valid().to_pylist()]
