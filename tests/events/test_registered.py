"""Avro and Protobuf events, as confluent-kafka's serializers write them."""

import json
import random
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from confluent_kafka.schema_registry import (
    SchemaRegistryClient,
    header_schema_id_serializer,
    record_subject_name_strategy,
    topic_record_subject_name_strategy,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

import headrace
from headrace_bench.events.formats import codec_of, make_event
from tests.support.commands import fails, headrace_command, succeeds
from tests.support.events import produce
from tests.support.http_api import ask
from tests.support.tables import read_table

AT = datetime(2026, 1, 31, tzinfo=UTC)
FIRST = [
    {"name": "id", "type": "int"},
    {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    {"name": "old", "type": "string"},
]
SECOND = [
    {"name": "id", "type": "long"},
    FIRST[1],
    {"name": "price", "type": "double", "default": 1.5},
]


def url_of(broker):
    return f"http://127.0.0.1:{broker.http_port}/registry"


def avro(broker, topic, fields, headers=None, **config):
    schema = json.dumps({"type": "record", "name": "Click", "fields": fields})
    serialize = AvroSerializer(SchemaRegistryClient({"url": url_of(broker)}), schema, conf=config)
    return lambda row: serialize(row, SerializationContext(topic, MessageField.VALUE, headers))


@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_events_come_as_their_deserializer_gives_them_everywhere(broker, topic, tmp_path, format):
    codec, rng = codec_of(format, url_of(broker), topic), random.Random(0)
    values = [codec.serialize(make_event(rng)) for _ in range(50)]
    expected = list(map(codec.deserialize, values))
    produce(broker, topic, [*values, None])
    for transport in ("local", "network"):
        assert read_table(broker, topic, decode=format, transport=transport).to_pylist() == expected
    at = ("--broker", broker.address, "--decode", format)
    succeeds("export", topic, tmp_path / "out.parquet", *at)
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == expected
    assert list(map(json.loads, succeeds("consume", topic, *at).splitlines())) == [*expected, None]
    page = json.loads(ask(broker, "GET", f"/api/v1/topics/{topic}/records?values=preview")[1])
    shown = page["records"][0]["value"]
    assert (shown.keys(), shown["kind"]) == ({"kind", "text"}, format)
    assert json.loads(shown["text"]) == expected[0]
    other = "avro" if format == "protobuf" else "protobuf"
    with pytest.raises(headrace.DataError, match=format):
        read_table(broker, topic, decode=other)


def test_interleaved_versions_give_one_schema_in_the_records_order(broker, topic):
    first, second = avro(broker, topic, FIRST), avro(broker, topic, SECOND)
    old = first({"id": 0, "at": AT, "old": "x"})
    produce(broker, topic, [old, second({"id": 2**40, "at": AT, "price": 9.0}), old])
    table = read_table(broker, topic, decode="avro", metadata=["offset"])
    assert table.to_pydict() == {
        "id": [0, 2**40, 0],
        "at": [AT] * 3,
        "price": [1.5, 9.0, 1.5],
        "_offset": [0, 1, 2],
    }
    options = {"columns": ["old", "price"], "types": {"price": "float32"}}
    table = read_table(broker, topic, decode="avro", filters=[("id", "==", 0)], **options)
    assert table == pa.table({"old": ["x"] * 2, "price": pa.array([1.5] * 2, pa.float32())})


def test_a_follower_keeps_its_columns_when_a_new_version_comes(broker, topic, caplog):
    produce(broker, topic, [avro(broker, topic, FIRST)({"id": 0, "at": AT, "old": "x"})])
    options = {"decode": "avro", "follow": True, "idle_timeout": 0.2, "format": "arrow"}
    with headrace.Stream(broker.address, topic, batch_size=1, **options) as live:
        list(live)
        state = live.state_dict()
    fields = [FIRST[0], *SECOND[1:]]
    produce(broker, topic, [avro(broker, topic, fields)({"id": 1, "at": AT, "price": 2.0})])
    with headrace.Stream(broker.address, topic, batch_size=1, **options) as live:
        live.load_state_dict(state)
        assert [batch.to_pylist() for batch in live] == [[{"id": 1, "at": AT, "old": None}]]
    assert ["new field 'price'" in message for message in caplog.messages] == [False, True]


def test_bad_records_are_named_or_counted_and_spoil_no_neighbour(broker, topic):
    good = [avro(broker, topic, FIRST)({"id": 7, "at": AT, "old": "x"})] * 5
    produce(broker, topic, [*good, good[0][:-1], *good])
    with pytest.raises(headrace.DataError, match=r"offset 5 is not an avro row .*malformed"):
        read_table(broker, topic, decode="avro")
    assert (
        "offset 5"
        in headrace_command("consume", topic, "--broker", broker.address, "--decode", "avro").stderr
    )
    produce(broker, topic, [b"\0\x7f\0\0\0\2", b"{}", *good])
    with headrace.Stream(
        broker.address, topic, batch_size=99, decode="avro", columns=["id"], on_error="skip"
    ) as stream:
        assert [batch["id"].tolist() for batch in stream] == [[7] * 15]
        assert stream.skipped_by_cause == {
            "malformed Avro": 1,
            "an unknown schema id": 1,
            "not Avro in Confluent's framing": 1,
        }


def test_the_id_may_be_in_a_header_and_the_registry_elsewhere(broker, start, topic):
    elsewhere, headers = start(), []
    serialize = avro(
        elsewhere,
        topic,
        FIRST[:1],
        headers,
        **{"schema.id.serializer": header_schema_id_serializer},
    )
    produce(broker, topic, [serialize({"id": 0})], headers=lambda _: headers)
    table = read_table(broker, topic, decode="avro", registry=url_of(elsewhere))
    assert table.to_pylist() == [{"id": 0}]
    assert "schema" in fails(
        "export", topic, "x.csv", "--broker", broker.address, "--decode", "avro"
    )


def test_json_schema_records_are_json(broker, topic):
    schema = json.dumps({"title": "Click", "type": "object"})
    serialize = JSONSerializer(schema, SchemaRegistryClient({"url": url_of(broker)}))
    produce(broker, topic, [serialize({"id": 1}, SerializationContext(topic, MessageField.VALUE))])
    assert read_table(broker, topic, decode="json").to_pylist() == [{"id": 1}]
    assert (
        succeeds("consume", topic, "--broker", broker.address, "--decode", "json") == '{"id": 1}\n'
    )


@pytest.mark.parametrize(
    "strategy", [topic_record_subject_name_strategy, record_subject_name_strategy]
)
def test_the_newest_version_gives_the_columns_even_with_the_lower_id(broker, topic, strategy):
    first = [{"name": "a", "type": "int", "doc": topic}]
    second = [*first, {"name": "w", "type": "double", "default": 1.0}]
    avro(broker, f"{topic}.staging", second)({"a": 0})
    config = {"subject.name.strategy": strategy}
    values = [avro(broker, topic, first, **config)({"a": 1})]
    produce(broker, topic, [*values, avro(broker, topic, second, **config)({"a": 2, "w": 3.0})])
    assert read_table(broker, topic, decode="avro").to_pydict() == {"a": [1, 2], "w": [1.0, 3.0]}


def test_a_follower_keeps_renamed_and_promoted_fields_and_skips_unknown_ids(broker, topic):
    price, cost = ({"name": name, "type": "double", "default": 0.0} for name in ("price", "cost"))
    narrow, wide = ({"name": "n", "type": kind} for kind in ("int", "long"))
    produce(broker, topic, [avro(broker, topic, [narrow, price])({"n": 1, "price": 1.0})])
    options = {"decode": "avro", "follow": True, "idle_timeout": 0.2, "on_error": "skip"}
    with headrace.Stream(broker.address, topic, batch_size=1, format="arrow", **options) as live:
        rows = list(live)
        for value in (
            b"\0\x7f\0\0\0\2",
            avro(broker, topic, [wide, price])({"n": 2**40, "price": 2.0}),
            avro(broker, topic, [wide, cost | {"aliases": ["price"]}])({"n": 3, "cost": 3.0}),
        ):
            produce(broker, topic, [value])
            rows += live
        assert live.skipped_by_cause == {"an unknown schema id": 1}
    expected = [{"n": 1, "price": 1.0}, {"n": 2**40, "price": 2.0}, {"n": 3, "price": 3.0}]
    assert [row for batch in rows for row in batch.to_pylist()] == expected
