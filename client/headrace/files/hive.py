"""Hive partitioning: a folder named `year=2024` gives the rows of its files a column."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa

from headrace.files.csv_dialect import CsvOptions
from headrace.files.csv_types import TypeInference
from headrace.files.input import Input, RowCount


def is_partition(folder: str) -> bool:
    return folder.find("=") > 0


def partition_values(path: str) -> dict[str, str | None]:
    """Return the keys and values, as text, that the folders in a file's path give."""
    folders = list(filter(is_partition, PurePosixPath(path).parent.parts))
    if not folders:
        return {}
    import pyarrow.dataset  # Here, because it is slow to import.

    # As text, since pyarrow's own inference would make 7 of the id 007.
    keys = pa.schema({unquote(folder.partition("=")[0]): pa.string() for folder in folders})
    expression = pyarrow.dataset.HivePartitioning(keys).parse("/".join([*folders, ""]))
    values = pyarrow.dataset.get_partition_keys(expression)
    return {key: values.get(key) for key in keys.names}


def partition_types(options: CsvOptions) -> TypeInference:
    """Hive has a word of its own for null, so NA is text."""
    return TypeInference(replace(options, nulls=(), decimal="."), [])


def survey_partitions(values: Mapping[str, list[str | None]], types: TypeInference) -> None:
    """A key's values are seen together, so that 3.1 and 3.10 are told apart."""
    types.begin_file(list(values), "/")
    for key, cells in values.items():
        types.observe(key, pa.array(cells, pa.string()), "the folders' names")
        spellings = set(filter(None, cells))
        with suppress(InvalidOperation, TypeError):
            if len(set(map(Decimal, spellings))) < len(spellings):
                types.forbid_numbers(key, "two folders' names would be one number")


class Partitioned:
    """A file with its folders' columns. A column that the file has itself is left as it is."""

    def __init__(self, file: Input, values: Mapping[str, str | None], types: TypeInference) -> None:
        self.name = file.name
        self._file = file
        self._cells = {key: pa.array([value], pa.string()) for key, value in values.items()}
        self._types = types

    def survey(self) -> Iterator[RowCount]:
        return self._file.survey()

    def _added(self) -> list[pa.Field]:
        own = self._file.schema().names
        return [pa.field(key, self._types.type_of(key)) for key in self._cells if key not in own]

    def schema(self) -> pa.Schema:
        own = self._file.schema()
        return pa.schema([*own, *self._added()], own.metadata)

    def batches(self) -> Iterator[pa.RecordBatch]:
        values = {f.name: self._types.convert(f.name, self._cells[f.name]) for f in self._added()}
        for batch in self._file.batches():
            for key, value in values.items():
                batch = batch.append_column(key, pa.repeat(value[0], batch.num_rows))
            yield batch
