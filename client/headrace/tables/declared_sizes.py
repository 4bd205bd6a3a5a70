"""Limits on the sizes that an Arrow IPC stream declares, checked before pyarrow reads it.

pyarrow allocates whatever a stream's headers ask for. A body may be compressed, buffers may
overlap, a null column needs no buffer, and all of a schema's fields may point at one long name, so
a few bytes can expand to terabytes. These checks raise `struct.error` or `ValueError`.
"""

from collections.abc import Iterator
from functools import lru_cache
from struct import unpack_from

from headrace.tables.flatbuffers import child, field, follow, scalar, vector
from headrace.tables.outline import DICTIONARY_BATCH, HEADER, split_messages
from headrace.units import MIB, format_size

MAX_GROWTH_BYTES = 256 * MIB
"""How much larger a decoded table may be than the record that holds it."""
MAX_FREE_VALUES = 2**23
"""How many values a table may have beyond one per bit of its record, nested values included."""
MAX_SCHEMA_BYTES = 16 * MIB
MAX_DEPTH = 32
_ENTRY_BYTES = 256
"""Roughly the memory that pyarrow uses for a field or a metadata pair, excluding its text."""

# Field slots and enum values, from Arrow's Message.fbs and Schema.fbs.
_VERSION, MESSAGE_METADATA, _V5 = 0, 4, 4
_DICTIONARY_DATA, _IS_DELTA = 1, 2
LENGTH, NODES, BUFFERS, COMPRESSION, _VARIADIC_COUNTS = range(5)
_FIELDS, _SCHEMA_METADATA = 1, 2
_NAME, _, _TYPE_KIND, _TYPE, _DICTIONARY, _CHILDREN, _FIELD_METADATA = range(7)
_TIMESTAMP, _TIME_ZONE = 10, 1
_UNION, _TYPE_IDS = 14, 1
_REPEATING_KINDS = (_UNION, 22, 23, 24, 25, 26)
"""Type ids whose rows can share bytes: unions, run-end encoding, and the view types."""


def check_stream(value: memoryview) -> bool:
    """Check a stream's declared sizes, and return whether it also needs `check_repeats`.

    The result is true if the schema has a type in which many rows can refer to the same bytes.
    """
    schema, *batches = split_messages(value)
    size_bytes = dictionary_bytes = values = 0
    for kind, metadata, root, start, end in batches:
        if field(metadata, root, MESSAGE_METADATA) and scalar(metadata, root, _VERSION, "<h") < _V5:
            raise ValueError("it may be compressed in a way that predates Arrow 1.0")
        header = child(metadata, root, HEADER)
        batch = child(metadata, header, _DICTIONARY_DATA) if kind == DICTIONARY_BATCH else header
        lengths = _numbers(metadata, batch, NODES, 2)[::2]
        values += max(sum(lengths), scalar(metadata, batch, LENGTH, "<Q"))
        size_bytes += (buffer_bytes := _buffer_bytes(metadata, batch, value[start:end]))
        if kind == DICTIONARY_BATCH:
            # A delta is appended to a copy of the dictionary so far, so count that copy too.
            if scalar(metadata, header, _IS_DELTA, "<B"):
                size_bytes += dictionary_bytes
            dictionary_bytes += buffer_bytes
    if size_bytes > len(value) + MAX_GROWTH_BYTES:
        raise too_large(size_bytes)
    if values > (most := 8 * len(value) + MAX_FREE_VALUES):
        raise ValueError(f"it has {values:,} values, and one of its size may have {most:,}")
    return check_schema(bytes(value[: schema[-1]]))


def too_large(size_bytes: int) -> ValueError:
    return ValueError(
        f"it expands to {format_size(size_bytes)}, and may grow by "
        f"{format_size(MAX_GROWTH_BYTES)}; write fewer rows to a record"
    )


def _numbers(metadata: memoryview, table: int, slot: int, per_item: int) -> tuple[int, ...]:
    items = vector(metadata, table, slot, 8 * per_item)
    return unpack_from(f"<{len(items) * per_item}Q", metadata, items.start) if items else ()


def _buffer_bytes(metadata: memoryview, batch: int, body: memoryview) -> int:
    """Return the total size of a batch's buffers once they are decompressed."""
    buffers = _numbers(metadata, batch, BUFFERS, 2)
    positions, sizes = buffers[::2], buffers[1::2]
    if sum(_numbers(metadata, batch, _VARIADIC_COUNTS, 1)) > len(sizes):
        raise ValueError("it counts more buffers than it has")
    if not field(metadata, batch, COMPRESSION):
        return sum(sizes)
    # Each compressed buffer starts with its uncompressed size, or with -1 if it is stored raw.
    return sum(
        max(size, int.from_bytes(body[at : at + 8], "little", signed=True))
        for at, size in zip(positions, sizes, strict=True)
        if size
    )


@lru_cache(maxsize=16)
def check_schema(message: bytes) -> bool:
    """Check a stream's schema message alone. Returns the same as `check_stream`."""
    _, metadata, root, _, _ = split_messages(memoryview(message))[0]
    walk = _SchemaWalk(metadata)
    walk.spend(len(message))
    walk.visit(child(metadata, root, HEADER), _FIELDS, _SCHEMA_METADATA, 0)
    return walk.repeats


class _SchemaWalk:
    """A traversal of an encoded schema that charges each part against `MAX_SCHEMA_BYTES`.

    Afterwards, `repeats` says whether any field has a type whose rows can share bytes.
    """

    def __init__(self, metadata: memoryview) -> None:
        self.repeats = False
        self._data = metadata
        self._left_bytes = MAX_SCHEMA_BYTES

    def visit(self, parent: int, fields_slot: int, pairs_slot: int, depth: int) -> None:
        data = self._data
        if depth > MAX_DEPTH:
            raise ValueError(f"its types are nested more than {MAX_DEPTH} deep")
        for pair in self._tables(parent, pairs_slot):
            self.spend(len(vector(data, pair, 0, 1)) + len(vector(data, pair, 1, 1)))
        for each in self._tables(parent, fields_slot):
            self._text(each, _NAME)
            kind = scalar(data, each, _TYPE_KIND, "<B")
            if kind == _TIMESTAMP:
                self._text(child(data, each, _TYPE), _TIME_ZONE)
            elif kind == _UNION:
                # pyarrow crashes when it makes a null of a union that has no member types.
                if not vector(data, each, _CHILDREN, 4):
                    raise ValueError("it has a union of no types")
                self.spend(_ENTRY_BYTES + len(vector(data, child(data, each, _TYPE), _TYPE_IDS, 4)))
            self.repeats |= kind in _REPEATING_KINDS or bool(field(data, each, _DICTIONARY))
            self.visit(each, _CHILDREN, _FIELD_METADATA, depth + 1)

    def _tables(self, parent: int, slot: int) -> Iterator[int]:
        items = vector(self._data, parent, slot, 4)
        self.spend(len(items) * _ENTRY_BYTES)
        return (follow(self._data, at) for at in items)

    def _text(self, table: int, slot: int) -> None:
        text = vector(self._data, table, slot, 1)
        self.spend(len(text))
        str(self._data[text.start : text.stop], "utf-8")

    def spend(self, size_bytes: int) -> None:
        self._left_bytes -= size_bytes
        if self._left_bytes < 0:
            raise ValueError(f"its schema expands to more than {format_size(MAX_SCHEMA_BYTES)}")
