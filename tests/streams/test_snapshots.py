import json
import subprocess
import sys

import pytest

import headrace
from tests.support.commands import eventually, fails, succeeds
from tests.support.tables import ids_of, numbered, publish, read_table

HASTY = {"retention_check_interval": "20ms", "retention_time": "300ms"}


def emptied(broker, topic):
    return eventually(lambda: headrace.Admin(broker.address).describe_topic(topic).records == 0)


def retention_has_run(broker):
    """Wait until records that are newer than any of the test's own have expired."""
    publish(broker, "canary", numbered(1))
    emptied(broker, "canary")


def test_a_name_means_the_same_rows_to_all_and_outlasts_a_crash_and_retention(start, hot_dir):
    broker = start()
    headrace.Admin(broker.address).create_topic("t")  # Or it would be made to keep its data.
    publish(broker, "t", numbered(10))
    assert read_table(broker, "t", snapshot="run/1") == numbered(10)
    publish(broker, "t", numbered(10, 10))
    broker.kill()
    broker = start(**HASTY)
    retention_has_run(broker)
    assert read_table(broker, "t", snapshot="run/1") == numbered(10)
    admin = headrace.Admin(broker.address)
    assert [(s.name, s.end_offsets) for s in admin.list_snapshots("t")] == [("run/1", [1])]
    admin.drop_snapshot("t", "run/1")
    assert emptied(broker, "t")


def test_a_name_expires_unless_it_is_pinned_and_then_raises_until_it_is_dropped(start):
    broker = start(retention_check_interval="20ms", snapshot_expiry="200ms")
    publish(broker, "t", numbered(10))
    at = ("--broker", broker.address)
    admin = headrace.Admin(broker.address)
    admin.create_snapshot("t", "kept", pinned=True)
    succeeds("snapshot", "create", "t", "brief", *at)
    eventually(lambda: admin.list_snapshots("t")[0].expired)
    assert read_table(broker, "t", snapshot="kept") == numbered(10)
    with pytest.raises(headrace.SnapshotUnavailable, match="has expired"):
        read_table(broker, "t", snapshot="brief")
    assert "has expired" in fails("snapshot", "pin", "t", "brief", *at)
    assert "expired" in succeeds("snapshot", "list", "t", *at)
    succeeds("snapshot", "drop", "t", "brief", *at)
    assert [s["name"] for s in json.loads(succeeds("snapshot", "list", "t", "--json", *at))] == [
        "kept"
    ]
    assert read_table(broker, "t", snapshot="brief") == numbered(10)


def test_an_open_stream_holds_its_rows_and_a_resume_after_they_are_gone_raises(start):
    broker = start(retention_check_interval="20ms", stream_hold_time="1s")
    headrace.Admin(broker.address).create_topic("t", config={"retention.ms": 1500})
    headrace.Admin(broker.address).create_topic("canary", config={"retention.ms": 1500})
    publish(broker, "t", numbered(10))
    with headrace.Stream(broker.address, "t", batch_size=10) as stream:
        retention_has_run(broker)
        assert ids_of(stream) == [list(range(10))]
        state = stream.state_dict()
    emptied(broker, "t")
    with pytest.raises(headrace.SnapshotUnavailable, match="use a named snapshot"):
        headrace.Stream(broker.address, "t", batch_size=10).load_state_dict(state)


def test_a_killed_trainer_lets_go_of_its_rows(start):
    broker = start(retention_check_interval="20ms", stream_hold_time="300ms", retention_size="0")
    hold = "import headrace, sys; s = headrace.Stream(sys.argv[1], 't', batch_size=1); input('\\n')"
    admin = headrace.Admin(broker.address)
    admin.create_topic("t", config={"segment.bytes": 1024})
    with subprocess.Popen(
        [sys.executable, "-c", hold, broker.address], stdin=-1, stdout=-1
    ) as trainer:
        trainer.stdout.readline()
        publish(broker, "t", numbered(1000), numbered(1000))
        assert admin.describe_topic("t").records == 2
        trainer.kill()
    eventually(lambda: admin.describe_topic("t").records == 1)


def test_an_unnamed_snapshot_travels_in_the_state(broker, topic):
    publish(broker, topic, numbered(4))
    first = headrace.Stream(broker.address, topic, batch_size=2)
    next(iter(first))
    publish(broker, topic, numbered(4, 4))
    second = headrace.Stream(broker.address, topic, batch_size=2)
    second.load_state_dict(first.state_dict())
    assert (len(second), ids_of(second)) == (2, [[2, 3]])


def test_names_go_with_their_topic(broker, topic):
    publish(broker, topic, numbered(4))
    state = headrace.Stream(broker.address, topic, batch_size=2, snapshot="s").state_dict()
    headrace.Admin(broker.address).delete_topic(topic)
    publish(broker, topic, numbered(6))
    assert read_table(broker, topic, snapshot="s") == numbered(6)
    with pytest.raises(headrace.SnapshotUnavailable, match="an earlier"):
        headrace.Stream(broker.address, topic, batch_size=2).load_state_dict(state)
