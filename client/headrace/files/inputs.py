"""The files of one load, as tables of one schema."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa

from headrace.errors import DataError, InvalidArgument, did_you_mean
from headrace.files.csv_dialect import CsvOptions
from headrace.files.detection import Detector
from headrace.files.raw import reading
from headrace.formats.schemas import conform, merge_schemas, select_columns
from headrace.units import MIB

_TABLE_BYTES = 16 * MIB


class Inputs:
    def __init__(
        self,
        paths: Sequence[Path],
        options: CsvOptions,
        columns: Sequence[str] | None,
        stack: ExitStack,
    ) -> None:
        self._detector = Detector(options, columns, stack)
        self._files = self._detector.open(paths)
        self._options = options
        self._columns = columns
        self.notes = self._detector.notes
        """What was decided on the user's behalf."""
        self.rows = 0
        self.schema = pa.schema([])

    @property
    def largest_row_bytes(self) -> int:
        """As far as the survey could tell."""
        return max((getattr(file, "largest_row_bytes", 0) for file in self._files), default=0)

    def survey(self, advance: Callable[[int], None]) -> None:
        """Find `rows` and `schema`. Raises `DataError`."""
        for file in self._files:
            with reading(file.name):
                for rows in file.survey():
                    self.rows += rows
                    advance(rows)
        self._detector.csv_types.decide()
        schema = merge_schemas((file.schema() for file in self._files), of="these files")
        if not len(schema):
            raise DataError("these files have no rows and no columns; check that they are complete")
        for name in self._options.types.keys() - set(schema.names):
            fix = did_you_mean(name, schema.names) or "check the header"
            raise InvalidArgument(f"--type names {name!r}, which no file has; {fix}")
        self.schema = (
            select_columns(schema, self._columns, of="this load") if self._columns else schema
        )

    def tables(self) -> Iterator[pa.Table]:
        group: list[pa.RecordBatch] = []
        group_bytes = 0
        for file in self._files:
            with reading(file.name):
                for batch in file.batches():
                    if group_bytes >= _TABLE_BYTES:
                        yield pa.Table.from_batches(group)
                        group, group_bytes = [], 0
                    group.append(conform(batch, self.schema))
                    group_bytes += batch.nbytes
        yield pa.Table.from_batches(group, self.schema)


@contextmanager
def open_inputs(
    paths: Sequence[Path], options: CsvOptions, columns: Sequence[str] | None = None
) -> Iterator[Inputs]:
    with ExitStack() as stack:
        yield Inputs(paths, options, columns, stack)
