"""Reads Parquet files for a load, in two passes: one to verify the pages, one for the values."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from headrace.errors import DataError
from headrace.files.input import Columns, RowCount, is_wanted, tally_batch
from headrace.files.raw import RawFile
from headrace.units import MIB

_BATCH_BYTES = 4 * MIB
_MAX_BATCH_ROWS = 65_536
_DAY_S = 86_400
_UNIX_EPOCH_DAY = 2_440_588


def is_parquet(file: RawFile) -> bool:
    # "PARE" starts a Parquet file with an encrypted footer, but also a CSV header such as PARENT.
    # Only the Parquet file ends with it too.
    if (magic := file.head(4)) != b"PARE":
        return magic == b"PAR1"
    with file.open_native() as source:
        return bool(source.read_at(4, source.size() - 4) == magic)


@dataclass
class Int96Times:
    """The range and precision of a load's INT96 timestamps, which decide their Arrow unit.

    INT96 has nanosecond precision over a wider range than any one Arrow timestamp type covers.
    """

    far: str | None = None
    """The name of a file with a time outside 1677 to 2262, the range of int64 nanoseconds."""
    fine: str | None = None
    """The name of a file with a time that is not a whole number of microseconds."""

    @property
    def unit(self) -> str:
        if self.far and self.fine:
            raise DataError(
                f"{self.fine} has INT96 times in nanoseconds, and {self.far} has times too far off "
                "to count in them; write those columns as timestamps, or leave them out (--column)"
            )
        return "us" if self.far else "ns"


class ParquetFile:
    """An `Input` for a Parquet file. Only the wanted columns are read."""

    def __init__(self, file: RawFile, columns: Columns, times: Int96Times) -> None:
        self.name = file.name
        self._file = file
        self._times = times
        with self._open("ns") as reader:
            self._metadata = reader.metadata
            paths = reader.reader.column_paths
        self._leaves = [n for n, path in enumerate(paths) if is_wanted(path[0], columns)]
        kinds = {n: self._metadata.schema.column(n).physical_type for n in self._leaves}
        self._int96_leaves = [n for n, kind in kinds.items() if kind == "INT96"]
        self._has_negative_days = False

    @contextmanager
    def _open(self, int96_unit: str) -> Iterator[pyarrow.parquet.ParquetFile]:
        try:
            with self._file.open_native() as source:
                yield pyarrow.parquet.ParquetFile(
                    source,
                    buffer_size=MIB,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit=int96_unit,
                )
        except OSError as error:
            if "decrypt" in str(error).lower():
                raise DataError(
                    f"{self.name} is an encrypted Parquet file; write a copy without encryption"
                ) from error
            if "checksum" in str(error):
                raise DataError(
                    f"{self.name} has a page whose checksum is wrong; get an undamaged copy"
                ) from error
            raise

    def _read(self, int96_unit: str, leaves: list[int]) -> Iterator[pa.RecordBatch]:
        """Yield batches of some leaf columns. Their row ranges are the same for any columns."""
        with self._open(int96_unit) as file:
            for number in range(self._metadata.num_row_groups):
                group = self._metadata.row_group(number)
                rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
                left = group.num_rows
                # Select columns by index, since pyarrow also takes a dotted name for a nested
                # field.
                for batch in file.reader.iter_batches(
                    min(max(rows, 1), _MAX_BATCH_ROWS), [number], column_indices=leaves
                ):
                    left -= batch.num_rows
                    yield batch
                if left:  # pyarrow silently stops at the end of the shortest column.
                    raise DataError(
                        f"row group {number} of {self.name} lacks {left:,} of its rows; "
                        "get an undamaged copy"
                    )

    def survey(self) -> Iterator[RowCount]:
        if len(self._leaves) == self._metadata.num_columns:
            # Report huge rows from the metadata, so that they are rejected before being read.
            for group in map(self._metadata.row_group, range(self._metadata.num_row_groups)):
                if (row_bytes := group.total_byte_size // max(group.num_rows, 1)) > 256 * MIB:
                    yield RowCount(0, row_bytes)
        for batch in self._read("ns", self._leaves):
            batch.validate(full=True)
            yield tally_batch(batch, None)
        if self._int96_leaves:
            self._survey_int96()

    def _int96_readings(self) -> Iterator[tuple[pa.RecordBatch, ...]]:
        """Yield each batch of INT96 columns read three ways: in seconds, in us and in ns.

        pyarrow overflows silently in the finer units. Seconds hold every value, so comparing the
        three reveals overflow and lost precision.
        """
        readings = (self._read(unit, self._int96_leaves) for unit in ("s", "us", "ns"))
        return zip(*readings, strict=True)

    def _survey_int96(self) -> None:
        for batches in self._int96_readings():
            for arrays in zip(*(batch.columns for batch in batches), strict=True):
                for s, us, ns in zip(*map(_leaf_counts, arrays), strict=True):
                    negative = _has_negative_day(s)
                    if (np.abs(s[~negative]) >= 2**63 // 10**6).any() or (
                        negative.any() and not pa.types.is_timestamp(arrays[0].type)
                    ):
                        raise DataError(
                            f"{self.name} has an INT96 time that no timestamp can hold; "
                            "leave its column out with --column"
                        )
                    self._has_negative_days |= bool(negative.any())
                    if (ns // 10**9 != s).any():
                        self._times.far = self.name
                    if (ns - us * 1000)[~negative].any():
                        self._times.fine = self.name

    def schema(self) -> pa.Schema:
        with self._open(self._times.unit) as reader:
            return reader.schema_arrow

    def batches(self) -> Iterator[pa.RecordBatch]:
        batches = self._read(self._times.unit, self._leaves)
        if not self._has_negative_days:
            return batches
        return map(_with_spark_times, batches, self._int96_readings())


def _leaf_counts(array: pa.Array) -> Iterator[Any]:
    """Yield each timestamp leaf of a possibly nested array as int64, with 0 for null."""
    if pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _leaf_counts(field)
    elif pa.types.is_nested(array.type):
        yield from _leaf_counts(array.values)
    else:
        yield array.cast(pa.int64()).fill_null(0).to_numpy()


def _has_negative_day(seconds: Any) -> Any:
    """Return a mask of the times whose Julian day was negative, but was read as unsigned."""
    return seconds >= (2**31 - _UNIX_EPOCH_DAY) * _DAY_S


def _with_spark_times(
    batch: pa.RecordBatch, readings: tuple[pa.RecordBatch, ...]
) -> pa.RecordBatch:
    """Correct the INT96 times with a negative Julian day, which Spark writes.

    Spark writes the day and its nanoseconds as signed, and pyarrow reads them as unsigned. This
    function subtracts the 2**32 days and the 2**64 nanoseconds that a negative value has gained.
    """
    for field in readings[1].schema:
        if pa.types.is_timestamp(field.type):
            [s], [us], [ns] = (_leaf_counts(each[field.name]) for each in readings)
            days = _has_negative_day(s)
            nanoseconds = days & (ns - us * 1000 == 2**64 % 1000)
            gained = days * np.uint64(2**32 * _DAY_S * 10**6 % 2**64)
            gained += nanoseconds * np.uint64(2**64 // 1000)
            counts = pa.array((us.view(np.uint64) - gained).view(np.int64), field.type)
            times = pc.if_else(batch[field.name].is_valid(), counts, None)
            batch = batch.set_column(batch.schema.get_field_index(field.name), field, times)
    return batch
