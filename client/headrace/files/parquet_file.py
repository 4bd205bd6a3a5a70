"""A Parquet file as input."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet

from headrace.files.raw import RawFile
from headrace.units import MIB

_BATCH_BYTES = 4 * MIB
_MAX_BATCH_ROWS = 65_536


class ParquetFile:
    def __init__(self, file: RawFile) -> None:
        self.name = file.name
        self._file = file
        with file.open() as source:
            reader = pyarrow.parquet.ParquetFile(source)
            self._schema, self._metadata = reader.schema_arrow, reader.metadata

    def survey(self) -> Iterator[int]:
        yield self._metadata.num_rows

    def schema(self) -> pa.Schema:
        return self._schema

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._file.open() as source:
            reader = pyarrow.parquet.ParquetFile(source, buffer_size=MIB, pre_buffer=False)
            for number in range(self._metadata.num_row_groups):
                group = self._metadata.row_group(number)
                rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
                yield from reader.iter_batches(min(max(rows, 1), _MAX_BATCH_ROWS), [number])
