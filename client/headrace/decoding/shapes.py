"""Infers Arrow types from rows of Python values, for streams and for `headrace load` alike.

A `Shape` records what was seen at one position of the rows: which kinds of value, how often, and
where first. Shapes are taken a chunk of rows at a time and then merged, so that every row counts
while memory stays bounded. The merged shape gives the type, by these rules at any depth:

- Null fits every type, and integers widen to floats unless one would be rounded.
- An object is a struct of every key that any row has. If it has very many distinct keys and each
  row has few of them, it is a map.
- Any other mix of kinds is a *conflict*, which is raised only if that field is wanted.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from itertools import accumulate, chain, repeat
from types import NoneType
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from headrace.errors import DataError
from headrace.tables.declared_sizes import MAX_DEPTH

Locate = Callable[[int], str]
"""Says where the value with an index came from, such as "partition 0, offset 7"."""

_INTEGER, _FLOAT, _LIST, _OBJECT = "an integer", "a float", "a list", "an object"
_ZONED = "a time with a zone"
_KINDS: Mapping[type, str] = {
    bool: "a boolean",
    int: _INTEGER,
    float: _FLOAT,
    str: "text",
    bytes: "bytes",
    datetime: "a time",
    date: "a date",
    time: "a time of day",
    timedelta: "a duration",
    list: _LIST,
    tuple: _LIST,
    dict: _OBJECT,
}
_SCALAR_TYPES = {
    "a boolean": pa.bool_(),
    "text": pa.string(),
    "bytes": pa.binary(),
    "a time": pa.timestamp("us"),
    _ZONED: pa.timestamp("us", "UTC"),
    "a date": pa.date32(),
    "a time of day": pa.time64("us"),
    "a duration": pa.duration("us"),
}
_NEGATIVE, _INEXACT = "a negative integer", "an integer that a float would round"
_UNSIGNED, _HUGE = "an integer of 2**63 or more", "an integer of over 64 bits"
_EXTREMES: Mapping[str, Callable[[int], bool]] = {
    _NEGATIVE: lambda value: value < 0,
    _INEXACT: lambda value: abs(value) > 2**53,
    _UNSIGNED: lambda value: value >= 2**63,
    _HUGE: lambda value: not -(2**63) <= value < 2**64,
}
_MAX_STRAY_SHARE = 0.1


class _MapRule(NamedTuple):
    """When an object is a map: it has over `keys` distinct keys, and a row has under `fill` of
    them on average. Past `always` keys, the fill does not matter."""

    keys: int
    fill: float
    always: int

    def applies(self, *, keys: int, entries: int, objects: int) -> bool:
        return keys > self.always or (keys > self.keys and entries < self.fill * keys * objects)


_NESTED = _MapRule(keys=128, fill=1 / 4, always=4096)
_TOP_LEVEL = _MapRule(keys=1000, fill=1 / 50, always=100_000)
"""A row cannot be a map, so rows that meet this rule are refused."""


class Sighting(msgspec.Struct, array_like=True):
    """How many values of one kind there are, and where the first is."""

    count: int
    place: str


class Shape(msgspec.Struct, omit_defaults=True):
    """What was seen at one position of some rows. Nulls leave no trace."""

    kinds: dict[str, Sighting] = {}
    extremes: dict[str, str] = {}
    """Where an integer was seen that limits the choice of a type, by its kind in `_EXTREMES`."""
    items: "Shape | None" = None
    """The items of the lists."""
    fields: "dict[str, Shape]" = {}
    """The values of the objects by key, unless the objects are maps."""
    entries: int = 0
    """How many keys the objects have, all together."""
    map_values: "Shape | None" = None
    """The values of the objects, if those are maps."""

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "Shape":
        return msgspec.msgpack.decode(data, type=cls)


class Conflict(DataError):
    """A field has values that no one Arrow type can hold."""

    def __init__(self, message: str, path: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.path = path


def observe_rows(rows: Sequence[Mapping[str, Any]], locate: Locate) -> Shape:
    return _observe(rows, locate, 0)


def observe_values(cells: Sequence[Any]) -> Shape:
    """Return the shape of one field's values, with no places."""
    return _observe(cells, lambda _: "", 1)


