"""Reads JSON files for a load, in two passes: one to infer the types, one to convert the values."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import DataError
from headrace.files.input import Columns, RowCount, batch_of, tally
from headrace.files.json_text import read_chunks
from headrace.files.raw import RawFile
from headrace.tables.nesting import infer_array

_MISFIT = (pa.ArrowException, OverflowError, ValueError)
_MAX_EXACT_FLOAT = 2**53


class JsonTypes:
    """The inferred field types for all the JSON files of a load. Integers widen to floats.

    `given` has the types from --type, and `found` the type of each field seen so far.
    """

    def __init__(self, given: Mapping[str, pa.DataType]) -> None:
        self.given = given
        self.found: dict[str, pa.DataType] = {}
        self._inexact: dict[tuple[str, ...], int] = {}
        """By the path of a nested field, one of its integers that a float cannot hold."""

    def to_array(self, name: str, cells: list[Any]) -> pa.Array:
        if (kind := self.given.get(name)) is None:
            return pa.array(cells, self.found[name])
        if kind == pa.string():
            cells = [c if c is None or isinstance(c, str) else json.dumps(c) for c in cells]
        return infer_array(cells).cast(kind)

    def observe(self, name: str, cells: list[Any]) -> pa.Array:
        """Widen a field's type to fit these cells, and return them in their own inferred type."""
        if name in self.given:
            array = self.to_array(name, cells)
            self.found[name] = array.type
            return array
        array = infer_array(cells)
        kinds = (self.found.get(name, pa.null()), array.type)
        schemas = [pa.schema({name: kind}) for kind in kinds]
        self.found[name] = pa.unify_schemas(schemas, promote_options="permissive")[0].type
        self._require_exact(name, array)
        return array

    def _require_exact(self, name: str, array: pa.Array) -> None:
        """Raise `ValueError` if widening to floats would round an integer of this or any chunk."""
        for path, leaf in _leaves((name,), array):
            if pa.types.is_integer(leaf.type):
                for value in pc.min_max(leaf).as_py().values():
                    if abs(value or 0) > _MAX_EXACT_FLOAT:
                        self._inexact[path] = value
        if self._inexact:
            for path, leaf in _leaves((name,), pa.array([], self.found[name])):
                if path in self._inexact and pa.types.is_floating(leaf.type):
                    raise ValueError(f"it has floats, and no float equals {self._inexact[path]}")


def _leaves(path: tuple[str, ...], array: pa.Array) -> Iterator[tuple[tuple[str, ...], pa.Array]]:
    if pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves((*path, field.name), child)
    elif pa.types.is_list(array.type):
        yield from _leaves(path, array.flatten())
    else:
        yield path, array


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
        for place, rows in read_chunks(self._file, self._orient):
            self._names |= dict.fromkeys(name for row in rows for name in row)
            arrays = {}
            for name in self._names:
                try:
                    arrays[name] = self._types.observe(name, [row.get(name) for row in rows])
                except _MISFIT as error:
                    raise DataError(
                        f"field {name!r} has no one type by {place} of {self.name} ({error}); "
                        f"keep it as text with --type {name}=string"
                    ) from error
            yield tally(len(rows), arrays, self._columns)

    def schema(self) -> pa.Schema:
        return pa.schema({name: self._types.found[name] for name in self._names})

    def batches(self) -> Iterator[pa.RecordBatch]:
        for _, rows in read_chunks(self._file, self._orient):
            arrays = {n: self._types.to_array(n, [row.get(n) for row in rows]) for n in self._names}
            yield batch_of(len(rows), arrays)
