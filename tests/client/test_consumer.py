import asyncio
import json
import subprocess
import sys
from datetime import UTC, datetime
from itertools import islice

import pytest

import headrace
from tests.support.commands import eventually, fails, headrace_command, succeeds


@pytest.fixture
def send(broker, topic):
    headrace.Admin(broker.address).create_topic(topic, config={"retention.ms": -1})

    def send(*values, **options):
        with headrace.Producer(broker.address) as producer:
            for value in values:
                producer.send(topic, value, **options)

    return send


@pytest.fixture
def open_consumer(broker, topic):
    return lambda **options: headrace.Consumer(broker.address, topic, **{"follow": False} | options)


def values(consumer):
    with consumer:
        return [record.value for record in consumer]


def test_a_record_comes_back_whole(send, open_consumer, topic):
    send({"a": [1]}, key="k", headers={"h": "v"}, timestamp_ms=10**12)
    send(None)
    with open_consumer(decode="msgpack") as consumer:
        first, second = consumer
    assert first == headrace.Record(topic, 0, 0, 10**12, b"k", {"a": [1]}, [("h", b"v")])
    assert (second.key, second.value, second.headers) == (None, None, [])


def test_a_group_goes_on_after_what_is_done_and_repeats_what_failed(send, open_consumer):
    send(*"abcd")
    with open_consumer(group=(group := f"g/{id(send)}")) as consumer:
        assert consumer.poll(30).value == b"a"
    with pytest.raises(ZeroDivisionError), open_consumer(group=group) as consumer:
        [1 / (record.value != b"c") for record in consumer]
    with open_consumer(group=group, auto_commit=False) as consumer:
        assert consumer.poll(30).value == b"c"
        consumer.commit()
        assert consumer.poll(30).value == b"d"
    assert values(open_consumer(group=group)) == [b"d"]


def test_latest_means_from_when_it_was_opened(send, open_consumer):
    send("old")
    consumer = open_consumer(start="latest", follow=True, idle_timeout=2, decode="text")
    send("new")
    assert values(consumer) == ["new"]


async def test_it_works_from_asyncio_and_cancelling_loses_nothing(send, open_consumer, topic):
    send("a")
    async with open_consumer(group=topic, follow=True) as consumer:
        assert (await consumer.apoll(30)).value == b"a"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(consumer.apoll(), 0.1)
        await asyncio.to_thread(send, "b")
        async for record in consumer:
            assert record.value == b"b"
            break
        await consumer.acommit()
    assert values(open_consumer(group=topic)) == []


def test_mistakes_are_named(broker, send, open_consumer):
    with pytest.raises(headrace.TopicNotFound):
        headrace.Consumer(broker.address, "no-such-topic", group="g")
    send("{", "{}")
    with open_consumer(decode="json") as consumer:
        with pytest.raises(headrace.DataError, match="partition 0, offset 0"):
            consumer.poll(30)
        assert consumer.poll(30).value == {}
        with pytest.raises(headrace.InvalidArgument, match="only a group"):
            consumer.commit()
    with pytest.raises(headrace.Error, match="closed"):
        consumer.poll(0)


def test_a_groups_lag_is_shown_and_its_offsets_reset(broker, send, open_consumer, topic):
    admin, at, group = headrace.Admin(broker.address), ("--broker", broker.address), f"a/b {topic}"
    for number in range(5):
        send("x", timestamp_ms=10**12 + 1000 * number)
    with open_consumer(group=group) as consumer:
        list(islice(consumer, 2))
        consumer.commit()
        found = json.loads(succeeds("group", "lag", group, "--json", *at))
        assert (found["state"], found["lag"]) == ("Stable", 3)
        assert found["offsets"][0]["member_id"] == found["members"][0]["id"]
        with pytest.raises(headrace.GroupNotEmpty):
            admin.reset_group(group, "earliest")
        assert "has members" in fails("group", "delete", group, *at)
    moment = datetime.fromtimestamp(10**9 + 2.5, UTC).isoformat()
    for to, offset in [("latest", 5), ("earliest", 0), ("99", 5), (moment, 3)]:
        succeeds("group", "reset", group, "--to", to, *at)
        assert admin.describe_group(group).offsets[0].offset == offset
    assert admin.reset_group(group, 1, dry_run=True)[0].offset == 1
    assert len(values(open_consumer(group=group))) == 2
    assert group in succeeds("group", "list", *at)
    succeeds("group", "delete", group, *at)
    assert "there is no group" in fails("group", "describe", group, *at)
    assert admin.reset_group(group, "latest", topic=topic)[0].lag == 0
    assert "__consumer_offsets" not in [each.name for each in admin.list_topics()]


def test_lines_go_in_and_come_out(broker, topic):
    at = (topic, "--broker", broker.address)
    succeeds(
        "produce",
        *at,
        "--key-separator=:",
        "--tombstones",
        "--header=h=v",
        input="a:1:2\r\nb:\nc:é",
    )
    assert succeeds("consume", *at, "--keys") == "a\t1:2\nb\t\nc\té\n"
    found = json.loads(succeeds("consume", *at, "--json"))
    assert [(each["key"], each["value"]) for each in found] == [
        ("a", "1:2"),
        ("b", None),
        ("c", "é"),
    ]
    assert found[0]["headers"] == [["h", "v"]]
    assert [succeeds("consume", *at, "--group", topic, "-n", 2) for _ in "ab"] == ["1:2\n\n", "é\n"]
    result = headrace_command("produce", *at, "--key-separator=:", input="d:4\nno key\n")
    assert "line 2 has no ':'; the 1 before it were sent" in result.stderr
    assert succeeds("consume", *at).endswith("\n4\n")


def test_consume_points_the_way_from_tables_and_from_a_typo(broker, topic):
    with headrace.Producer(broker.address) as producer:
        for _ in range(2):
            producer.send_table(topic, {"n": [1]})
    result = headrace_command("consume", topic, "--json", "--broker", broker.address)
    assert len(json.loads(result.stdout)) == 2
    assert result.stderr.count(f"`headrace export {topic} ") == 1
    assert f"did you mean {topic!r}" in fails("consume", topic + "s", "--broker", broker.address)


def test_following_prints_each_record_at_once_and_ends_as_one_document(
    broker, send, topic, tmp_path
):
    send(b"\xff")
    command = [
        sys.executable,
        "-m",
        "headrace",
        "consume",
        topic,
        "-f",
        "--json",
        "--broker",
        broker.address,
    ]
    with (tmp_path / "out").open("wb") as out, subprocess.Popen(command, stdout=out) as process:
        try:
            eventually(lambda: "base64" in (tmp_path / "out").read_text())
        finally:
            process.terminate()
    assert [each["value"] for each in json.loads((tmp_path / "out").read_text())] == [
        {"base64": "/w=="}
    ]