def _observe(cells: Sequence[Any], locate: Locate, depth: int) -> Shape:
    shape = Shape()
    for kind, values, where in _by_kind(cells, locate):
        keys = dict.fromkeys(chain.from_iterable(values)) if kind == _OBJECT else {}
        if depth > MAX_DEPTH:
            kind = f"a value nested over {MAX_DEPTH} deep"
        elif not all(isinstance(key, str) for key in keys):
            kind = "objects with keys that are not text"
        part = Shape({kind: Sighting(len(values), where(0))})
        if kind == _INTEGER:
            for value in (min(values), max(values)):
                for extreme, is_met in _EXTREMES.items():
                    if is_met(value):
                        part.extremes[extreme] = where(values.index(value))
        elif kind == _LIST:
            part.items = _observe_all(values, where, depth)
        elif kind == _OBJECT:
            _observe_objects(part, values, keys, where, depth)
        shape = _merge(shape, part, depth) if shape.kinds else part
    return shape


def _by_kind(cells: Sequence[Any], locate: Locate) -> Iterable[tuple[str, Sequence[Any], Locate]]:
    """Group the values that are not null by kind, each group with its own `Locate`."""
    classes = set(map(type, cells))
    if len(classes - {NoneType}) == 1 and datetime not in classes:  # The usual case is quick.
        if NoneType not in classes:
            return [(_kind_of(cells[0]), cells, locate)]
        present = [cell for cell in cells if cell is not None]
        return [(_kind_of(present[0]), present, lambda n: locate(_nth_present(cells, n)))]
    groups: dict[str, list[int]] = defaultdict(list)
    for index, cell in enumerate(cells):
        if cell is not None:
            groups[_kind_of(cell)].append(index)
    return [
        (kind, [cells[index] for index in indexes], _through(indexes, locate))
        for kind, indexes in groups.items()
    ]


def _kind_of(value: object) -> str:
    if isinstance(value, datetime) and value.tzinfo:
        return _ZONED
    for each in type(value).__mro__:
        if each in _KINDS:
            return _KINDS[each]
    return f"a {type(value).__name__}"


def _nth_present(cells: Sequence[Any], number: int) -> int:
    present = (index for index, cell in enumerate(cells) if cell is not None)
    return next(index for count, index in enumerate(present) if count == number)


def _through(indexes: Sequence[int], locate: Locate) -> Locate:
    return lambda number: locate(indexes[number])


def _observe_all(groups: Sequence[Collection[Any]], locate: Locate, depth: int) -> Shape:
    """Return the one shape of all the members of some lists, or of the values of some maps."""

    def locate_member(number: int) -> str:
        ends = enumerate(accumulate(map(len, groups)))
        return locate(next(index for index, end in ends if end > number))

    return _observe(list(chain.from_iterable(groups)), locate_member, depth + 1)


def _observe_objects(
    shape: Shape,
    objects: Sequence[dict[Any, Any]],
    keys: Collection[str],
    locate: Locate,
    depth: int,
) -> None:
    shape.entries = sum(map(len, objects))
    if _rule_at(depth).applies(keys=len(keys), entries=shape.entries, objects=len(objects)):
        shape.map_values = _observe_all([each.values() for each in objects], locate, depth)
        return
    for key in keys:
        shape.fields[key] = _observe(column_of(objects, key), locate, depth + 1)


def column_of(objects: Sequence[dict[Any, Any]], key: str) -> list[Any]:
    return list(map(dict.get, objects, repeat(key)))


def _rule_at(depth: int) -> _MapRule:
    return _NESTED if depth else _TOP_LEVEL


def merge_shapes(shapes: Iterable[Shape]) -> Shape:
    """Return the shape of the rows of several shapes, in that order."""
    merged = Shape()
    for shape in shapes:
        _merge(merged, shape, 0)
    return merged


def _merge(into: Shape, other: Shape, depth: int) -> Shape:
    for kind, sighting in other.kinds.items():
        into.kinds.setdefault(kind, Sighting(0, sighting.place)).count += sighting.count
    into.extremes = other.extremes | into.extremes
    if other.items:
        into.items = _merge(into.items or Shape(), other.items, depth + 1)
    if _OBJECT not in other.kinds:
        return into
    into.entries += other.entries
    for key, field in other.fields.items():
        _merge(into.fields.setdefault(key, Shape()), field, depth + 1)
    counts = {"entries": into.entries, "objects": into.kinds[_OBJECT].count}
    if (
        into.map_values
        or other.map_values
        or _rule_at(depth).applies(keys=len(into.fields), **counts)
    ):
        values = into.map_values or Shape()
        for each in filter(None, [*into.fields.values(), other.map_values]):
            _merge(values, each, depth + 1)
        into.fields, into.map_values = {}, values
    return into


