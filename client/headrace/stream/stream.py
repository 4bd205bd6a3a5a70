"""`Stream`: a topic's tables as batches for a trainer."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import pyarrow as pa

from headrace.errors import Error, InvalidArgument
from headrace.stream.formats import make_format
from headrace.stream.prefetch import Prefetch
from headrace.stream.source import Source

_PREFETCH_BLOCKS = 8


class Stream:
    """The rows that a table topic held when the stream was made, in order, in batches.

    Each iteration starts from the first row, and goes partition by partition. Every batch but the
    last has `batch_size` rows; `drop_last` leaves a short last one out.

    A batch is a dict of columns in the `numpy` and `torch` formats, and a `RecordBatch` in `arrow`.
    NumPy and Arrow batches may be read-only views of the broker's memory, and stay valid for as
    long as they are held. Torch batches are the trainer's own.

    In `numpy` and `torch`, a null raises `DataError` unless `fill_null` covers its column: one
    value for every column that can hold it, or a dict by column. In a dict, a fraction or NaN turns
    an integer column into floats.
    """

    def __init__(
        self,
        address: str,
        topic: str,
        *,
        batch_size: int,
        columns: Sequence[str] | None = None,
        format: Literal["numpy", "torch", "arrow"] = "numpy",
        fill_null: Any = None,
        transport: Literal["auto", "local", "network"] = "auto",
        drop_last: bool = False,
    ) -> None:
        if not hasattr(batch_size, "__index__") or batch_size < 1:
            raise InvalidArgument(f"batch_size is {batch_size!r}; give a whole number, 1 or more")
        if columns is not None and (
            isinstance(columns, str) or not 0 < len(columns) == len({*columns})
        ):
            raise InvalidArgument(f"columns is {columns!r}; give a list of distinct names, or None")
        self._batch_size = int(batch_size)
        self._drop_last = drop_last
        names = None if columns is None else list(columns)
        self._source = Source(address, topic, columns=names, transport=transport)
        self._format = make_format(format, self._source.schema, fill_null)
        self._running: set[Prefetch[Any]] = set()
        self._closed = False

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the chosen columns."""
        return self._source.schema

    @property
    def transport(self) -> str:
        """The transport in use: `local` or `network`."""
        return self._source.transport

    def __len__(self) -> int:
        full, rest = divmod(self._source.rows, self._batch_size)
        return full + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        if self._closed:
            raise Error("this stream is closed; open a new one")
        form = self._format
        converted = ((form.convert(block), block.num_rows) for block in self._source.blocks())
        blocks = Prefetch(converted, depth=_PREFETCH_BLOCKS)
        self._running.add(blocks)
        try:
            yield from self._rebatch(blocks)
        finally:
            self._running.discard(blocks)
            blocks.close()

    def _rebatch(self, blocks: Iterator[tuple[Any, int]]) -> Iterator[Any]:
        pieces: list[Any] = []
        missing = self._batch_size
        for block, rows in blocks:
            start = 0
            while start < rows:
                end = min(rows, start + missing)
                pieces.append(self._format.cut(block, start, end))
                missing -= end - start
                start = end
                if not missing:
                    yield self._format.join(pieces)
                    pieces, missing = [], self._batch_size
        if pieces and not self._drop_last:
            yield self._format.join(pieces)

    def close(self) -> None:
        """Stop reading ahead. Batches that were delivered stay valid."""
        self._closed = True
        for blocks in list(self._running):
            blocks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
