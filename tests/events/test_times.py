"""Choosing rows by their records' timestamps."""

import random
import time
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

import headrace
from headrace.connection.times import time_request
from tests.support.commands import eventually, succeeds
from tests.support.events import metric, produce, produce_json
from tests.support.tables import read_table

DAY_MS = 86_400_000
START = datetime(2020, 1, 1, tzinfo=UTC)
START_MS = int(START.timestamp() * 1000)


def at(time_ms):
    return START + timedelta(milliseconds=time_ms)


def make_topic(broker, topic, partitions=1, **config):
    config |= {"retention.ms": "-1"}
    headrace.Admin(broker.address).create_topic(topic, partitions=partitions, config=config)


def days_ago(broker, topic, days):
    make_topic(broker, topic)
    now_ms = int(time.time() * 1000)
    rows = [{"days": each} for each in days]
    produce_json(broker, topic, rows, timestamp=lambda n: now_ms - int(days[n] * DAY_MS))


def as_table(row):
    table = pa.Table.from_pylist([row])
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(("decode", "count"), [("json", 40_000), (None, 400)])
def test_bounds_are_exact_when_timestamps_are_out_of_order(broker, topic, decode, count):
    rng = random.Random(1)
    make_topic(broker, topic, 2, **{"segment.bytes": "100000"})
    times = [
        rng.randrange(count) if rng.random() < 10 / count else n + rng.randrange(50)
        for n in range(count)
    ]
    rows = [{"n": number} for number in range(count)]
    options = {"timestamp": lambda n: START_MS + times[n], "config": {"compression.type": "lz4"}}
    if decode:
        produce_json(broker, topic, rows, **options)
    else:
        produce(broker, topic, map(as_table, rows), **options)
    for since, until in [sorted(rng.sample(range(count), 2)) for _ in range(4)] + [(7, 7)]:
        bounds = {
            "since": at(since),
            "until": at(until),
            "transport": rng.choice(["local", "network"]),
        }
        table = read_table(broker, topic, decode=decode, columns=["n"], **bounds)
        expected = [number for number in range(count) if since <= times[number] < until]
        assert sorted(table["n"].to_pylist()) == expected


def test_large_tables_are_chosen_exactly_by_the_index_and_when_late(broker, topic):
    make_topic(broker, topic)
    times, config = [1, 5, 5, 2, 7, 9, 3, 8], {"batch.num.messages": 1}
    tables = (as_table({"time": each, "pad": bytes(40_000)}) for each in times)
    produce(broker, topic, tables, timestamp=lambda n: START_MS + times[n], config=config)
    for since, until in [(0, 5), (5, 9), (2, 4), (8, 10)]:
        table = read_table(broker, topic, columns=["time"], since=at(since), until=at(until))
        assert table["time"].to_pylist() == [each for each in times if since <= each < until]


def test_one_day_of_thirty_decodes_about_a_thirtieth(start):
    broker, count = start(hot_size="32MiB"), 60_000
    make_topic(broker, "t")
    rows = ({"n": number, "pad": "x" * 400} for number in range(count))
    produce_json(broker, "t", rows, timestamp=lambda n: START_MS + n * 30 * DAY_MS // count)
    day = {"since": at(10 * DAY_MS), "until": at(11 * DAY_MS)}
    assert len(headrace.read_table(broker.address, "t", decode="json", **day)) == count // 30
    assert metric(broker, "decoded_bytes_total")[0] < 0.2 * 420 * count


def test_a_relative_time_is_fixed_once_for_ranks_and_resumes(broker, topic):
    days_ago(broker, topic, [9, 7 - 3 / 86_400, 3, 1])
    options = {"batch_size": 1, "decode": "json", "since": "7d"}
    with headrace.Stream(broker.address, topic, snapshot="run", **options) as stream:
        state = stream.state_dict()
        assert len(stream) == 3
    eventually(lambda: len(read_table(broker, topic, **options)) == 2)
    assert len(read_table(broker, topic, snapshot="run", **options)) == 3
    assert len(read_table(broker, topic, snapshot="run", decode="json")) == 3
    with headrace.Stream(broker.address, topic, **options) as resumed:
        resumed.load_state_dict(state)
        assert len(list(resumed)) == 3


def test_a_named_snapshot_can_be_narrowed_but_not_widened(broker, topic, tmp_path):
    days_ago(broker, topic, [9, 5, 3, 0.5])
    address = ("--broker", broker.address)
    assert "since 20" in succeeds("snapshot", "create", topic, "week", "--since", "7d", *address)
    options = {"decode": "json", "snapshot": "week"}
    assert read_table(broker, topic, until="1d", **options)["days"].to_pylist() == [5, 3]
    assert read_table(broker, topic, since="1d", **options)["days"].to_pylist() == [0.5]
    for bounds in ({"since": "30d"}, {"until": "8d"}, {"since": datetime.now() - timedelta(6)}):
        with pytest.raises(headrace.InvalidArgument, match="snapshot 'week' has the rows since"):
            read_table(broker, topic, **options, **bounds)
    bounds = ("--since", "4d", "--until", "1d", "--decode", "json")
    succeeds("export", topic, tmp_path / "out.jsonl", *bounds, *address)
    assert (tmp_path / "out.jsonl").read_text().replace(" ", "") == '{"days":3}\n'


def test_a_snapshot_does_not_hold_the_segments_before_since(broker, topic):
    make_topic(broker, topic, **{"segment.bytes": "1024"})
    rows, config = [{"pad": "x" * 900}] * 9, {"batch.num.messages": 1}
    produce_json(broker, topic, rows, timestamp=lambda n: START_MS + n, config=config)
    snapshot = headrace.Admin(broker.address).create_snapshot(topic, "late", since=at(6))
    assert (snapshot.start_offsets, snapshot.since_ms) == ([6], START_MS + 6)


@pytest.mark.parametrize("when", [7, "7", "1701011200", "soon", "-1d", timedelta(-1)])
def test_what_is_no_time_is_refused(when):
    with pytest.raises(headrace.InvalidArgument, match="since is"):
        time_request(when, None)


def test_times_that_cross_and_an_end_to_following_are_refused(broker, topic):
    produce_json(broker, topic, [{"n": 1}])
    with pytest.raises(headrace.InvalidArgument, match="after until"):
        read_table(broker, topic, decode="json", since="1d", until="7d")
    with pytest.raises(headrace.InvalidArgument, match="leave out until"):
        read_table(broker, topic, decode="json", follow=True, until="1d")


def test_a_state_resumes_only_in_its_own_time_range(broker, topic):
    produce_json(broker, topic, [{"id": 0}, {"id": 1}])
    options = {"batch_size": 1, "decode": "json"}
    with headrace.Stream(broker.address, topic, since="1d", **options) as first:
        state = first.state_dict()
    for times in ({}, {"until": "1d"}, {"since": "2d"}, {"since": "2020-01-01"}):
        with (
            headrace.Stream(broker.address, topic, **options, **times) as other,
            pytest.raises(headrace.InvalidArgument, match="state is of the rows since 20"),
        ):
            other.load_state_dict(state)
    with pytest.raises(headrace.InvalidArgument, match="since is '3M'"):
        headrace.Stream(broker.address, topic, since="3M", **options)
