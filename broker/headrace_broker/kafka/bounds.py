"""Checks the lengths in a request before kio, the Kafka protocol library, decodes it.

kio allocates whatever length an array declares, which lets five bytes abort the process. It also
rejects unknown tagged fields, which the protocol says to skip. `checked` walks a message by its
schema, checks every length against the frame, and returns the message without its tagged fields.
None of the APIs that this broker serves reads a tagged field.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any, Final, get_args, get_origin

from headrace.records.varint import read_unsigned

MAX_ELEMENTS: Final = 100_000
"""The limit on array elements in one request, which bounds how long it can block the event loop."""
_WIDTHS: Final = {
    "bool": 1,
    "int8": 1,
    "int16": 2,
    "uint16": 2,
    "error_code": 2,
    "int32": 4,
    "uint32": 4,
    "timedelta_i32": 4,
    "int64": 8,
    "uint64": 8,
    "float64": 8,
    "timedelta_i64": 8,
    "datetime_i64": 8,
    "uuid": 16,
}


Schema = Any
"""One of kio's classes: a struct of a message, in one version."""


class Malformed(Exception):
    """A request that cannot be parsed or is not allowed, so that its connection must close."""


class BoundedReader:
    """A cursor over a request, which raises `Malformed` at a length that is out of bounds."""

    def __init__(self, data: memoryview, position: int = 0) -> None:
        self.data = data
        self.position = position
        self.elements = 0
        self.tags: list[tuple[int, int]] = []
        """The start and end of each tag section that was not empty."""

    def skip(self, size_bytes: int) -> None:
        self.position += size_bytes
        if self.position > len(self.data):
            raise Malformed("a field runs past the end of the request")

    def take(self, size_bytes: int) -> memoryview:
        self.skip(size_bytes)
        return self.data[self.position - size_bytes : self.position]

    def varint(self) -> int:
        try:
            value, self.position = read_unsigned(self.data, self.position)
        except IndexError:
            raise Malformed("a varint does not end") from None
        return value

    def length(self, width: int, *, nullable: bool = True) -> int:
        """Read a length of `width` bytes, or a compact one if that is 0. Null counts as 0."""
        if width:
            self.skip(width)
            length = int.from_bytes(self.data[self.position - width : self.position], signed=True)
        else:
            length = self.varint() - 1
        if length < -nullable:
            raise Malformed("a length is negative")
        return max(length, 0)

    def array(self, flexible: bool, *, nullable: bool = False) -> range:
        """Read an array's length, and return a range to iterate over its elements."""
        return range(self.count(self.length(0 if flexible else 4, nullable=nullable)))

    def string(self, flexible: bool) -> memoryview:
        if (size_bytes := self.length(0 if flexible else 2)) >= 2**15:
            raise Malformed("a string is too long")
        return self.take(size_bytes)

    def skip_tags(self) -> None:
        start = self.position
        for _ in range(self.count(self.varint())):
            self.varint()
            self.skip(self.varint())
        if self.position > start + 1:
            self.tags.append((start, self.position))

    def count(self, elements: int) -> int:
        """Check a count of elements against `MAX_ELEMENTS` and the bytes left, and return it."""
        self.elements += elements
        if elements > len(self.data) - self.position or self.elements > MAX_ELEMENTS:
            raise Malformed("an array is longer than the request, or than any may be")
        return elements


def checked(schema: Schema, data: memoryview) -> bytes:
    """Return the message at the start of `data`, safe for kio to read. Raises `Malformed`."""
    cursor = BoundedReader(data)
    _skipper(schema)(cursor)
    parts, position = [], 0
    for start, end in cursor.tags:
        parts.append(data[position:start])
        position = end
    return b"\0".join([*parts, data[position : cursor.position]])


def nested_schema(annotation: Any) -> Schema | None:
    """Return the struct that a field holds, alone or in an array."""
    if dataclasses.is_dataclass(annotation):
        return annotation if isinstance(annotation, type) else None
    return next(filter(None, map(nested_schema, get_args(annotation))), None)


Skip = Callable[[BoundedReader], object]


@cache
def _skipper(schema: Schema) -> Skip:
    """Build a function that moves a cursor past one struct of this schema."""
    flexible = schema.__flexible__
    fields = [field for field in dataclasses.fields(schema) if "tag" not in field.metadata]
    steps = [_field_skipper(field, flexible) for field in fields] + [
        BoundedReader.skip_tags
    ] * flexible

    def skip(cursor: BoundedReader) -> None:
        for step in steps:
            step(cursor)

    return skip


def _field_skipper(field: "dataclasses.Field[Any]", flexible: bool) -> Skip:
    schema = nested_schema(field.type)
    element = _skipper(schema) if schema else _value_skipper(field.metadata["kafka_type"], flexible)
    if not any(get_origin(option) is tuple for option in (field.type, *get_args(field.type))):
        return element

    nullable = type(None) in get_args(field.type)

    def skip_array(cursor: BoundedReader) -> None:
        for _ in cursor.array(flexible, nullable=nullable):
            element(cursor)

    return skip_array


def _value_skipper(kafka_type: str, flexible: bool) -> Skip:
    if width := _WIDTHS.get(kafka_type):
        return lambda cursor: cursor.skip(width)
    if kafka_type == "string":
        return lambda cursor: cursor.string(flexible)
    return lambda cursor: cursor.skip(cursor.length(0 if flexible else 4))
