import datetime
from decimal import Decimal
from math import inf, nan

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
import headrace.stream.transports
from headrace.tables.filters import decode_filters, encode_filters
from headrace.tables.statistics import describe, may_match
from tests.support.tables import numbered, publish, read_table

DAY = datetime.datetime(2020, 1, 1)
VALUES = {
    "int": [-(2**63), -1, 0, 1, 2, 2**53, 2**53 + 1, None],
    "float": [-inf, -0.0, 0.1, 1.0, 1.5, 1e300, inf, nan, None],
    "single": [0.1, 1.0, 16777217.0, nan, None],
    "text": ["", "a", "abcdef", "abcdefg", "abcdeg", "é", None],
    "time": [DAY, DAY + datetime.timedelta(seconds=1), DAY + datetime.timedelta(days=1), None],
    "flag": [True, False, None],
}
TYPES = [pa.int64(), pa.float64(), pa.float32(), pa.string(), pa.timestamp("s"), pa.bool_()]
SCHEMA = pa.schema([*zip(VALUES, TYPES, strict=True), ("id", pa.int64())])
OTHERS = {
    "int": [0.5],
    "float": [1],
    "time": [DAY.date(), DAY + datetime.timedelta(milliseconds=500)],
}


@st.composite
def conditions(draw):
    column = draw(st.sampled_from(list(VALUES)))
    values = [each for each in VALUES[column] + OTHERS.get(column, []) if each is not nan]
    operator = draw(st.sampled_from(["==", "!=", "<", "<=", ">", ">=", "in", "not in"]))
    if "in" in operator:
        return column, operator, draw(st.lists(st.sampled_from(values), max_size=3))
    return column, operator, draw(st.sampled_from([each for each in values if each is not None]))


filter_lists = st.lists(st.lists(conditions(), min_size=1, max_size=2), min_size=1, max_size=2)


def block(seed, rows):
    rng = np.random.default_rng(seed)
    columns = [
        [values[n] for n in rng.integers(len(values), size=rows)] for values in VALUES.values()
    ]
    return pa.record_batch([*columns, range(10 * seed, 10 * seed + rows)], SCHEMA)


BLOCKS = [block(seed, 1 + seed % 3) for seed in range(40)]
STATISTICS = list(map(describe, BLOCKS))


def expected_ids(filters):
    """Return what pyarrow keeps, or None if it refuses the filters."""
    try:
        table = pa.Table.from_batches(BLOCKS)
        return table.filter(pq.filters_to_expression(filters))["id"].to_pylist()
    except (pa.ArrowException, TypeError):
        return None


