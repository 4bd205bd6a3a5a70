"""The columns that `metadata=` adds: a record's key, timestamp, place and headers."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from headrace.decoding.records import Records

TYPES = {
    "key": pa.binary(),
    "timestamp": pa.timestamp("ms", "UTC"),
    "partition": pa.int32(),
    "offset": pa.int64(),
    "topic": pa.string(),
    "headers": pa.map_(pa.string(), pa.binary()),
}


def column_name(name: str) -> str:
    return f"_{name}"


def metadata_fields(names: Iterable[str]) -> list[pa.Field]:
    return [pa.field(column_name(name), TYPES[name]) for name in names]


def metadata_of(records: Records, *, with_headers: bool) -> pa.StructArray:
    """Return the metadata that differs between a partition's records, with a row for each."""
    arrays = {
        "key": records.as_array(records.keys).cast(TYPES["key"]),
        "timestamp": pa.array(records.timestamps, TYPES["timestamp"]),
        "offset": pa.array(records.offsets),
    }
    if with_headers:
        arrays["headers"] = _headers(records)
    return pa.StructArray.from_arrays(list(arrays.values()), list(arrays))


def _headers(records: Records) -> pa.MapArray:
    headers = records.headers
    names = [name.decode(errors="replace") for name in records.as_bytes(headers[:, 1:3])]
    starts = np.append(np.searchsorted(headers[:, 0], records.offsets), len(headers))
    return pa.MapArray.from_arrays(
        pa.array(starts, pa.int32()),
        pa.array(names, pa.string()),
        records.as_array(headers[:, 3:]).cast(pa.binary()),
    )


def metadata_columns(
    stored: pa.StructArray, names: Sequence[str], *, topic: str, partition: int
) -> list[pa.Array]:
    """Return the columns of `metadata_fields(names)`, given the result of `metadata_of`."""
    constants = {"topic": topic, "partition": partition}
    return [
        pa.repeat(pa.scalar(constants[name], TYPES[name]), len(stored))
        if name in constants
        else stored.field(name)
        for name in names
    ]
