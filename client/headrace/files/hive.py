"""Hive partitioning: the rows of files under a folder `year=2024` get a column `year` of 2024."""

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
    """Return the partition keys and values, as text, from the folders in a file's path."""
    folders = list(filter(is_partition, PurePosixPath(path).parent.parts))
    if not folders:
        return {}
    import pyarrow.dataset  # Imported late because the import is slow.

    # Parse the values as text, since pyarrow's inference would turn the id 007 into 7.
    keys = pa.schema({unquote(folder.partition("=")[0]): pa.string() for folder in folders})
    expression = pyarrow.dataset.HivePartitioning(keys).parse("/".join([*folders, ""]))
    values = pyarrow.dataset.get_partition_keys(expression)
    return {key: values.get(key) for key in keys.names}


def partition_types(options: CsvOptions) -> TypeInference:
    """Return the type inference for partition values. NA is text: Hive has its own null token."""
    return TypeInference(replace(options, nulls=(), decimal="."), [])


def survey_partitions(values: Mapping[str, list[str | None]], types: TypeInference) -> None:
    """Pass every partition value to the type inference.

    A key stays text if two of its values, such as 3.1 and 3.10, would become the same number.
    """
    types.begin_file(list(values), "/")
    for key, cells in values.items():
        types.observe(key, pa.array(cells, pa.string()), "the folders' names")
        spellings = set(filter(None, cells))
        with suppress(InvalidOperation, TypeError):
            if len(set(map(Decimal, spellings))) < len(spellings):
                types.forbid_numbers(key, "two folders' names would be one number")


class Partitioned:
    """An `Input` that adds partition columns to another. A file's own column takes precedence."""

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