@settings(max_examples=600)
@given(filter_lists)
def test_statistics_never_rule_out_a_block_that_has_a_match(filters):
    if ids := expected_ids(filters):
        possible = may_match(STATISTICS, SCHEMA, decode_filters(encode_filters(filters)))
        assert all(possible[id // 10] for id in ids)


@pytest.fixture(scope="module")
def awkward(broker):
    publish(broker, "awkward", *BLOCKS)
    return "awkward"


@settings(max_examples=60)
@given(filter_lists, st.sampled_from(["local", "network"]))
def test_a_filter_keeps_exactly_what_pyarrow_does(broker, awkward, filters, transport):
    if (ids := expected_ids(filters)) is not None:
        table = read_table(broker, awkward, filters=filters, columns=["id"], transport=transport)
        assert table.to_pydict() == {"id": ids}


@pytest.mark.parametrize("transport", ["local", "network"])
def test_is_and_is_not_split_the_rows_by_null_or_by_nan(broker, awkward, transport):
    rows = pa.Table.from_batches(BLOCKS).to_pylist()
    cases = [(column, None) for column in VALUES] + [("float", nan), ("single", nan)]
    for column, value in cases:
        wanted = [row["id"] for row in rows if repr(row[column]) == repr(value)]
        rest = [row["id"] for row in rows if row["id"] not in wanted]
        assert wanted
        for operator, ids in {"is": wanted, "is not": rest}.items():
            options = {"filters": [(column, operator, value)], "transport": transport}
            assert read_table(broker, awkward, columns=["id"], **options)["id"].to_pylist() == ids


def test_is_not_none_skips_the_blocks_that_have_only_nulls():
    filters = decode_filters(encode_filters([("text", "is not", None)]))
    has_text = [each["text"].null_count < len(each) for each in BLOCKS]
    assert may_match(STATISTICS, SCHEMA, filters).tolist() == has_text
    assert not all(has_text)


def test_every_spelling_of_null_and_of_nan_is_found(broker, topic):
    columns = {"id": [1, 2, 3], "x": pa.array([nan, -nan, None]), "s": ["a", "b", None]}
    publish(broker, topic, {"id": [0]}, pa.table(columns))
    for condition, ids in [
        (("x", "is", np.float32("nan")), [1, 2]),
        (("x", "is", pd.NA), [0, 3]),
        (("s", "in", [None]), [0, 3]),
        (("s", "not in", ["a", pd.NA]), [2]),
    ]:
        assert read_table(broker, topic, filters=[condition])["id"].to_pylist() == ids


@pytest.mark.parametrize("operator", ["=", "==", "!=", "<", "<=", ">", ">="])
def test_a_comparison_with_null_or_nan_is_refused(operator):
    nulls = [None, pd.NA, pd.NaT, np.datetime64("NaT", "s"), pa.scalar(None, pa.int8())]
    for value in [*nulls, nan, np.float32("nan"), Decimal("nan")]:
        with pytest.raises(headrace.InvalidArgument, match=r"""write \('x', "is( not)?", """):
            encode_filters([("x", operator, value)])


def test_blocks_that_cannot_match_are_not_even_read(start):
    broker = start()
    publish(broker, "t", numbered(200_000), block_size="64KiB")
    broker.stop()
    [segment] = broker.data_dir.glob("partitions/*/*.log")
    with segment.open("r+b") as file:  # Reading this block would now raise.
        file.seek(1_000_000)
        file.write(b"damage")
    broker = start()
    assert read_table(broker, "t", filters=[("id", ">=", 199_000)]) == numbered(1000, 199_000)
    assert read_table(broker, "t", filters=[("half", "in", {1.0, 99_000.0})]).num_rows == 2
    with pytest.raises(headrace.DataError, match="damaged"):
        read_table(broker, "t", filters=[("id", "!=", 5)])


def test_only_wanted_rows_and_columns_of_a_ranks_own_share_travel(broker, topic, monkeypatch):
    publish(
        broker,
        topic,
        {"id": np.arange(100_000), "odd": np.arange(100_000) % 2, "x": np.zeros((100_000, 4))},
        block_size="100KiB",
    )
    received, read = [], headrace.stream.transports._read_exactly
    monkeypatch.setattr(
        "headrace.stream.transports._read_exactly",
        lambda r, size: received.append(size) or read(r, size),
    )
    options = {
        "columns": ["id"],
        "filters": [("odd", "==", 1)],
        "shuffle": True,
        "transport": "network",
    }
    assert (
        read_table(broker, topic, **options, rank=1, world_size=4, snapshot="s").num_rows == 12_500
    )
    assert 8 * 12_500 < sum(received) < 1.25 * 8 * 12_500


def test_a_column_that_was_added_later_can_be_filtered_on(broker, topic):
    publish(broker, topic, {"a": [1]}, {"a": [2], "b": [5]})
    assert read_table(broker, topic, filters=[("b", "==", 5)])["a"].to_pylist() == [2]
    assert read_table(broker, topic, filters=[("b", "not in", [5])])["a"].to_pylist() == [1]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ([("idd", "==", 1)], "did you mean 'id'"),
        ([("id", "~", 1)], "write them like"),
        ("id > 1", "write them like"),
        ([("id", "in", "12")], "takes a list"),
        ([("id", "in", None)], "takes a list"),
        ([("id", "is", 1)], "takes None or NaN"),
        ([("float", "not in", [1.0, nan])], "cannot test for NaN"),
        ([("text", "is", nan)], "values of its type"),
        ([("id", ">", "one")], "values of its type"),
    ],
)
def test_a_bad_filter_is_named_at_once(broker, awkward, filters, message):
    with pytest.raises(headrace.Error, match=message):
        headrace.Stream(broker.address, awkward, batch_size=1, filters=filters)
