"""A JSON Lines file as input. It is read twice: once for its types, and once for its values."""

import codecs
import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import pyarrow as pa

from headrace.errors import DataError
from headrace.files.csv_dialect import not_utf8
from headrace.files.raw import RawFile
from headrace.formats.nesting import infer_array
from headrace.units import MIB

_CHUNK_BYTES = 4 * MIB
_MISFIT = (pa.ArrowException, OverflowError)


class JsonTypes:
    """The types of the fields of every JSON Lines file in a load. Integers widen to floats."""

    def __init__(self, given: Mapping[str, pa.DataType]) -> None:
        self.given = given
        self.found: dict[str, pa.DataType] = {}

    def to_array(self, name: str, cells: list[Any]) -> pa.Array:
        if (kind := self.given.get(name)) is None:
            return pa.array(cells, self.found[name])
        if kind == pa.string():
            cells = [c if c is None or isinstance(c, str) else json.dumps(c) for c in cells]
        return infer_array(cells).cast(kind)

    def observe(self, name: str, cells: list[Any]) -> None:
        if name in self.given:
            self.found[name] = self.to_array(name, cells).type
            return
        kinds = (self.found.get(name, pa.null()), infer_array(cells).type)
        schemas = [pa.schema({name: kind}) for kind in kinds]
        self.found[name] = pa.unify_schemas(schemas, promote_options="permissive")[0].type


class JsonLinesFile:
    def __init__(self, file: RawFile, types: JsonTypes) -> None:
        self.name = file.name
        self._file = file
        self._types = types
        self._names: dict[str, None] = {}

    def survey(self) -> Iterator[int]:
        for lines, rows in self._chunks():
            self._names |= dict.fromkeys(name for row in rows for name in row)
            for name in self._names:
                try:
                    self._types.observe(name, [row.get(name) for row in rows])
                except _MISFIT as error:
                    raise DataError(
                        f"field {name!r} has no one type by lines {lines[0]}-{lines[-1]} of "
                        f"{self.name} ({error}); keep it as text with --type {name}=string"
                    ) from error
            yield len(rows)

    def schema(self) -> pa.Schema:
        return pa.schema({name: self._types.found[name] for name in self._names})

    def batches(self) -> Iterator[pa.RecordBatch]:
        for _, rows in self._chunks():
            arrays = [self._types.to_array(n, [row.get(n) for row in rows]) for n in self._names]
            yield pa.RecordBatch.from_arrays(arrays, schema=self.schema())

    def _chunks(self) -> Iterator[tuple[range, list[dict[str, Any]]]]:
        with self._file.open() as source:
            reader, first = io.BufferedReader(source, MIB), 1
            while lines := reader.readlines(_CHUNK_BYTES):
                numbers = range(first, first + len(lines))
                stripped = (line.removeprefix(codecs.BOM_UTF8).strip() for line in lines)
                yield (
                    numbers,
                    [self._parse(*pair) for pair in zip(numbers, stripped, strict=True) if pair[1]],
                )
                first = numbers.stop

    def _parse(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            try:
                row = msgspec.json.decode(line)
            except msgspec.DecodeError:
                row = json.loads(line)  # Slower, but it reads the NaN that Python writes.
        except UnicodeDecodeError:
            raise not_utf8(self.name) from None
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise DataError(f"line {number} of {self.name} is not a JSON object; {_fix(line)}")
        return row


def _fix(line: bytes) -> str:
    if line.startswith(b"["):
        return "it begins an array, so write one object per line, as jq -c '.[]' does"
    if b"\r" in line:
        return "its lines end with a bare CR, so save it with LF or CRLF"
    return f"write one object per line, and nothing else (it is {line[:60]!r})"
