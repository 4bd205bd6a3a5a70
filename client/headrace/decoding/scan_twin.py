"""A pure Python implementation of `_scan.c`, which is both its specification and its fallback.

The same tests run against both. A scan checks the structure of untrusted records, and sorts their
values by field into vectors of 64-bit words. A number takes one word. Bytes take two, a *span*:
the positions in `data` at which they start and end. Every argument but `data` holds such words too.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from itertools import pairwise

Vector = bytes | memoryview

_MAX_EMPTY_ITEMS = 1024
"""How many array items that take no bytes, such as nulls, one Avro record may have."""
_MAX_GROUP_DEPTH = 100
_TRUNCATED = "it ends in the middle of a value"
_OUT_OF_RANGE = "a number is out of range"


class NodeKind(IntEnum):
    """The kinds of node in an Avro table, and the words that one value of each gives."""

    BOOLEAN = 0
    INT = 1
    LONG = 2
    FLOAT = 3
    """A float or a double is scanned as its raw bits."""
    DOUBLE = 4
    BYTES = 5
    """A bytes or fixed value is scanned as its span in the input."""
    FIXED = 6
    ENUM = 7
    """The symbol's index."""
    RECORD = 8
    """None. A null is a record with no fields."""
    UNION = 9
    """The branch's index."""
    ARRAY = 10
    """The number of items. An item is one value of each child, so a map has two children."""
    TOO_DEEP = 11
    """The place where a recursive type is cut off. Any value is an error."""


class WireType(IntEnum):
    """Protobuf's wire types. A value of `LEN` or `START_GROUP` gives a span."""

    VARINT = 0
    I64 = 1
    LEN = 2
    START_GROUP = 3
    END_GROUP = 4
    I32 = 5


class Label(IntEnum):
    """How many values a Protobuf field has in one message."""

    SINGULAR = 0
    REPEATED = 1
    IMPLICIT = 2
    """A number that is zero unless it is set. Gives one word for each message, and no offsets."""


def scan_avro(data: memoryview, offsets: memoryview, table: bytes, /) -> list[Vector]:
    """Scan the Avro records that lie between consecutive `offsets`. Return a vector for each node.

    `table` lists the schema's nodes, each before its children. A node is three words: its kind, the
    size of a fixed or an enum, and the index of the node after its last descendant. Raises
    `ValueError` if a record is malformed.
    """
    nodes = list(struct.iter_unpack("3q", table))
    vectors: list[list[int]] = [[] for _ in nodes]
    for start, end in pairwise(_words(offsets)):
        cursor = _AvroCursor(data, start, end, nodes, vectors)
        cursor.scan(0)
        if cursor.at != end:
            raise ValueError("bytes follow its last value")
    return [_pack(vector) for vector in vectors]


def scan_protobuf(
    data: memoryview, spans: memoryview, rows: memoryview, table: bytes, strict: bool, /
) -> list[Vector]:
    """Scan Protobuf messages of one type, without entering the messages that they hold.

    Message `i` is the concatenation of spans `rows[i]` to `rows[i + 1]`. `table` lists the fields
    by ascending number. A field is four words: its number, its wire type, its label,
    and the index of its oneof or -1. Other fields are skipped, or with `strict` are errors.

    Returns two vectors for each field: the offsets of each message's words in the second, and the
    words of every value, except those that a later member of a oneof replaced. Raises `ValueError`
    if a message is malformed.
    """
    fields = {field[0]: field[1:] for field in struct.iter_unpack("4q", table)}
    implicit = {number for number, (_, label, _) in fields.items() if label == Label.IMPLICIT}
    offsets = {number: [] if number in implicit else [0] for number in fields}
    values: dict[int, list[int]] = {number: [] for number in fields}
    positions = _words(spans)
    for first, end in pairwise(_words(rows)):
        members: dict[int, int] = {}
        for number in implicit:
            values[number].append(0)
        for span in range(first, end):
            cursor = _ProtobufCursor(data, positions[2 * span], positions[2 * span + 1])
            while cursor.at < cursor.end:
                tag = cursor.varint32()
                if (number := tag >> 3) not in fields:
                    if strict:
                        raise ValueError("a map's entry has an unknown field")
                    cursor.value(tag)
                    continue
                wire_type, label, oneof = fields[number]
                if label == Label.IMPLICIT:
                    values[number].pop()
                if oneof >= 0 and (replaced := members.get(oneof, number)) != number:
                    del values[replaced][offsets[replaced][-1] :]
                members[oneof] = number
                values[number] += cursor.field(tag, wire_type, label == Label.REPEATED)
        for number in fields.keys() - implicit:
            offsets[number].append(len(values[number]))
    return [_pack(vectors[number]) for number in fields for vectors in (offsets, values)]


