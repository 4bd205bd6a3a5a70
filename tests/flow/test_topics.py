"""Topics as inputs, on a real broker."""

import json
import re

import pytest
from msgspec.structs import replace

import headrace
from headrace_flow.engine.topics import Topics
from tests.flow.workspace import ran, sh, statuses
from tests.support.commands import eventually
from tests.support.tables import numbered, publish

COUNT = """
import sys, headrace
with headrace.Stream.from_file(sys.argv[1], batch_size=1) as stream:
    open(sys.argv[2], "w").write(str(len(stream)))
"""


def counting(workspace, broker, topic, **steps):
    count = {"run": ["python", "-c", COUNT, "{in.rows}", "{out.x}"], "out": ["x"]}
    workspace.write(
        {"broker": broker.address}, count=count | {"in": {"rows": f"topic:{topic}"}}, **steps
    )


def test_new_rows_run_only_what_reads_them_and_a_clone_has_the_old(workspace, broker, topic):
    publish(broker, topic, numbered(10))
    counting(
        workspace,
        broker,
        topic,
        apart=sh("echo > out/x"),
        b=sh("cp in/i out/x", needs={"i": "count.x"}),
    )
    assert workspace.output(workspace.run(), "b.x") == "10"
    assert ran(workspace.run("--broker", broker.address.replace("127.0.0.1", "localhost"))) == []
    publish(broker, topic, numbered(5))
    assert (ran(newer := workspace.run()), workspace.output(newer, "b.x")) == (["count", "b"], "15")
    assert workspace.output(workspace.ask("reproduce", 1), "b.x") == "10"
    assert ran(workspace.ask("clone", 1, "--fresh")) == []
    rows = workspace.ask("lineage", 1, "b")["steps"]["count"]["inputs"]["rows"]
    assert (rows["start_offsets"], rows["end_offsets"]) == ([0], [1])
    assert f"topic:{topic}, 10 rows, snapshot" in workspace.do("lineage", 1, "b")
    assert re.search(r"10 rows, flow-\w+ +15 rows, flow-", workspace.do("compare", 1, newer["id"]))
    assert len(headrace.Admin(broker.address).list_snapshots(topic)) == 2


def test_a_run_without_a_count_has_the_same_data_as_one_with_it(
    workspace, broker, topic, monkeypatch
):
    with headrace.Producer(broker.address) as producer:
        producer.send(topic, b"anything")
    workspace.write({"broker": broker.address}, a=sh("echo > out/x", needs={"r": f"topic:{topic}"}))
    take = Topics.take
    with monkeypatch.context() as uncounted:
        uncounted.setattr(Topics, "take", lambda *a, **k: replace(take(*a, **k), records=None))
        name = workspace.run()["topics"][topic]["snapshot"]
    assert f"topic:{topic}, snapshot {name}" in workspace.do("lineage", 1, "a")
    assert ran(workspace.run()) == []
    assert workspace.ask("reproduce", 1)["verdict"]["result"] == "same"
    for ids, size in {(1, 3): "1 offset", (1, 2): "1 record", (2, 1): "1 record"}.items():
        [data] = workspace.ask("compare", *ids)["data"]
        assert (data["texts"], data["differs"]) == ([f"{size}, {name}"] * 2, False)


def test_a_topic_made_again_is_other_data_and_an_unknown_one_is_refused(workspace, broker, topic):
    publish(broker, topic, numbered(10))
    facts = sh(
        "echo $* > out/x",
        "{in.r.address}",
        "{in.r.topic}",
        "{in.r.snapshot}",
        needs={"r": f"topic:{topic}"},
    )
    workspace.write({"broker": broker.address}, a=facts)
    name = (report := workspace.run())["topics"][topic]["snapshot"]
    assert workspace.output(report, "a.x").split() == [broker.address, topic, name]
    headrace.Admin(broker.address).delete_topic(topic)
    with pytest.raises(headrace.TopicNotFound, match=f"input 'r' of step 'a': .*{topic}"):
        workspace.run()
    publish(broker, topic, numbered(10))
    assert ran(workspace.run()) == ["a"]
    with pytest.raises(headrace.SnapshotUnavailable, match="of an earlier"):
        workspace.do("reproduce", 1)


def test_rows_outlive_their_name_until_retention_and_a_pin_holds_that_off(workspace, start):
    broker = start(
        snapshot_expiry="2s", retention_check_interval="20ms", segment_size="1KiB", max_snapshots=2
    )
    admin = headrace.Admin(broker.address)
    admin.create_topic("c", config={"cleanup.policy": "compact"})
    compacted = Topics(broker.address).take("c")
    publish(broker, "t", numbered(100))
    counting(workspace, broker, "t")
    workspace.run()
    eventually(lambda: all(s.expired for name in "ct" for s in admin.list_snapshots(name)))
    with pytest.raises(headrace.SnapshotUnavailable, match="may have been compacted"):
        Topics(broker.address).ensure_snapshot(compacted)
    publish(broker, "t", numbered(100))
    Topics(broker.address).take("t")
    assert [each.end_offsets for each in admin.list_snapshots("t")] == [[2]]
    admin.drop_snapshot("c", compacted.name)

    workspace.do("pin", 1)
    workspace.do("pin", workspace.ask("clone", 1)["id"])
    workspace.do("unpin", 2)
    admin.alter_topic("t", config={"retention.ms": 1})
    assert workspace.output(workspace.ask("reproduce", 1), "count.x") == "100"
    assert [each.end_offsets for each in admin.list_snapshots("t") if each.pinned] == [[1]]
    workspace.do("unpin", 1)
    eventually(lambda: admin.describe_topic("t").partitions[0].start_offset)
    with pytest.raises(headrace.SnapshotUnavailable, match="now has"):
        workspace.do("reproduce", 1)
    assert statuses(workspace.ask("clone", 1)) == {"count": "cached"}


def test_a_flow_runs_again_once_enough_rows_have_come(workspace, broker, topic):
    publish(broker, topic, numbered(100))
    counting(workspace, broker, topic)
    watching = workspace.spawn("watch", workspace.file, "--after-rows=100", "--runs=2", "--json")
    assert workspace.output(json.loads(watching.stdout.readline()), "count.x") == "100"
    with workspace.store() as store:
        seen = store.runs.flow(1).topics[topic].snapshot
    publish(broker, topic, numbered(60), numbered(39))
    assert Topics(broker.address).count_since(topic, seen) == 99
    publish(broker, topic, numbered(1))
    assert workspace.output(json.loads(watching.stdout.readline()), "count.x") == "200"
    assert watching.wait(60) == 0


def test_a_plain_record_counts_as_a_row(broker, topic):
    with headrace.Producer(broker.address) as producer:
        for _ in range(7):
            producer.send(topic, b"anything")
    assert Topics(broker.address).count_since(topic, None) == 7


def test_only_a_flows_input_opens_as_one(tmp_path):
    (file := tmp_path / "rows.json").write_text("[]")
    for path, cause in [(file, "is not a step's"), (tmp_path / "none", "cannot read")]:
        with pytest.raises(headrace.InvalidArgument, match=cause):
            headrace.Stream.from_file(path, batch_size=1)
