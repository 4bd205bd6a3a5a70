"""Gives Protobuf's well-known types the Arrow types that mean the same."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError
from google.protobuf.struct_pb2 import ListValue, Struct, Value

from headrace.decoding.assembly import Words, fixed_width

_NANOS_PER_SECOND = 10**9
_MAX_SECONDS = (2**63 - 1) // _NANOS_PER_SECOND - 1
_SCALARS = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes")
_ONE_FIELD = {"google.protobuf.FieldMask", *(f"google.protobuf.{each}Value" for each in _SCALARS)}
JSON_TYPES = {each.DESCRIPTOR.full_name: each for each in (Struct, ListValue, Value)}


class Simpler(NamedTuple):
    """The type that stands for a well-known message, and a function from its struct to that."""

    type: pa.DataType
    convert: Callable[[pa.StructArray], pa.Array]


def simplify(full_name: str, fields: pa.StructType) -> Simpler | None:
    """Return None unless a message has both the name and the fields of a well-known type."""
    if full_name in _ONE_FIELD and fields.num_fields == 1:
        return Simpler(fields.field(0).type, lambda values: values.field(0))
    if full_name not in _TEMPORAL or fields != _TEMPORAL[full_name][0]:
        return None
    _, kind, convert = _TEMPORAL[full_name]

    def from_fields(values: pa.StructArray) -> pa.Array:
        return convert(kind, *(each.to_numpy().astype(np.int64) for each in values.flatten()))

    return Simpler(kind, from_fields)


def json_texts(full_name: str, messages: Iterable[bytes]) -> pa.Array:
    """Convert messages of one of `JSON_TYPES` to JSON text with sorted keys, one at a time."""
    parse = JSON_TYPES[full_name].FromString
    encode = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode
    try:
        return pa.array([encode(_plain(parse(each))) for each in messages], pa.string())
    except DecodeError:
        raise ValueError(f"a {full_name} is malformed") from None


def _plain(value: Any) -> Any:
    match value:
        case Value():
            kind = value.WhichOneof("kind")
            return None if kind in (None, "null_value") else _plain(getattr(value, str(kind)))
        case Struct():
            return {key: _plain(item) for key, item in value.fields.items()}
        case ListValue():
            return [_plain(item) for item in value.values]
        case float() if value.is_integer() and abs(value) <= 2**53:
            return int(value)
    return value


def _nanoseconds(kind: pa.DataType, seconds: Words, nanos: Words) -> pa.Array:
    if not (_within(seconds, -_MAX_SECONDS, _MAX_SECONDS) and _within(nanos, 1 - 10**9, 10**9 - 1)):
        raise ValueError(f"a time is beyond the 292 years either side of zero that {kind} holds")
    return fixed_width(kind, seconds * _NANOS_PER_SECOND + nanos)


def _dates(kind: pa.DataType, years: Words, months: Words, days: Words) -> pa.Array:
    month = ((years - 1970) * 12 + months - 1).astype("datetime64[M]")
    dates = month.astype("datetime64[D]") + (days - 1).astype("timedelta64[D]")
    given = (years | months | days) != 0
    if not (
        _within(years[given], 1, 9999)
        and _within(months[given], 1, 12)
        and (dates.astype("datetime64[M]") == month)[given].all()
    ):
        raise ValueError("a google.type.Date is partial or invalid")
    return pa.array(dates.astype(np.int32), kind, mask=~given)


def _times(
    kind: pa.DataType, hours: Words, minutes: Words, seconds: Words, nanos: Words
) -> pa.Array:
    limits = ((hours, 23), (minutes, 59), (seconds, 59), (nanos, _NANOS_PER_SECOND - 1))
    if not all(_within(part, 0, most) for part, most in limits):
        raise ValueError("a google.type.TimeOfDay is not within a day")
    return _nanoseconds(kind, (hours * 60 + minutes) * 60 + seconds, nanos)


def _within(values: Words, least: int, most: int) -> bool:
    return bool(((least <= values) & (values <= most)).all())


def _int32s(*names: str) -> pa.StructType:
    return pa.struct(dict.fromkeys(names, pa.int32()))


_SECONDS_AND_NANOS = pa.struct({"seconds": pa.int64(), "nanos": pa.int32()})
_TEMPORAL: dict[str, tuple[pa.StructType, pa.DataType, Callable[..., pa.Array]]] = {
    "google.protobuf.Timestamp": (_SECONDS_AND_NANOS, pa.timestamp("ns", "UTC"), _nanoseconds),
    "google.protobuf.Duration": (_SECONDS_AND_NANOS, pa.duration("ns"), _nanoseconds),
    "google.type.Date": (_int32s("year", "month", "day"), pa.date32(), _dates),
    "google.type.TimeOfDay": (
        _int32s("hours", "minutes", "seconds", "nanos"),
        pa.time64("ns"),
        _times,
    ),
}
