"""Steps that take their own last output, and only the rows since then."""

import time

import pytest

import headrace
from tests.flow.workspace import sh, statuses
from tests.support.commands import eventually
from tests.support.events import produce_json
from tests.support.tables import numbered, publish

TRAIN = """
import os, sys, headrace
rows, last, out, fails = sys.argv[1:]
assert fails == "no"
seen = open(last).read() if os.path.exists(last) else ""
with headrace.Stream.from_file(rows, batch_size=99) as stream:
    open(out, "w").write(seen + "".join(str(id) for batch in stream for id in batch["id"]))
"""


def training(workspace, broker, topic):
    train = {
        "run": ["python", "-c", TRAIN, "{in.rows}", "{in.model}", "{out.model}", "{param.fails}"],
        "in": {"rows": f"new:{topic}", "model": "last:model"},
        "out": ["model"],
        "param": {"fails": "no"},
    }
    workspace.write({"broker": broker.address}, train=train)


def test_each_row_reaches_the_model_once_and_lineage_and_reproduce_follow(workspace, broker, topic):
    training(workspace, broker, topic)
    publish(broker, topic, numbered(2))
    assert workspace.output(workspace.run(), "train.model") == "01"
    publish(broker, topic, numbered(2, 2))
    workspace.run("--set", "train.fails=yes", fails=True)
    publish(broker, topic, numbered(1, 4))
    assert workspace.output(workspace.run(), "train.model") == "01234"
    assert statuses(workspace.run()) == {"train": "cached"}
    publish(broker, topic, numbered(1, 5))
    assert workspace.output(workspace.run(), "train.model") == "012345"

    lineage = workspace.ask("lineage", 5, "train")
    chain = [
        (each["run"], each["steps"]["train"]["inputs"]["rows"])
        for each in [lineage, *lineage["earlier"]]
    ]
    assert [(run, *rows["start_offsets"], *rows["end_offsets"]) for run, rows in chain] == [
        (5, 3, 4),
        (4, 1, 3),
        (1, 0, 1),
    ]
    assert "last:model, of run 4" in workspace.do("lineage", 5, "train")
    assert workspace.ask("reproduce", 3)["steps"]["train"]["differs"] == []
    cold = workspace.run("--cold")
    assert workspace.ask("lineage", cold["id"], "train")["earlier"] == []
    assert workspace.output(cold, "train.model") == "012345"


@pytest.mark.parametrize(
    ("rows", "key"), [("new:t", "t"), ({"new": "t", "since": "9d"}, "t since 9d")]
)
def test_rows_that_retention_took_between_two_runs_are_not_passed_over(workspace, start, rows, key):
    broker = start(retention_check_interval="20ms", segment_size="1KiB")
    admin = headrace.Admin(broker.address)
    publish(broker, "t", numbered(100))
    workspace.write({"broker": broker.address}, a=sh("echo > out/x", needs={"rows": rows}))
    admin.drop_snapshot("t", workspace.run()["topics"][f"{key} for a"]["snapshot"])
    publish(broker, "t", numbered(100), numbered(100))
    admin.alter_topic("t", config={"retention.ms": 1})
    eventually(lambda: admin.describe_topic("t").partitions[0].start_offset > 1)
    with pytest.raises(headrace.SnapshotUnavailable, match=r"has not read.*--cold"):
        workspace.run()


def test_a_topic_input_takes_since_and_until(workspace, broker, topic):
    now_ms = int(time.time() * 1000)
    produce_json(
        broker, topic, [{"hours": n} for n in range(6)], timestamp=lambda n: now_ms - n * 3_600_000
    )
    inputs = {"rows": {"topic": topic, "since": "4.5h", "until": "1.5h"}}
    workspace.write(
        {"broker": broker.address}, a=sh("echo $1 > out/x", "{in.rows.snapshot}", needs=inputs)
    )
    name = workspace.output(workspace.run(), "a.x").strip()
    table = headrace.read_table(broker.address, topic, snapshot=name, decode="json")
    assert table["hours"].to_pylist() == [2, 3, 4]
    assert workspace.ask("reproduce", 1)["steps"]["a"]["differs"] == []


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("last:model", "has no output 'model'"),
        ({"topic": "t", "since": 7}, "since is 7"),
        ({"new": "t", "until": "1d"}, "remove until"),
        ({"since": "1d"}, "one of topic and new"),
        (7, "is 7; give"),
    ],
)
def test_an_input_that_has_no_meaning_is_refused(workspace, source, cause):
    workspace.write(a=sh("true", needs={"i": source}))
    with pytest.raises(headrace.InvalidArgument, match=cause):
        workspace.do("check", workspace.file)


FEATURES = """
import sys, headrace
with headrace.Stream.from_file(sys.argv[1], batch_size=99) as stream:
    open("out/x", "w").write("".join(str(id) for batch in stream for id in batch["id"]))
"""


def test_a_model_gets_each_row_once_through_another_step(workspace, broker, topic):
    features = {"run": ["python", "-c", FEATURES, "{in.rows}"], "in": {"rows": f"new:{topic}"}}
    command = 'test $3 = no || exit 1; cat "$1" > out/x; cat "$2" >> out/x'
    needs = {"last": "last:x", "new": "features.x"}
    train = sh(command, "{in.last}", "{in.new}", "{param.fails}", needs=needs)
    steps = {"features": features | {"out": ["x"]}, "train": train | {"param": {"fails": "no"}}}
    workspace.write({"broker": broker.address}, **steps)
    for id in range(4):
        publish(broker, topic, numbered(1, id))
        if id % 2:
            assert workspace.output(workspace.run(), "train.x") == "0123"[: id + 1]
        else:
            workspace.run("--set", "train.fails=yes", fails=True)
    assert statuses(workspace.run()) == {"features": "cached", "train": "cached"}

    steps["features"]["in"] = {"renamed": f"new:{topic}"}
    steps["features"]["run"][-1] = "{in.renamed}"
    workspace.write({"broker": broker.address}, **steps)
    assert workspace.output(workspace.run(), "train.x") == "0123"
    workspace.write({"broker": broker.address}, **steps, second=steps["train"])
    with pytest.raises(headrace.InvalidArgument, match=r"'second' is new.*--cold"):
        workspace.run()
