"""The loaders for `headrace.Stream`, and for the same blocks in a memory-mapped Arrow file."""

from collections.abc import Iterable, Iterator
from math import ceil
from typing import Any

import numpy as np
import pyarrow as pa

import headrace
from headrace.tables.blocks import as_table, split_table
from headrace.units import KIB, MIB
from headrace_bench.loader.case import WANTED_LABEL, DatasetLocation, LoaderCase
from headrace_bench.loader.data import ENCODED, Columns

_BLOCK_BYTES = 900 * KIB
_WINDOW_BYTES = 64 * MIB


class HeadraceStream:
    """A `Loader` that reads a table topic with `headrace.Stream`."""

    def __init__(self, place: DatasetLocation, case: LoaderCase) -> None:
        self._stream = headrace.Stream(
            place.address,
            place.topic,
            batch_size=case.batch_size,
            shuffle=case.shuffle,
            filters=[("label", "==", WANTED_LABEL)] if case.filtered else None,
            transport="local" if case.round_trip_ms is None else "network",
            transform=case.finish if case.data in ENCODED else None,
            format="torch" if case.workers else "numpy",
        )
        self._batches: Iterable[Any] = self._stream
        if case.workers:
            from torch.utils.data import DataLoader

            self._batches = DataLoader(
                self._stream, None, num_workers=case.workers, persistent_workers=True
            )

    @staticmethod
    def store(columns: Columns, place: DatasetLocation) -> None:
        with headrace.Producer(place.address) as producer:
            producer.send_table(place.topic, columns)

    def epoch(self, number: int) -> Iterable[Columns]:
        self._stream.set_epoch(number)
        return self._batches


class MappedFile:
    """A `Loader` that reads `Stream`'s blocks from a mapped file, with no broker and no checks.

    It shuffles 64 MiB of whole blocks at a time, in NumPy.
    """

    def __init__(self, place: DatasetLocation, case: LoaderCase) -> None:
        self._file = pa.ipc.open_file(pa.memory_map(str(place.folder / "data.arrow")))
        self._blocks = np.arange(self._file.num_record_batches)[place.rank :: case.ranks]
        self._case = case

    @staticmethod
    def store(columns: Columns, place: DatasetLocation) -> None:
        table = as_table(columns)
        with pa.ipc.new_file(str(place.folder / "data.arrow"), table.schema) as writer:
            for _, rows in split_table(table, _BLOCK_BYTES):
                writer.write_batch(rows)

    def epoch(self, number: int) -> Iterator[Columns]:
        batch_size, pieces, missing = self._case.batch_size, [], self._case.batch_size
        runs = self._windows(number) if self._case.shuffle else map(self._block, self._blocks)
        for run in runs:
            start, rows = 0, len(run["label"])
            while start < rows:
                end = min(rows, start + missing)
                pieces.append({name: values[start:end] for name, values in run.items()})
                missing, start = missing - (end - start), end
                if not missing:
                    yield self._join(pieces)
                    pieces, missing = [], batch_size
        if pieces:
            yield self._join(pieces)

    def _join(self, pieces: list[Columns]) -> Columns:
        return self._case.finish(pieces[0] if len(pieces) == 1 else _joined(pieces))

    def _block(self, number: int) -> Columns:
        batch = self._file.get_batch(number)
        return dict(zip(batch.schema.names, map(to_numpy, batch.columns), strict=True))

    def _windows(self, number: int) -> Iterator[Columns]:
        random = np.random.default_rng(number)
        count = ceil(len(self._blocks) * _BLOCK_BYTES / _WINDOW_BYTES)
        for numbers in np.array_split(random.permutation(self._blocks), count):
            blocks = list(map(self._block, numbers))
            yield _mixed(blocks, random.permutation(sum(len(b["label"]) for b in blocks)))


def _joined(pieces: list[Columns]) -> Columns:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _mixed(blocks: list[Columns], places: Any) -> Columns:
    """Move row `i` of the blocks to `places[i]`, in pooled memory and with one copy."""
    mixed, bounds = {}, np.cumsum([len(block["label"]) for block in blocks])
    for name, like in blocks[0].items():
        shape = (len(places), *like.shape[1:])
        memory = None if like.dtype.hasobject else pa.allocate_buffer(shape[0] * like[0].nbytes)
        out = mixed[name] = np.ndarray(shape, like.dtype, memory)
        for block, rows in zip(blocks, np.split(places, bounds), strict=False):
            out[rows] = block[name]
    return mixed


def to_numpy(array: pa.Array) -> Any:
    if isinstance(array.type, pa.FixedShapeTensorType):
        return array.storage.flatten().to_numpy().reshape(-1, *array.type.shape)
    return array.to_numpy(zero_copy_only=False)
