"""Inferring types from rows, and converting to them, with no broker."""

import random
from itertools import pairwise

import pyarrow as pa
import pytest

from headrace.decoding.conversion import convert_array, convert_rows
from headrace.decoding.inference import all_fit, infer_schema, unknown_fields, widen
from headrace.decoding.shapes import Conflict, Shape, merge_shapes, observe_rows, partial_type


def shape_of(*chunks):
    starts = [sum(map(len, chunks[:number])) for number in range(len(chunks))]
    shapes = (
        observe_rows(chunk, lambda index, start=start: f"row {start + index}")
        for chunk, start in zip(chunks, starts, strict=True)
    )
    return merge_shapes(Shape.decode(each.encode()) for each in shapes)


def type_of_x(values, *, apart, **options):
    rows = [{"x": value} for value in values]
    shape = shape_of(*[[row] for row in rows]) if apart else shape_of(rows)
    return infer_schema(shape, types={}, **options).field("x").type


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([None, None], pa.null()),
        ([None, True, None], pa.bool_()),
        ([10, 9.99, 10], pa.float64()),
        ([1, 2**63], pa.uint64()),
        (["2024-01-31T00:00:00"], pa.string()),
        ([[], [None], [1], [0.5]], pa.list_(pa.float64())),
        (
            [{"a": None}, {"b": [{"c": 1}]}, {"a": "é"}],
            pa.struct({"a": "string", "b": pa.list_(pa.struct({"c": "int64"}))}),
        ),
        ([{f"w{n}": n} for n in range(200)] + [{"w": 0.5}], pa.map_(pa.string(), pa.float64())),
        ([{f"f{n}": n for n in range(200)}] * 9, pa.struct({f"f{n}": "int64" for n in range(200)})),
    ],
)
def test_a_type_holds_every_value_however_the_rows_are_divided(values, kind, apart):
    assert type_of_x(values, apart=apart) == kind


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([None, 1, "1"], "'x' has no one type: it has an integer at row 1, and text at row 2"),
        ([1, True], "an integer at row 0, and a boolean at row 1"),
        ([{"a": [1, 2]}, None, {"a": [None, {}]}], "'x.a' .* at row 0, and an object at row 2"),
        ([0.5, 1, 2**53 + 1], "a float would round at row 2, and a float at row 0"),
        ([-1, 2**63], "a negative integer at row 0, and an integer of 2\\*\\*63 or more at row 1"),
        ([1, 2**64], "'x' has no Arrow type: it has an integer of over 64 bits at row 1"),
    ],
)
def test_a_conflict_names_the_field_and_where_each_type_is(values, message, apart):
    with pytest.raises(Conflict, match=message):
        type_of_x(values, apart=apart)


def test_only_a_few_strays_are_skipped_and_a_change_of_type_is_still_a_conflict():
    assert type_of_x([1] * 90 + ["a"] * 10, apart=False, skips_strays=True) == pa.int64()
    with pytest.raises(Conflict):
        type_of_x([1] * 80 + ["a"] * 20, apart=False, skips_strays=True)


def test_a_field_that_is_not_wanted_cannot_conflict():
    shape = shape_of([{"a": 1, "b": {"c": 1, "d": 1}}, {"a": "1", "b": {"c": 2, "d": "1"}}])
    schema = infer_schema(shape, wanted=["b.c"], types={})
    assert schema == pa.schema({"b": pa.struct({"c": "int64"})})
    assert all_fit(shape, pa.struct(schema))


def test_a_later_shape_widens_a_type_and_adds_no_field():
    kind = pa.struct({"a": pa.null(), "b": pa.struct({"c": "int64"}), "e": "int64"})
    shape = shape_of([{"a": [1], "b": {"c": 0.5, "d": 1}, "e": "text", "f": 1}])
    wider = pa.struct({"a": pa.list_(pa.int64()), "b": pa.struct({"c": "float64"}), "e": "int64"})
    assert widen(kind, shape, skips_strays=False) == wider
    assert list(unknown_fields(shape, kind)) == ["b.d", "f"]


@pytest.mark.parametrize(
    ("kind", "fits", "misfits"),
    [
        (pa.int8(), [1, 2.0, None], [1.5, 300, "1", True]),
        (pa.string(), ["a"], [1, ["a"]]),
        (pa.list_(pa.float32(), 2), [[1, 0.5], None], [[1], "ab", ["a", "b"]]),
        (pa.struct({"a": "int32"}), [{"a": 1}, None], [{"a": 0.5}, [1]]),
        (pa.map_(pa.string(), pa.int16()), [{"a": 1}, {}], [{"a": "1"}, 1]),
    ],
)
def test_a_given_type_takes_just_the_values_that_it_can_hold(kind, fits, misfits):
    rows = [{"x": value, "other": object()} for value in [*misfits, *fits]]
    converted, failed = convert_rows(rows, pa.schema({"x": kind}))
    assert sorted(failed) == list(range(len(misfits)))
    assert converted.field("x").to_pylist(maps_as_pydicts="strict") == fits


def _maker(rng, depth):
    """Return a function that makes values which share a type, given how far on the rows are."""
    kind = rng.choice(["number", "text", "list", "struct", "map"][: 5 if depth < 3 else 2])
    inner = {key: _maker(rng, depth + 1) for key in "abc"[: 3 * (depth < 3)]}
    null_until = rng.choice([0, 0, 0.5])

    def make(at):
        if at < null_until or rng.random() < 0.1:
            return None
        if kind in ("number", "text"):
            return "é" * rng.randrange(3) if kind == "text" else 7 if at < 0.7 else rng.random()
        if kind == "list":
            return [inner["a"](at) for _ in range(rng.randrange(3))]
        if kind == "map":
            return {f"k{rng.randrange(5000)}": inner["a"](at) for _ in range(rng.randrange(3))}
        return {key: each(at) for key, each in inner.items() if rng.random() < 0.7}

    return make


def _without_nulls(value):
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(25))
def test_blocks_decoded_in_their_own_types_widen_to_the_same_values(seed):
    rng = random.Random(seed)
    make = _maker(rng, 1)
    rows = [{"x": make(number / 300)} for number in range(300)]
    cuts = sorted({0, 300, *rng.sample(range(300), 4)})
    chunks = [rows[start:end] for start, end in pairwise(cuts)]
    shape = shape_of(*chunks)
    kind = pa.struct(infer_schema(shape, types={}))
    assert all_fit(shape, kind)
    blocks = [pa.array([{}, *chunk], partial_type(shape_of(chunk)))[1:] for chunk in chunks]
    widened = pa.concat_arrays([convert_array(block, kind) for block in blocks])
    widened.validate(full=True)
    assert _without_nulls(widened.to_pylist(maps_as_pydicts="strict")) == _without_nulls(rows)
