"""JSON events, whose types come from every record."""

import json
import math
from datetime import UTC, datetime

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from tests.support.commands import fails, headrace_command, succeeds
from tests.support.events import produce, produce_json
from tests.support.tables import publish, read_table

COUNT = 30_000
NEW_YEAR = datetime(2024, 1, 1, tzinfo=UTC)


def event(number):
    """Return an event. Only those in the middle show the fields' real types."""
    row = {"id": number, "price": 10, "label": None, "ctx": {"os": "ios" if number % 3 else None}}
    if 12_000 <= number < 18_000:
        row |= {"price": 9.99, "label": number % 2, "promo": "é", "ctx": {"os": "x", "v": [0.5]}}
    return row | {"counts": {f"w{number}": 1}}


@pytest.fixture(scope="module")
def history(broker):
    produce_json(broker, "history", [*map(event, range(COUNT)), None], key=str)
    return "history"


@pytest.mark.parametrize("transport", ["local", "network"])
def test_every_row_and_field_comes_whatever_the_ends_of_the_topic_look_like(
    broker, history, transport
):
    table = read_table(broker, history, decode="json", transport=transport)
    assert table.schema == pa.schema(
        {
            "id": "int64",
            "price": "float64",
            "label": "int64",
            "ctx": pa.struct({"os": "string", "v": pa.list_(pa.float64())}),
            "counts": pa.map_(pa.string(), pa.int64()),
            "promo": "string",
        }
    )
    rows = table.to_pylist(maps_as_pydicts="strict")
    expected = [{"promo": None} | event(number) for number in range(COUNT)]
    assert rows == [row | {"ctx": {"v": None} | row["ctx"]} for row in expected]


@pytest.mark.parametrize("transport", ["local", "network"])
def test_dotted_names_select_and_filter_nested_fields(broker, history, transport):
    table = read_table(
        broker,
        history,
        decode="json",
        columns=["id", "ctx.os", "counts.w12001"],
        filters=[("ctx.os", "==", "x"), ("_offset", "<", 12_002)],
        metadata=["offset"],
        transport=transport,
    )
    assert table.to_pydict() == {
        "id": [12_000, 12_001],
        "ctx.os": ["x", "x"],
        "counts.w12001": [None, 1],
        "_offset": [12_000, 12_001],
    }
    with pytest.raises(headrace.ColumnNotFound, match=r"did you mean 'ctx\.os'"):
        read_table(broker, history, decode="json", columns=["ctx.oss"])


def test_a_load_infers_as_a_stream_does(broker, history, topic, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps(event(n)) for n in range(COUNT)))
    succeeds("load", topic, tmp_path / "in.jsonl", "--broker", broker.address)
    loaded = headrace.read_table(broker.address, topic)
    assert loaded == headrace.read_table(broker.address, history, decode="json")
    assert loaded.nbytes < (tmp_path / "in.jsonl").stat().st_size


def test_a_conflict_is_raised_before_any_batch_and_can_be_left_out_or_kept_as_text(
    broker, topic, tmp_path
):
    produce_json(broker, topic, [{"n": n, "id": n if n < 9000 else f"u{n}"} for n in range(12_000)])
    conflict = "'id' .* integer at partition 0, offset 0, and text at partition 0, offset 9000"
    for on_error in ("raise", "skip"):
        with (
            headrace.Stream(
                broker.address, topic, batch_size=1, decode="json", on_error=on_error
            ) as stream,
            pytest.raises(headrace.DataError, match=conflict),
        ):
            next(iter(stream))
    assert len(read_table(broker, topic, decode="json", columns=["n"])) == 12_000
    at = ("--broker", broker.address, "--decode", "json")
    succeeds("export", topic, tmp_path / "out.parquet", "--type", "id=string", *at)
    assert pq.read_table(tmp_path / "out.parquet")["id"].to_pylist()[8999:9001] == ["8999", "u9000"]


