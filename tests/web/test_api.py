"""The HTTP API, as someone with curl uses it."""

import json
import re
from base64 import b64decode

import pytest
from confluent_kafka import Producer
from openapi_spec_validator import validate

import headrace
from headrace_broker.web.routes import ROUTES
from tests.support.access import ask
from tests.support.apis import Transactor, commit, create_topic
from tests.support.http_api import call, get
from tests.support.tables import numbered, publish

LINES = {"Content-Type": "application/x-ndjson"}
GZIP = {"Content-Encoding": "gzip"}


def test_the_document_is_valid_and_has_every_route_and_no_other(broker):
    validate(served := get(broker, "openapi.json"))
    described = {
        (method.upper(), path)
        for path, item in served["paths"].items()
        for method in item.keys() - {"parameters"}
    }
    routes = {
        (m, "/api/v1/" + re.sub(r":[^}]+", "", p)) for m, p in ROUTES if not p.startswith("feed/")
    }
    assert described == routes | {("GET", "/live"), ("GET", "/ready"), ("GET", "/metrics")}
    assert ask(broker, "GET", "/api/v1/nothing")[1].startswith(b'{"error": "there is no such route')
    assert ask(broker, "HEAD", "/api/v1/topics")[0] == 405


def test_the_reports_are_as_described(broker, wire, topic):
    publish(broker, topic, numbered(3))
    commit(wire, topic, topic, 0)
    call(broker, "PUT", f"topics/{topic}/snapshots/s", {"pinned": True})
    for route in ("broker", "activity", "topics", "groups", f"groups/{topic}", f"topics/{topic}"):
        assert get(broker, route)
    assert (topic, "s") in [(each["topic"], each["name"]) for each in get(broker, "snapshots")]
    [group] = [each for each in get(broker, "groups", summary="true") if each["name"] == topic]
    assert (group["lag"], group["topics"]) == (1, [topic])
    [partition] = get(broker, f"topics/{topic}/partitions")["partitions"]
    summary = get(broker, f"topics/{topic}", summary="true")
    assert (partition["groups"], summary["records"]) == ({topic: 0}, 1)
    assert summary["produced_bytes"] == partition["size_bytes"] > 0
    assert call(broker, "PUT", f"groups/{topic}/offsets", {"to": "latest"})[0]["lag"] == 0


def test_a_topic_is_made_changed_and_deleted(broker, topic):
    path, admin = f"topics/{topic}", headrace.Admin(broker.address)
    wanted = {"name": topic, "partitions": 2, "config": {"retention.ms": 5000, "preallocate": True}}
    call(broker, "POST", "topics", wanted, status=201)
    call(broker, "POST", "topics", wanted, status=409)
    call(
        broker,
        "PATCH",
        path,
        {"partitions": 3, "config": {"retention.ms": None, "segment.ms": "9"}},
    )
    for change in (
        {"partitions": 2, "config": {"segment.ms": 1}},
        {"partitions": 4, "config": {"none": None}},
    ):
        call(broker, "PATCH", path, change, status=422)
    own = {s["name"]: s["value"] for s in get(broker, f"{path}/settings") if s["is_set"]}
    assert own == {"preallocate": "true", "segment.ms": "9"}
    assert len(admin.describe_topic(topic).partitions) == 3
    assert [
        p["index"] for p in get(broker, f"{path}/partitions", first=1, limit=1)["partitions"]
    ] == [1]
    call(broker, "DELETE", path)
    call(broker, "DELETE", path, status=404)


@pytest.mark.parametrize(
    ("method", "route", "options", "status", "cause"),
    [
        ("POST", "topics", {"body": {"name": "a b"}}, 422, "not a legal topic name"),
        (
            "POST",
            "topics",
            {"body": {"name": "a", "partition": 1}},
            400,
            "unknown field `partition`",
        ),
        ("POST", "topics", {"body": {"name": "a", "replication_factor": 3}}, 422, "replica"),
        ("POST", "topics", {"body": b"{"}, 400, "malformed"),
        ("POST", "topics/a%20b/records", {}, 422, "not a legal topic name"),
        ("POST", "topics/__consumer_offsets/records", {}, 422, "__consumer_offsets"),
        ("POST", "topics/{}/records", {"partition": 1}, 404, "has no partition 1"),
        ("POST", "topics/{}/records", {"body": bytes(2 << 20)}, 422, "max.message.bytes"),
        ("POST", "topics/{}/records", {"body": b"\n", "headers": LINES}, 400, "no lines"),
        (
            "POST",
            "topics/{}/records",
            {"body": b"1\n" * 2000, "headers": LINES, "key": "k" * 1000},
            422,
            "max.message.bytes",
        ),
        ("POST", "topics/{}/records", {"body": b"keyless"}, 422, "key"),
        ("POST", "topics/{}/records", {"key": b"\xff"}, 400, "utf-8"),
        ("POST", "topics/{}/records", {"key": "k", "headers": GZIP}, 400, "Content-Encoding"),
        ("PUT", "topics/{}/snapshots/s", {"body": {"pined": True}}, 400, "unknown field `pined`"),
        ("GET", "topics/{}/records", {"limit": 0}, 400, "limit"),
        ("GET", "topics/{}/records", {"offest": 1}, 400, "unknown field `offest`"),
        ("GET", "topics/{}/table", {}, 422, "has no tables"),
        ("GET", "topics/{}/table", {"format": "xlsx"}, 400, "format"),
        ("GET", "topics/{}/table", {"snapshot": "none"}, 410, "no snapshot 'none'"),
        ("GET", "activity", {"seconds": -1}, 400, "seconds"),
    ],
)
def test_a_mistake_is_named(broker, wire, topic, method, route, options, status, cause):
    create_topic(wire, topic, config={"cleanup.policy": "compact"})
    assert cause in call(broker, method, route.format(topic), status=status, **options)["error"]
    assert get(broker, f"topics/{topic}/records")["records"] == []


