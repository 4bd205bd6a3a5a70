"""The files of one load, as tables of one schema."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import pyarrow as pa

from headrace.files.csv_dialect import CsvOptions
from headrace.files.csv_file import CsvFile
from headrace.files.csv_types import TypeSurvey
from headrace.files.parquet_file import ParquetFile
from headrace.files.raw import RawFile, reading, unpack
from headrace.formats.schemas import merge_schemas
from headrace.units import MIB

_TABLE_BYTES = 16 * MIB


class Input(Protocol):
    name: str

    def survey(self) -> Iterator[int]:
        """Check the file as far as is cheap, yielding counts of rows as it goes."""

    def schema(self) -> pa.Schema:
        """Known once every input has been surveyed."""

    def batches(self) -> Iterator[pa.RecordBatch]: ...


class Inputs:
    def __init__(self, options: CsvOptions, scratch: Path) -> None:
        self.notes: list[str] = []
        """What was decided on the user's behalf."""
        self.rows = 0
        self.schema = pa.schema([])
        self._options = options
        self._scratch = scratch
        self._types = TypeSurvey(options, self.notes)
        self._files: list[Input] = []

    def add(self, path: Path) -> None:
        with reading(path):
            self._files += map(self._open, unpack(path, self._scratch))

    def _open(self, file: RawFile) -> Input:
        if file.head(4) == b"PAR1" or file.name.lower().endswith(".parquet"):
            return ParquetFile(file)
        return CsvFile(file, self._options, self._types, self._scratch, self.notes)

    def survey(self, advance: Callable[[int], None]) -> None:
        """Find `rows` and `schema`. Raises `DataError`."""
        for file in self._files:
            with reading(file.name):
                for rows in file.survey():
                    self.rows += rows
                    advance(rows)
        self._types.decide()
        self.schema = merge_schemas((file.schema() for file in self._files), of="these files")

    def tables(self) -> Iterator[pa.Table]:
        for file in self._files:
            group: list[pa.RecordBatch] = []
            group_bytes = 0
            with reading(file.name):
                for batch in file.batches():
                    if group_bytes >= _TABLE_BYTES:
                        yield pa.Table.from_batches(group)
                        group, group_bytes = [], 0
                    group.append(batch)
                    group_bytes += batch.nbytes
            yield pa.Table.from_batches(group, file.schema())


@contextmanager
def open_inputs(paths: Sequence[Path], options: CsvOptions) -> Iterator[Inputs]:
    with TemporaryDirectory(prefix="headrace-") as scratch:
        inputs = Inputs(options, Path(scratch))
        for path in paths:
            inputs.add(path)
        yield inputs