class _Cursor:
    def __init__(self, data: memoryview, at: int, end: int) -> None:
        self.data, self.at, self.end = data, at, end

    def span(self, size: int) -> list[int]:
        if not 0 <= size <= self.end - self.at:
            raise ValueError(_TRUNCATED)
        self.at += size
        return [self.at - size, self.at]

    def little_endian(self, size: int) -> int:
        start, end = self.span(size)
        return int.from_bytes(self.data[start:end], "little")

    def varint(self) -> int:
        value, shift, byte = 0, 0, 0x80
        while byte >= 0x80:
            byte = self.little_endian(1)
            if shift == 63 and byte > 1:
                raise ValueError(_OUT_OF_RANGE)
            value |= (byte & 0x7F) << shift
            shift += 7
        return value


class _AvroCursor(_Cursor):
    def __init__(
        self,
        data: memoryview,
        at: int,
        end: int,
        nodes: list[tuple[int, ...]],
        vectors: list[list[int]],
    ) -> None:
        super().__init__(data, at, end)
        self._nodes, self._vectors = nodes, vectors
        self._empty_items = 0

    def scan(self, node: int) -> None:
        kind, size, _ = self._nodes[node]
        vector = self._vectors[node]
        match kind:
            case NodeKind.BOOLEAN:
                vector.append(_within(self.little_endian(1), 0, 2, "a boolean is neither 0 nor 1"))
            case NodeKind.INT:
                vector.append(_within(self._long(), -(2**31), 2**31, _OUT_OF_RANGE))
            case NodeKind.LONG:
                vector.append(self._long())
            case NodeKind.FLOAT | NodeKind.DOUBLE:
                vector.append(self.little_endian(4 if kind == NodeKind.FLOAT else 8))
            case NodeKind.BYTES | NodeKind.FIXED:
                vector += self.span(size if kind == NodeKind.FIXED else self._long())
            case NodeKind.ENUM:
                vector.append(_within(self._long(), 0, size, "an enum has no such symbol"))
            case NodeKind.RECORD:
                for child in self._children(node):
                    self.scan(child)
            case NodeKind.UNION:
                branches = list(self._children(node))
                vector.append(_within(self._long(), 0, len(branches), "a union has no such branch"))
                self.scan(branches[vector[-1]])
            case NodeKind.ARRAY:
                vector.append(self._blocks(node))
            case _:
                raise ValueError("a recursive type is nested too deep")

    def _blocks(self, node: int) -> int:
        items = 0
        while count := self._long():
            size = self._long() if count < 0 else None
            block_start = self.at
            for _ in range(abs(count)):
                item_start = self.at
                for child in self._children(node):
                    self.scan(child)
                self._empty_items += self.at == item_start
                if self._empty_items > _MAX_EMPTY_ITEMS:
                    raise ValueError("it has too many array items that take no bytes")
            if size not in (None, self.at - block_start):
                raise ValueError("an array block has the wrong size")
            items += abs(count)
        return items

    def _children(self, node: int) -> Iterator[int]:
        child = node + 1
        while child < self._nodes[node][2]:
            yield child
            child = self._nodes[child][2]

    def _long(self) -> int:
        zigzag = self.varint()
        return (zigzag >> 1) ^ -(zigzag & 1)


class _ProtobufCursor(_Cursor):
    def varint32(self) -> int:
        """Read a tag or a length, which protobuf limits to five bytes and 32 bits."""
        start, value = self.at, self.varint()
        if value >= 2**32 or self.at - start > 5:
            raise ValueError(_OUT_OF_RANGE)
        return value

    def field(self, tag: int, wire_type: int, repeated: bool) -> list[int]:
        """Read a known field's value, or a packed run of its values."""
        if tag & 7 == wire_type:
            return self.value(tag)
        if tag & 7 != WireType.LEN or not repeated or wire_type == WireType.START_GROUP:
            raise ValueError("a field has the wrong wire type")
        packed, words = _ProtobufCursor(self.data, *self.value(tag)), []
        while packed.at < packed.end:
            words.append(packed._number(wire_type))
        return words

    def value(self, tag: int, depth: int = 0) -> list[int]:
        wire_type = tag & 7
        if tag < 8 or wire_type in (WireType.END_GROUP, 6, 7) or depth > _MAX_GROUP_DEPTH:
            raise ValueError("a field's tag is invalid")
        if wire_type == WireType.LEN:
            return self.span(self.varint32())
        if wire_type != WireType.START_GROUP:
            return [self._number(wire_type)]
        start = end = self.at
        while (inner := self.varint32()) != tag + 1:
            self.value(inner, depth + 1)
            end = self.at
        return [start, end]

    def _number(self, wire_type: int) -> int:
        if wire_type == WireType.VARINT:
            return self.varint()
        return self.little_endian(8 if wire_type == WireType.I64 else 4)


def _within(value: int, low: int, end: int, fault: str) -> int:
    if not low <= value < end:
        raise ValueError(fault)
    return value


def _words(buffer: memoryview) -> list[int]:
    return [word for (word,) in struct.iter_unpack("q", buffer)]


def _pack(words: list[int]) -> bytes:
    return struct.pack(f"{len(words)}Q", *(word % 2**64 for word in words))
