"""Converts a topic's stored tables into one Arrow, Parquet, CSV or JSON Lines file.

Call these in worker threads, with one call at a time to each `Converter`.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa

from headrace.errors import ColumnNotFound, DataError
from headrace.files import writers
from headrace.tables.blocks import decode_block
from headrace.tables.schemas import conform, merge_schemas, read_schema, select_columns
from headrace_broker.feed.blocks import value_at

_WRITERS: dict[str, writers.Writer] = {
    "arrow": writers.arrow,
    "parquet": writers.parquet,
    "csv": writers.csv,
    "jsonl": writers.json_lines,
}
_CELLS_PER_STEP = 16_384
"""How many cells are converted to text at a time. As text a block can be a hundred times its stored
size, and encoding JSON holds the GIL."""


def columns_of(messages: Sequence[bytes], topic: str) -> list[dict[str, Any]]:
    """Merge Arrow schema messages, and describe the columns. Raises `DataError`."""
    schema = _merged(messages, topic)
    return [{"name": f.name, "type": str(f.type), "nullable": f.nullable} for f in schema]


def _merged(messages: Sequence[bytes], topic: str) -> pa.Schema:
    if not messages:
        raise DataError(f"topic {topic!r} has no tables, so it has no columns")
    return merge_schemas(map(read_schema, messages), of=f"topic {topic!r}")


class Converter:
    """An incremental writer of one output file. Any method may raise `DataError`."""

    def __init__(
        self, messages: Sequence[bytes], topic: str, columns: Sequence[str], format: str
    ) -> None:
        self.held_bytes = 0
        """The size of the input that is still in memory, to count against `max_buffered`."""
        self._format = format
        self._schema = _merged(messages, topic)
        self._sink, self._stack = io.BytesIO(), ExitStack()
        with self._translating():
            if wanted := list(dict.fromkeys(columns)):
                self._schema = select_columns(self._schema, wanted, of=f"topic {topic!r}")
            sink = pa.PythonFile(self._sink, mode="w")
            self._write = self._stack.enter_context(_WRITERS[format](sink, self._schema))

    def add(self, batches: bytes, offset: int) -> Iterator[bytes]:
        """Convert the table at `offset`, yielding output after each step. A chunk may be empty."""
        value = pa.py_buffer(value_at(memoryview(batches), offset))
        with self._translating():
            block = conform(decode_block(value, self._schema.names), self._schema)
        is_text, rows = self._format in ("csv", "jsonl"), max(block.num_rows, 1)
        step = max(_CELLS_PER_STEP // max(block.num_columns, 1), 1) if is_text else rows
        for start in range(0, rows, step):
            with self._translating():
                self._write(block.slice(start, step))
            chunk = self._take()
            self.held_bytes = len(value) + (0 if chunk else self.held_bytes)
            yield chunk

    def finish(self) -> bytes:
        with self._translating():
            self._stack.close()
        return self._take()

    def _take(self) -> bytes:
        data = self._sink.getvalue()
        self._sink.seek(0)
        self._sink.truncate()
        return data

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except ColumnNotFound as error:
            raise DataError(str(error)) from None
        except (pa.ArrowException, ValueError, TypeError, ArithmeticError, OSError) as error:
            raise DataError(
                f"it cannot be written as {self._format} ({error}); use arrow"
            ) from None