def test_what_curl_writes_kafka_clients_read_and_a_key_goes_where_theirs_would(broker, wire, topic):
    create_topic(wire, topic, 7, {"durability": "disk"})
    keys = ["", "a", "ab", "abc", "abcd", "é and more than eight bytes"]
    with headrace.Producer(broker.address) as producer:
        for key in keys:
            producer.send(topic, b"first", key=key)
    for key in keys:
        call(broker, "POST", f"topics/{topic}/records", b"\0\xff\n", key=key)
    assert call(broker, "POST", f"topics/{topic}/records", b"1\r\n\n2", headers=LINES)["count"] == 2
    with headrace.Consumer(broker.address, topic, follow=False) as consumer:
        records = list(consumer)
    theirs, ours = (
        {r.key: r.partition for r in records if r.value == v} for v in (b"first", b"\0\xff\n")
    )
    assert (ours, len(ours)) == (theirs, len(keys))
    assert [each.value for each in records if each.key is None] == [b"1", b"2"]


def test_records_are_read_page_by_page_without_what_was_aborted(broker, wire, topic):
    producer = Producer(
        {"bootstrap.servers": broker.address, "compression.type": "zstd", "linger.ms": 100}
    )
    producer.produce(topic, b"\xff", "k", headers=[("h", b"v"), ("empty", None)], timestamp=5)
    for value in (None, b"2", b"3"):
        producer.produce(topic, value)
    assert producer.flush(30) == 0
    transactor = Transactor(wire, topic)
    transactor.write(topic, b"aborted", commit=False)
    transactor.write(topic, b"committed")

    def values(**query):
        page = get(broker, f"topics/{topic}/records", **query)
        return [each.get("value") for each in page["records"]], page["next_offset"]

    [first] = get(broker, f"topics/{topic}/records", limit=1)["records"]
    assert (first["key"], b64decode(first["value_base64"]), first["timestamp_ms"]) == (
        "k",
        b"\xff",
        5,
    )
    assert first["headers"] == [{"name": "h", "value": "v"}, {"name": "empty", "value": None}]
    assert values(offset=1, limit=2) == ([None, "2"], 3)
    assert values(offset=3) == (["3", "committed"], 8)
    assert (values(offset=-2), values(offset=99)) == ((["committed"], 8), ([], 8))


def test_a_page_of_large_records_ends_early_and_loses_none(broker, topic):
    with headrace.Producer(broker.address, compression="zstd") as producer:
        for _ in range(12):
            producer.send(topic, b"x" * 900_000)
    offsets, page = [], {"next_offset": 0}
    while (page := get(broker, f"topics/{topic}/records", offset=page["next_offset"]))["records"]:
        assert len(page["records"]) <= 5
        offsets += [each["offset"] for each in page["records"]]
    assert offsets == list(range(12))


def test_what_compresses_to_nothing_does_not_make_a_huge_page(broker, topic):
    options = {"compression.type": "zstd", "message.max.bytes": 1 << 25}
    producer = Producer({"bootstrap.servers": broker.address, **options})
    for _ in range(20):
        producer.produce(topic, headers=[("h", None)] * 1000)
    producer.produce(topic, bytes(17 << 20))
    assert producer.flush(30) == 0
    path = f"topics/{topic}/records"
    page = json.loads(ask(broker, "GET", f"/api/v1/{path}")[1])
    assert page["next_offset"] == len(page["records"]) < 10
    assert json.loads(ask(broker, "GET", f"/api/v1/{path}?offset=19")[1])["next_offset"] == 20
    assert "offset 20 is over 16 MiB" in get(broker, path, offset=20, status=422)["error"]
    assert get(broker, path, offset=20, values="preview")["next_offset"] == 21


def test_a_preview_is_short_and_readable(broker, topic):
    with headrace.Producer(broker.address) as producer:
        for value in ("é" * 5000, {"user": b"\xff"}, b"\xff" * 300, b"\x81\x90\x90"):
            producer.send(topic, value)
    publish(broker, topic, numbered(100))
    found = [
        r["value"] for r in get(broker, f"topics/{topic}/records", values="preview")["records"]
    ]
    assert [each["kind"] for each in found] == ["text", "msgpack", "binary", "binary", "table"]
    assert found[0]["text"] == "é" * 4096 + "…"
    assert (found[4]["columns"], found[4]["rows"][1]) == (["id", "half"], ["1", "0.5"])


def test_records_over_http_count_as_traffic(broker, topic):
    def requests():
        return float(
            re.search(rb"produce_seconds_count (.*)", ask(broker, "GET", "/metrics")[1])[1]
        )

    before = requests()
    call(broker, "POST", f"topics/{topic}/records", b"hello")
    assert requests() > before
    for values in ("preview", "whole"):
        get(broker, f"topics/{topic}/records", values=values)
    summary = get(broker, f"topics/{topic}", summary="true")
    assert summary["fetched_bytes"] == summary["produced_bytes"]
