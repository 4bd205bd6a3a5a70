"""Protobuf's scalar types: how each is written, which can replace which, and their Arrow arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.descriptor import FieldDescriptor as Field
from numpy.typing import NDArray

from headrace.decoding.assembly import Conversion, Words, copy_spans, fixed_width
from headrace.decoding.scan_twin import Label, WireType


class Values(NamedTuple):
    """One field's scanned values, in some messages."""

    data: pa.Buffer
    offsets: Words
    """Where each message's values start and end, counted in values. Empty if implicit."""
    words: Words


class Encoding(NamedTuple):
    name: str
    wire_type: WireType
    family: str
    """The types of one family can replace each other in a later version."""
    arrow_type: pa.DataType = None
    from_words: Callable[[Words], NDArray[Any]] = np.asarray


def _low_bits(dtype: str) -> Callable[[Words], NDArray[Any]]:
    unsigned = f"u{np.dtype(dtype).itemsize}"
    return lambda words: words.astype(unsigned).view(dtype)


def _zigzag(dtype: str) -> Callable[[Words], NDArray[Any]]:
    def from_words(words: Words) -> NDArray[Any]:
        bits = words.astype(f"u{np.dtype(dtype).itemsize}")
        signed: NDArray[Any] = ((bits >> 1) ^ -(bits & 1)).view(dtype)
        return signed

    return from_words


_VARINT, _I32, _I64, _LEN = WireType.VARINT, WireType.I32, WireType.I64, WireType.LEN
ENCODINGS = {
    Field.TYPE_INT32: Encoding("int32", _VARINT, "varint", pa.int32(), _low_bits("i4")),
    Field.TYPE_INT64: Encoding("int64", _VARINT, "varint", pa.int64()),
    Field.TYPE_UINT32: Encoding("uint32", _VARINT, "varint", pa.uint32(), _low_bits("u4")),
    Field.TYPE_UINT64: Encoding("uint64", _VARINT, "varint", pa.uint64(), _low_bits("u8")),
    Field.TYPE_BOOL: Encoding("bool", _VARINT, "varint", pa.bool_(), lambda words: words != 0),
    Field.TYPE_ENUM: Encoding("enum", _VARINT, "varint", pa.string(), _low_bits("i4")),
    Field.TYPE_SINT32: Encoding("sint32", _VARINT, "zigzag", pa.int32(), _zigzag("i4")),
    Field.TYPE_SINT64: Encoding("sint64", _VARINT, "zigzag", pa.int64(), _zigzag("i8")),
    Field.TYPE_FIXED32: Encoding("fixed32", _I32, "fixed32", pa.uint32(), _low_bits("u4")),
    Field.TYPE_SFIXED32: Encoding("sfixed32", _I32, "fixed32", pa.int32(), _low_bits("i4")),
    Field.TYPE_FIXED64: Encoding("fixed64", _I64, "fixed64", pa.uint64(), _low_bits("u8")),
    Field.TYPE_SFIXED64: Encoding("sfixed64", _I64, "fixed64", pa.int64()),
    Field.TYPE_FLOAT: Encoding("float", _I32, "float", pa.float32(), _low_bits("f4")),
    Field.TYPE_DOUBLE: Encoding("double", _I64, "double", pa.float64(), _low_bits("f8")),
    Field.TYPE_STRING: Encoding("string", _LEN, "bytes", pa.string()),
    Field.TYPE_BYTES: Encoding("bytes", _LEN, "bytes", pa.binary()),
    Field.TYPE_MESSAGE: Encoding("message", _LEN, "message"),
    Field.TYPE_GROUP: Encoding("group", WireType.START_GROUP, "group"),
}


def takes_span(field: Field) -> bool:
    return ENCODINGS[field.type].wire_type in (WireType.LEN, WireType.START_GROUP)


def label_of(field: Field) -> Label:
    if field.is_repeated:
        return Label.REPEATED
    return Label.SINGULAR if field.has_presence or takes_span(field) else Label.IMPLICIT


def is_compatible(writer: Field, reader: Field) -> bool:
    """Return whether protobuf reads a field's values with another type, rather than drop them."""
    if writer.is_repeated and not reader.is_repeated and not takes_span(writer):
        return False
    if {writer.type, reader.type} == {Field.TYPE_BYTES, Field.TYPE_MESSAGE}:
        return True
    return ENCODINGS[writer.type].family == ENCODINGS[reader.type].family


def describe(field: Field) -> str:
    return f"{'repeated ' * field.is_repeated}{ENCODINGS[field.type].name}"


def convert_scalars(writer: Field | None, reader: Field) -> Conversion[Values]:
    """Convert every value of a field. One that the reader's type would change is an error."""
    encoding = ENCODINGS[reader.type]
    written, kind = ENCODINGS[(writer or reader).type], encoding.arrow_type
    if takes_span(reader):
        return Conversion(kind, lambda values, _: copy_spans(kind, values.data, values.words))

    def numbers(values: Values) -> NDArray[Any]:
        read = encoding.from_words(values.words)
        if written is not encoding and (read != written.from_words(values.words)).any():
            raise ValueError(f"{reader.name!r} is too large for {encoding.name}, its newest type")
        return read

    if reader.enum_type:
        return _enum_names(reader, numbers)
    if reader.type == Field.TYPE_BOOL:
        return Conversion(kind, lambda values, _: pa.array(numbers(values)))
    return Conversion(kind, lambda values, _: fixed_width(kind, numbers(values)))


def default_of(field: Field) -> pa.Array:
    """Return an array of the one value that protobuf gives a scalar field which is not set."""
    default = field.default_value
    if field.enum_type:
        default = _names_by_number(field).get(default, str(default))
    return pa.array([default], ENCODINGS[field.type].arrow_type)


def _enum_names(field: Field, numbers: Callable[[Values], NDArray[Any]]) -> Conversion[Values]:
    by_number = _names_by_number(field)
    known, names = pa.array(by_number, pa.int32()), pa.array(by_number.values(), pa.string())

    def make(values: Values, _: int) -> pa.Array:
        read = fixed_width(pa.int32(), numbers(values))
        named = names.take(pc.index_in(read, known))
        return pc.coalesce(named, read.cast(pa.string())) if named.null_count else named

    return Conversion(pa.string(), make, value_bytes=max(map(len, by_number.values())))


def _names_by_number(field: Field) -> dict[int, str]:
    """Of several names for one number, the first is used."""
    assert field.enum_type
    return {each.number: each.name for each in reversed(list(field.enum_type.values))}