def test_nan_a_byte_order_mark_and_confluent_framing_are_all_json(broker, topic):
    produce(broker, topic, ['{"x": NaN}', '\ufeff{"x": 1}', b'\0\0\0\0\7{"x": -Infinity}'])
    nan, one, infinity = read_table(broker, topic, decode="json")["x"].to_pylist()
    assert (math.isnan(nan), one, infinity) == (True, 1, -math.inf)


def test_what_is_skipped_is_counted_by_cause_and_reported(broker, topic, tmp_path):
    good = [json.dumps({"id": number}) for number in range(20)]
    produce(broker, topic, [*good, "{oops", "{", "[1]", '{"id": "7"}', None, '{"id": "\\ud800"}'])
    causes = {"not JSON": 3, "not an object": 1, "field 'id' is not int64": 1}
    options = {"decode": "json", "on_error": "skip"}
    with headrace.Stream(broker.address, topic, batch_size=5, **options) as stream:
        assert (len(stream), stream.skipped, stream.skipped_by_cause) == (4, 5, causes)
    with pytest.warns(UserWarning, match=r"skipped 5 record\(s\) \(3 not JSON; "):
        assert len(headrace.read_table(broker.address, topic, **options)) == 20
    export = (
        "export",
        topic,
        tmp_path / "out.csv",
        "--broker",
        broker.address,
        "--on-error",
        "skip",
    )
    assert "3 not JSON" in headrace_command(*export, "--decode", "json").stderr
    assert "every record" in fails(*export, "--decode", "avro")
    with pytest.raises(headrace.DataError, match=r"every record .*25 not a table"):
        headrace.read_table(broker.address, topic, on_error="skip")


def test_rows_with_thousands_of_sparse_fields_need_their_columns_named(broker, topic):
    produce_json(broker, topic, [{"id": number, f"w{number}": 1} for number in range(3000)])
    with pytest.raises(headrace.DataError, match="name the columns"):
        read_table(broker, topic, decode="json")
    assert read_table(broker, topic, decode="json", columns=["id", "w1"])["w1"].null_count == 2999


@pytest.mark.parametrize("transport", ["local", "network"])
@pytest.mark.parametrize("decode", ["json", None])
def test_metadata_gives_each_row_its_records_key_time_place_and_headers(
    broker, topic, transport, decode
):
    headrace.Admin(broker.address).create_topic(topic, partitions=2)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), pa.schema({"n": "int64"})) as writer:
        writer.write_table(pa.table({"n": [5, 6]}))
    values = ['{"n": 5}', '{"n": 6}'] if decode else [sink.getvalue().to_pybytes()]
    headers = [("a", b"1"), ("a", None)]
    each = {"key": b"k", "timestamp": 1234, "partition": 1, "headers": headers}
    produce(broker, topic, values, **{name: lambda _, v=value: v for name, value in each.items()})
    names = ["key", "timestamp", "partition", "offset", "topic", "headers"]
    table = read_table(broker, topic, decode=decode, metadata=names, transport=transport)
    assert table.set_column(2, "_timestamp", table["_timestamp"].cast("int64")).to_pydict() == {
        "n": [5, 6],
        "_key": [b"k"] * 2,
        "_timestamp": [1234] * 2,
        "_partition": [1] * 2,
        "_offset": [0, 1] if decode else [0, 0],
        "_topic": [topic] * 2,
        "_headers": [headers] * 2,
    }


@pytest.mark.parametrize("transport", ["local", "network"])
def test_dotted_names_reach_into_tables_too(broker, topic, transport):
    ctx = [{"os": "a", "v": {"n": 1}}, None, {"os": "b", "v": {"n": 3}}]
    publish(broker, topic, pa.table({"ctx": ctx, "ctx.os": [1, 2, 3]}))
    options = {"columns": ["ctx.v.n", "ctx.os"], "filters": [("ctx.v.n", "not in", [1])]}
    table = read_table(broker, topic, transport=transport, **options)
    assert table.to_pydict() == {"ctx.v.n": [None, 3], "ctx.os": [2, 3]}


