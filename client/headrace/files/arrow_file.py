"""Reads Arrow IPC files and streams, including Feather files, for a load."""

from collections.abc import Iterator

import pyarrow as pa

from headrace.files.input import Columns, RowCount, tally_batch
from headrace.files.raw import RawFile

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"


class ArrowFile:
    """An `Input` for an Arrow IPC file or stream."""

    def __init__(self, file: RawFile, columns: Columns) -> None:
        self.name = file.name
        self._file = file
        self._columns = columns
        self._seekable = file.head(len(FILE_MAGIC)) == FILE_MAGIC
        with file.open_native() as source:
            self._schema = self._open(source).schema

    def _open(self, source: pa.NativeFile) -> pa.RecordBatchReader:
        return (pa.ipc.open_file if self._seekable else pa.ipc.open_stream)(source)

    def survey(self) -> Iterator[RowCount]:
        for batch in self.batches():
            batch.validate(full=True)
            yield tally_batch(batch, self._columns)

    def schema(self) -> pa.Schema:
        return self._schema

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._file.open_native() as source:
            reader = self._open(source)
            yield from (
                map(reader.get_batch, range(reader.num_record_batches))
                if self._seekable
                else reader
            )
