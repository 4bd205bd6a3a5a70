"""`Admin`, the commands, the metrics and the HTTP API give the figures that the console gives."""

import os
import pty
import re
import subprocess
import sys
import uuid
from datetime import UTC, datetime

import pyarrow as pa
import pytest

import headrace
from headrace.connection.feed import TrainerProgress
from headrace_bench.harness.wire import WireConnection
from headrace_broker.admin.cells import cell_text
from headrace_broker.clock import now_ms
from headrace_broker.feed.trainer_pace import Pace
from tests.support.access import ask
from tests.support.apis import Transactor, commit, create_topic
from tests.support.commands import eventually, headrace_command, succeeds
from tests.support.http_api import call, get
from tests.support.tables import numbered, publish


def test_the_commands_and_metrics_count_uncommitted_partitions_as_lag(broker, wire, topic):
    create_topic(wire, topic, 2)
    with headrace.Producer(broker.address) as producer:
        for number in range(20):
            producer.send(topic, b"x", partition=number % 2)
    commit(wire, topic, topic, 7)
    assert "13 offset(s) behind" in succeeds("group", "lag", topic, "--broker", broker.address)
    metrics = ask(broker, "GET", "/metrics")[1].decode()
    assert re.findall(rf'group_lag{{group="{topic}".* (.*)', metrics) == ["3.0", "10.0"]
    admin = headrace.Admin(broker.address)
    admin.reset_group(topic, "latest")
    assert admin.describe_group(topic).lag == 0


def test_a_group_that_starts_at_the_latest_offset_keeps_its_place(broker, topic):
    def offsets():
        assert consumer.poll(0.05) is None
        return [o.offset for g in admin.list_groups() if g.name == topic for o in g.offsets]

    admin = headrace.Admin(broker.address)
    call(broker, "POST", f"topics/{topic}/records", b"before")
    with headrace.Consumer(broker.address, topic, group=topic, start="latest") as consumer:
        eventually(lambda: offsets() == [1])
    call(broker, "POST", f"topics/{topic}/records", b"after")
    assert admin.describe_group(topic).lag == 1


def test_the_commands_show_rows_the_schema_and_the_changed_settings(broker, topic):
    admin, at = headrace.Admin(broker.address), ("--broker", broker.address)
    admin.create_topic(topic, config={"segment.ms": "2h"})
    assert admin.describe_topic(topic).rows is None
    publish(broker, topic, numbered(600), numbered(400))
    assert succeeds("snapshot", "create", topic, "s", *at) == "s has 1,000 row(s).\n"
    publish(broker, topic, numbered(5))
    again = headrace_command("snapshot", "create", topic, "s", *at)
    assert (again.returncode, again.stdout) == (0, "s has 1,000 row(s).\n")
    assert "is unchanged" in again.stderr
    with pytest.raises(headrace.SnapshotExists):
        admin.create_snapshot(topic, "s", exist_ok=False)
    assert admin.create_snapshot(topic, "recent", since="1h").rows == 1005
    assert not admin.create_snapshot(topic, "old", until=datetime(2020, 1, 1, tzinfo=UTC)).rows

    assert re.search(rf"{topic} +1 +3 .* 1,005 *\n", succeeds("topic", "list", *at))
    described = succeeds("topic", "describe", topic, *at)
    assert described.startswith(f"{topic} has 1,005 row(s)")
    assert re.search(r"half +double +yes", described)
    assert re.findall(r"(\S+) +(\S+) +changed", described) == [("segment.ms", "7200000")]


def test_the_rows_of_aborted_tables_are_not_counted(broker, wire, topic):
    publish(broker, topic, numbered(10))
    with headrace.Consumer(broker.address, topic, follow=False) as consumer:
        [table] = [each.value for each in consumer]
    transactor = Transactor(wire, topic)
    transactor.write(topic, table, table, commit=False)
    transactor.write(topic, table)
    described = headrace.Admin(broker.address).describe_topic(topic)
    assert (described.rows, described.records, described.is_counted) == (20, 2, True)


def test_after_a_restart_counting_opens_no_segment_that_has_only_plain_records(start):
    broker = start(segment_size="64KiB")
    publish(broker, "tables", numbered(5000))
    with headrace.Consumer(broker.address, "tables", follow=False) as consumer:
        [table] = [each.value for each in consumer]
    with WireConnection(broker.address) as wire:
        create_topic(wire, "plain")
        transactor = Transactor(wire, "both")
        for _ in range(4):
            transactor.write("tables", table)
            transactor.write("plain", bytes(40_000))
    admin = headrace.Admin(broker.address)
    plain = admin.describe_topic("plain").id.replace("-", "")
    assert broker.stop() == 0

    broker = start(segment_size="64KiB")
    folder = broker.data_dir / "partitions" / f"{plain}-0"
    oldest = min(folder.glob("*.log"))
    for path in (oldest, oldest.with_suffix(".index")):
        path.unlink()  # Opening either would now fail the count.
    found = {each.name: each for each in headrace.Admin(broker.address).list_topics()}
    assert found["tables"].rows == 25_000
    assert (found["plain"].records, found["plain"].is_counted) == (4, True)