@pytest.mark.parametrize("later", ["junk", '{"id": "text"}'])
def test_a_state_resumes_whatever_has_come_after_its_snapshot(broker, topic, later):
    produce_json(broker, topic, [{"id": 0}, {"id": 1}])
    with headrace.Stream(broker.address, topic, batch_size=1, decode="json") as first:
        next(iter(first))
        state = first.state_dict()
    produce(broker, topic, [later])
    with headrace.Stream(broker.address, topic, batch_size=1, decode="json") as second:
        for use in (len, list, lambda it: it.schema, lambda it: it.state_dict()):
            with pytest.raises(headrace.DataError, match="offset 2"):
                use(second)
        second.load_state_dict(state)
        assert [batch["id"].tolist() for batch in second] == [[1]]


def test_fields_that_are_not_asked_for_cannot_fail_a_read(broker, topic):
    rows = [
        {
            "id": n,
            "props": {"price": 1.5, f"k{n % 200}": "x"},
            "m": {f"c{n % 99}": {f"k{n % 100}": 1}},
        }
        for n in range(8000)
    ]
    produce_json(broker, topic, rows, headers=lambda n: {"trace": str(n)})
    names = ["id", "props.price", "_headers.trace"]
    table = read_table(broker, topic, decode="json", columns=names, metadata=["headers"])
    assert table.select(names).to_pylist() == [
        dict(zip(names, (n, 1.5, b"%d" % n), strict=True)) for n in range(8000)
    ]


@pytest.mark.parametrize(
    ("option", "values", "kept"),
    [
        ({"schema": pa.schema({"v": "float32"})}, [0.5, 1e300, 2**24 + 1], [0.5, 2**24]),
        ({"schema": pa.schema({"v": "float32"})}, [2**24 + 1], [2**24]),
        ({"schema": pa.schema([pa.field("v", pa.int8(), False)])}, [1, None, 300], [1]),
        (
            {"schema": pa.schema({"v": pa.decimal128(4, 2)})},
            [1.25, "2.5", 3, 0.125],
            [1.25, 2.5, 3],
        ),
        ({"types": {"v": "bool"}}, [0, 1, 2, 0.3, None], [False, True, None]),
        ({"types": {"v": "timestamp[ms, tz=UTC]"}}, ["2024-01-01T01:00+01:00"], [NEW_YEAR]),
    ],
)
def test_a_value_that_a_type_cannot_hold_is_a_bad_record(broker, topic, option, values, kept):
    produce_json(broker, topic, [{"v": value} for value in values])
    options = {"decode": "json", "format": "arrow", "on_error": "skip"} | option
    with headrace.Stream(broker.address, topic, batch_size=9, **options) as stream:
        assert [batch["v"].to_pylist() for batch in stream] == [kept]


def test_msgpack_maps_may_have_integer_keys(broker, topic):
    produce(broker, topic, [msgpack.packb({"f": {7: 2.0}})])
    assert read_table(broker, topic, decode="msgpack").to_pylist() == [{"f": {"7": 2.0}}]


def test_json_lines_have_maps_as_objects_and_times_to_the_nanosecond(broker, topic, tmp_path):
    kind = pa.struct({"took": pa.duration("ns"), "at": pa.timestamp("ns")})
    maps = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    publish(broker, topic, pa.table({"m": maps, "s": pa.array([(-1_500_000_001, 1)], kind)}))
    succeeds("export", topic, tmp_path / "out.jsonl", "--broker", broker.address)
    assert json.loads((tmp_path / "out.jsonl").read_text()) == {
        "m": {"k": 1},
        "s": {"took": "-PT1.500000001S", "at": "1970-01-01T00:00:00.000000001"},
    }