def type_of(shape: Shape, path: tuple[str, ...], *, skips_strays: bool = False) -> pa.DataType:
    """Return the type that holds all of a shape's values. Raises `Conflict`.

    With `skips_strays`, a kind that up to a tenth of the values have (or just one) is ignored. The
    rows with such values do not fit the result.
    """
    kind = kind_of(shape, path, skips_strays=skips_strays)
    if kind == _LIST:
        return pa.list_(type_of(shape.items or Shape(), path, skips_strays=skips_strays))
    if kind != _OBJECT:
        return _scalar_type(shape, kind, path)
    if shape.map_values:
        return pa.map_(pa.string(), type_of(shape.map_values, path, skips_strays=skips_strays))
    return pa.struct(
        (key, type_of(field, (*path, key), skips_strays=skips_strays))
        for key, field in shape.fields.items()
    )


def kind_of(shape: Shape, path: tuple[str, ...], *, skips_strays: bool = False) -> str | None:
    """Return the one kind of a shape's values, or None if all are null. Raises `Conflict`."""
    kinds = dict(shape.kinds)
    if _FLOAT in kinds and (integers := kinds.pop(_INTEGER, None)):
        kinds[_FLOAT] = Sighting(kinds[_FLOAT].count + integers.count, kinds[_FLOAT].place)
    if len(kinds) < 2:
        return next(iter(kinds), None)
    usual, other, *_ = sorted(kinds, key=lambda kind: -kinds[kind].count)
    total = sum(each.count for each in kinds.values())
    strays = total - kinds[usual].count
    if skips_strays and total > 2 and strays <= max(_MAX_STRAY_SHARE * total, 1):
        return usual
    raise _conflict(path, {kind: kinds[kind].place for kind in kinds if kind in (usual, other)})


def _scalar_type(shape: Shape, kind: str | None, path: tuple[str, ...]) -> pa.DataType:
    places = shape.extremes | {name: each.place for name, each in shape.kinds.items()}
    if kind is None:
        return pa.null()
    if kind not in (_INTEGER, _FLOAT):
        if kind not in _SCALAR_TYPES:
            raise _conflict(path, {kind: places[kind]})
        return _SCALAR_TYPES[kind]
    for clash in ([_INEXACT, _FLOAT], [_HUGE], [_NEGATIVE, _UNSIGNED]):
        if all(each in places for each in clash):
            raise _conflict(path, {each: places[each] for each in clash})
    return pa.float64() if kind == _FLOAT else pa.uint64() if _UNSIGNED in places else pa.int64()


def _conflict(path: tuple[str, ...], places: Mapping[str, str]) -> Conflict:
    seen = ", and ".join(f"{kind} at {at}" if at else kind for kind, at in places.items())
    problem = "has no one type" if len(places) > 1 else "has no Arrow type"
    subject = f"field {'.'.join(path)!r} {problem}: " if path else ""
    return Conflict(f"{subject}it has {seen}", path)


def partial_type(shape: Shape) -> pa.DataType | None:
    """Return a shape's type without the struct fields that conflict, or None if it all does."""
    try:
        kind = kind_of(shape, ())
        if kind not in (_LIST, _OBJECT):
            return _scalar_type(shape, kind, ())
    except Conflict:
        return None
    if members := shape.items if kind == _LIST else shape.map_values:
        if (inner := partial_type(members)) is None:
            return None
        return pa.list_(inner) if kind == _LIST else pa.map_(pa.string(), inner)
    types = ((key, partial_type(field)) for key, field in shape.fields.items())
    return pa.struct((key, each) for key, each in types if each is not None)


def is_exact_as_floats(shape: Shape) -> bool:
    return _INEXACT not in shape.extremes


def needs_floats(shape: Shape) -> bool:
    return _FLOAT in shape.kinds and is_exact_as_floats(shape)


def dotted_fields(shape: Shape, prefix: str = "") -> list[str]:
    """Return the names of a shape's fields, and of all the fields within them."""
    nested = (dotted_fields(field, f"{prefix}{key}.") for key, field in shape.fields.items())
    return [*(prefix + key for key in shape.fields), *chain.from_iterable(nested)]


def is_struct(shape: Shape) -> bool:
    return _OBJECT in shape.kinds and shape.map_values is None