def test_a_time_finds_a_committed_record_and_not_a_newer_marker(broker, wire, topic):
    create_topic(wire, topic)
    transactor, admin = Transactor(wire, topic), headrace.Admin(broker.address)
    hour_ago_ms = now_ms() - 3_600_000
    for minute in range(5):  # Each takes two offsets, with its marker.
        at_ms = hour_ago_ms + minute * 60_000
        transactor.write(topic, b"%d" % minute, commit=minute != 2, timestamp=at_ms)
    commit(wire, topic, topic, 0)
    for minutes, offset, values in [(0.5, 2, "134"), (2, 6, "34"), (4, 8, "4"), (5, 10, "")]:
        time_ms = hour_ago_ms + int(minutes * 60_000)
        page = get(broker, f"topics/{topic}/records", time_ms=time_ms)
        assert [each["value"] for each in page["records"]] == list(values)
        admin.reset_group(topic, datetime.fromtimestamp(time_ms / 1000, UTC))
        assert [each.offset for each in admin.describe_group(topic).offsets] == [offset]


def test_topic_alter_says_what_will_go_and_asks_only_at_a_terminal(broker, topic):
    def retention():
        return headrace.Admin(broker.address).describe_topic(topic).config["retention.ms"]

    publish(broker, topic, numbered(1000))
    alter = ["topic", "alter", topic, "--broker", broker.address, "--config", "retention.ms=7"]
    assert "deletes 1,000 row(s)" in succeeds(*alter, "--dry-run")
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    streams = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.PIPE}
    refused = subprocess.run([sys.executable, "-m", "headrace", *alter], check=False, **streams)
    os.close(ours)
    os.close(theirs)
    assert (refused.returncode, retention()) == (1, "-1")
    assert b"deletes 1,000 row(s)" in refused.stderr
    harmless = {"config": {"retention.ms": "7d"}, "dry_run": True}
    assert call(broker, "PATCH", f"topics/{topic}", harmless)["warning"] is None
    script = headrace_command(*alter)
    assert (script.returncode, retention()) == (0, "7")
    assert "deletes 1,000 row(s)" in script.stderr


def test_paging_back_through_large_records_skips_none(broker, topic):
    with headrace.Producer(broker.address, compression="zstd") as producer:
        for number in range(12):
            producer.send(topic, b"x" * (900_000 if number % 4 else 1))
    offsets, before = [], 99
    while before:
        page = get(broker, f"topics/{topic}/records", before=before)
        offsets[:0], before = [each["offset"] for each in page["records"]], page["previous_offset"]
    assert offsets == list(range(12))
    assert (
        "no committed record"
        in get(broker, f"topics/{topic}/record", offset=12, status=410)["error"]
    )


def test_a_cell_costs_only_what_is_shown_of_it():
    huge = pa.LargeListArray.from_arrays(
        [0, 2**40], pa.Array.from_buffers(pa.null(), 2**40, [None])
    )
    assert cell_text(huge, 0, 12) == "[null, null,…"
    assert cell_text(pa.array(["é" * 99]).dictionary_encode(), 0, 3) == "ééé…"
    pairs = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))
    assert cell_text(pairs, 0, 99) == '[{"key": "a", "value": 1}]'


def test_a_trainer_with_long_steps_has_a_steady_rate_until_it_stops():
    def report(now_s, last_step_s):
        steps = [at for at in range(5, last_step_s + 1, 5) if at <= now_s]
        rows = 1000 * sum(at > now_s - 2 for at in steps)
        fixed = dict.fromkeys(("pid", "rank", "world_size", "epoch", "step", "waited_ms"), 0)
        fixed |= {"token": uuid.uuid4(), "topic": "t", "job": "", "host": "", "transport": "local"}
        idle_ms = 1000 * (now_s - max(steps, default=0))
        return TrainerProgress(
            **fixed, rows=rows, size_bytes=8 * rows, elapsed_ms=2000, idle_ms=idle_ms
        )

    pace = Pace()
    rates = {now_s: pace.add(report(now_s, 60))[:2] for now_s in range(2, 80, 2)}
    assert {rates[now_s] for now_s in range(6, 66, 2)} == {(200, 1600)}
    assert rates[72] == (0, 0)
