"""Reads JSON files for a load, in two passes: one to infer the types, one to convert the values."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from headrace.decoding.conversion import MISFIT, coerce_values
from headrace.decoding.inference import infer_schema
from headrace.decoding.shapes import Conflict, Shape, column_of, merge_shapes, observe_rows
from headrace.errors import DataError
from headrace.files.input import Columns, RowCount, batch_of, tally
from headrace.files.json_text import Chunk, read_chunks
from headrace.files.raw import RawFile


class JsonTypes:
    """The field types of all the JSON files of a load, inferred as a stream's are.

    `given` has the types from --type. A field that is not among `columns` gets no type.
    """

    def __init__(self, given: Mapping[str, pa.DataType], columns: Columns) -> None:
        self._given = given
        self._columns = columns
        self._shape = Shape()

    def observe(self, chunk: Chunk) -> dict[str, pa.Array]:
        """Widen the types to fit some rows, and return those as columns of their own types."""
        rows = chunk.rows
        if (columns := self._columns) is not None:
            rows = [{name: row[name] for name in row if name in columns} for row in rows]
        shape = observe_rows(rows, chunk.locate)
        self._shape = merge_shapes([self._shape, shape])
        self.schema()  # This raises at the first chunk that brings a conflict.
        return self.to_arrays(chunk, self._infer(shape))

    def schema(self) -> pa.Schema:
        return self._infer(self._shape)

    def _infer(self, shape: Shape) -> pa.Schema:
        try:
            return infer_schema(shape, types=self._given)
        except Conflict as conflict:
            fix = f"keep it as text with --type {conflict.path[0]}=string"
            raise DataError(f"{conflict}; {fix}") from None
        except DataError as error:
            raise DataError(f"{error}; name those that you want with --column") from None

    def to_arrays(self, chunk: Chunk, schema: pa.Schema) -> dict[str, pa.Array]:
        return {each.name: self._to_array(chunk, each) for each in schema}

    def _to_array(self, chunk: Chunk, field: pa.Field) -> pa.Array:
        cells: list[Any] = column_of(chunk.rows, field.name)
        try:
            convert = coerce_values if field.name in self._given else pa.array
            return convert(cells, field.type)
        except MISFIT as error:
            raise DataError(
                f"field {field.name!r} is not {field.type} at or after {chunk.locate(0)} "
                f"({error}); keep it as text with --type {field.name}=string"
            ) from None


class JsonFile:
    """An `Input` for a JSON file in any of the layouts that `json_text.py` parses."""

    def __init__(
        self, file: RawFile, columns: Columns, types: JsonTypes, orient: str | None
    ) -> None:
        self._orient = orient
        self.name = file.name
        self._file = file
        self._columns = columns
        self._types = types
        self._names: dict[str, None] = {}

    def survey(self) -> Iterator[RowCount]:
        for chunk in read_chunks(self._file, self._orient):
            arrays = self._types.observe(chunk)
            self._names |= dict.fromkeys(arrays)
            yield tally(len(chunk.rows), arrays, self._columns)

    def schema(self) -> pa.Schema:
        every = self._types.schema()
        return pa.schema(map(every.field, self._names))

    def batches(self) -> Iterator[pa.RecordBatch]:
        schema = self.schema()
        for chunk in read_chunks(self._file, self._orient):
            yield batch_of(len(chunk.rows), self._types.to_arrays(chunk, schema))
