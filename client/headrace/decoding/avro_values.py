"""Scans Avro records, and converts their primitive and logical values to Arrow."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from headrace.decoding.assembly import Words, buffers_of, copy_spans, fixed_width, words_of
from headrace.decoding.avro_schema import TOO_DEEP, Type
from headrace.decoding.scan import scan_avro
from headrace.decoding.scan_twin import NodeKind, Vector
from headrace.records.varint import encode_signed

_NODES = {
    "null": NodeKind.RECORD,
    "boolean": NodeKind.BOOLEAN,
    "int": NodeKind.INT,
    "long": NodeKind.LONG,
    "float": NodeKind.FLOAT,
    "double": NodeKind.DOUBLE,
    "bytes": NodeKind.BYTES,
    "string": NodeKind.BYTES,
    "fixed": NodeKind.FIXED,
    "enum": NodeKind.ENUM,
    "record": NodeKind.RECORD,
    "union": NodeKind.UNION,
    "array": NodeKind.ARRAY,
    "map": NodeKind.ARRAY,
    TOO_DEEP: NodeKind.TOO_DEEP,
}
_ARROW_TYPES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "string": pa.string(),
}
_HEX_DIGITS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)
"""The two characters for each byte."""


class Scan(NamedTuple):
    """The values of some records, in the order written, for each place in the writer's schema."""

    data: pa.Buffer
    vectors: dict[Type, Vector]

    def words(self, place: Type) -> Words:
        return words_of(self.vectors[place])


class Scanner:
    """Scans the records of one writer's schema."""

    def __init__(self, schema: Type) -> None:
        nodes = list(_nodes(schema, 0))
        self._places = [place for place, _ in nodes]
        self.table = b"".join(
            struct.pack("3q", _NODES[place.kind], place.size or len(place.symbols), end)
            for place, end in nodes
        )

    def scan(self, bodies: pa.LargeBinaryArray) -> Scan:
        """Raises `ValueError` if a record is malformed."""
        data, offsets = buffers_of(bodies)
        vectors = scan_avro(memoryview(data).cast("B"), offsets.data, self.table)
        return Scan(data, dict(zip(self._places, vectors, strict=True)))


def _nodes(place: Type, index: int) -> Iterator[tuple[Type, int]]:
    """Yield a type and its descendants, each with the index that follows its last descendant."""
    descendants: list[tuple[Type, int]] = []
    for child in place.children:
        descendants += _nodes(child, index + 1 + len(descendants))
    yield place, index + 1 + len(descendants)
    yield from descendants


def plain_type(kind: Type) -> pa.DataType:
    """Return the Arrow type of a primitive or a fixed, without its logical type."""
    return pa.binary(kind.size) if kind.kind == "fixed" else _ARROW_TYPES[kind.kind]


def primitives(scan: Scan, writer: Type, kind: pa.DataType) -> pa.Array:
    """Return the values of a primitive or a fixed as its own type, or a promoted or logical one."""
    words = scan.words(writer)
    match writer.kind:
        case "boolean":
            return fixed_width(pa.int64(), words).cast(kind)
        case "float":
            return fixed_width(pa.float32(), words.astype(np.uint32)).cast(kind)
        case "double":
            return fixed_width(kind, words)
        case "int" | "long":
            base = "f" if types.is_floating(kind) else "i"
            values = fixed_width(kind, words.astype(f"{base}{kind.byte_width}", copy=False))
            return _validated(values) if types.is_time(kind) else values
        case _ if types.is_decimal(kind):
            return _decimals(kind, scan.data, words)
        case "fixed" if types.is_string(kind):
            return _uuids(scan.data, words)
    return copy_spans(kind, scan.data, words)


def _decimals(kind: pa.DataType, data: pa.Buffer, spans: Words) -> pa.Array:
    """Convert big-endian two's complement of any length to Arrow's little-endian of one length."""
    octets, starts, ends = np.frombuffer(data, np.uint8), spans[::2], spans[1::2]
    sizes, width = ends - starts, kind.byte_width
    if not sizes.all():
        raise ValueError("a decimal has no bytes")
    for start, end in spans.reshape(-1, 2)[sizes > width]:
        value = int.from_bytes(data[start:end], signed=True)
        if abs(value) >= 10**kind.precision:
            raise ValueError(f"a decimal has more than {kind.precision} digits")
    signs = (octets[starts].view(np.int8) >> 7).view(np.uint8)
    values: NDArray[Any] = np.repeat(signs, width).reshape(-1, width)
    for place in range(min(width, sizes.max())):
        values[:, place] = np.where(sizes > place, octets[np.maximum(ends - 1 - place, 0)], signs)
    return _validated(fixed_width(kind, values))


def _uuids(data: pa.Buffer, spans: Words) -> pa.Array:
    octets = np.frombuffer(data, np.uint8)[spans[::2, None] + np.arange(16)]
    text = np.insert(_HEX_DIGITS[octets].view(np.uint8), [8, 12, 16, 20], ord("-"), axis=1)
    return fixed_width(pa.binary(36), np.ascontiguousarray(text)).cast(pa.string())


def _validated(values: pa.Array) -> pa.Array:
    """Check that times are within a day, and decimals within their precision."""
    values.validate(full=True)
    return values


def encode_default(kind: Type, value: Any) -> bytes:
    """Encode a field's default, given as JSON. Raises `ValueError` if it is not of that type."""
    match kind.kind, value:
        case "null", None:
            return b""
        case "boolean", bool():
            return bytes([value])
        case "int", int() if -(2**31) <= value < 2**31:
            return encode_signed(value)
        case "long", int() if -(2**63) <= value < 2**63:
            return encode_signed(value)
        case "float" | "double", int() | float() | "NaN" | "Infinity" | "-Infinity":
            return np.array(float(value), "<f4" if kind.kind == "float" else "<f8").tobytes()
        case "string" | "bytes", str():
            octets = value.encode("utf-8" if kind.kind == "string" else "latin-1")
            return encode_signed(len(octets)) + octets
        case "fixed", str() if len(value) == kind.size:
            return bytes(value, "latin-1")
        case "enum", str() if value in kind.symbols:
            return encode_signed(kind.symbols.index(value))
        case "array", list():
            return _block([encode_default(kind.members[0], item) for item in value])
        case "map", dict():
            return _block([b"".join(map(encode_default, kind.members, kv)) for kv in value.items()])
        case "record", dict():
            values = [(each.type, value.get(each.name, each.default)) for each in kind.fields]
            return b"".join(encode_default(*each) for each in values)
        case "union", _:
            for index, branch in enumerate(kind.members):
                with suppress(ValueError):
                    return encode_signed(index) + encode_default(branch, value)
    raise ValueError(f"{value!r} is not a value of {kind}")


def _block(items: list[bytes]) -> bytes:
    return encode_signed(len(items)) + b"".join(items) + b"\0" if items else b"\0"
