"""Cloning, reproducing, resuming, cancelling and sweeping, and what a run's record can tell."""

import hashlib
import json
import os
import signal
import subprocess

import pytest

import headrace
from headrace_flow.definition.changes import Changes
from headrace_flow.engine import launch
from headrace_flow.engine.triggers import Trigger
from headrace_flow.store.index import now_ms
from tests.flow.desk import finished, is_gone, ran, sh, statuses, toml

SCORED = (
    'echo {param.n} > out/x; d=$(({param.n} - 2)); echo "{\\"loss\\": $((d * d))}" > metrics.json'
)


@pytest.fixture
def first(desk):
    (desk.folder / "data").write_text("old\n")
    (desk.folder / "a.sh").write_text("(cat in/d; echo v1 $1) > out/x")
    a = {
        "run": ["sh", "a.sh", "{param.n}"],
        "in": {"d": "file:data"},
        "out": ["x"],
        "param": {"n": 1},
    }
    desk.write(a=a, b=sh("cat in/i in/i > out/x", needs={"i": "a.x"}))
    report = desk.run()
    (desk.folder / "data").write_text("new\n")
    (desk.folder / "a.sh").write_text("echo v2 > out/x")
    desk.file.unlink()
    return report


def test_a_clone_has_the_code_and_the_data_of_then_unless_it_is_fresh(desk, first):
    assert ran(desk.ask("clone", 1)) == []
    changed = desk.ask("clone", 1, "--set=a.n=2")
    assert (desk.output(changed, "a.x"), changed["parent"]) == ("old\nv1 2\n", 1)
    assert desk.output(desk.ask("clone", changed["id"], "--fresh"), "a.x") == "new\nv1 2\n"


def test_a_reproduction_runs_every_step_and_compares(desk, first):
    again = desk.ask("reproduce", 1)
    assert ran(again) == ["a", "b"]
    assert [step["differs"] for step in again["steps"].values()] == [[], []]

    desk.write(a=sh("echo $$ > out/x; echo same > out/y", out=["x", "y"]))
    original = desk.run()
    assert desk.ask("reproduce", original["id"], fails=True)["steps"]["a"]["differs"] == ["x"]
    assert desk.run()["steps"]["a"]["outputs"] == original["steps"]["a"]["outputs"]


def test_a_file_tells_which_data_and_code_made_it(desk, first):
    desk.ask("clone", 1)
    desk.do("get", 2, "b.x", model := desk.folder / "model.bin")
    lineage = desk.ask("lineage", model)
    model.chmod(0o777)  # As on a share, or a stick.
    assert desk.ask("lineage", model) == lineage
    assert (lineage["run"], list(lineage["steps"])) == (1, ["b", "a"])
    made = lineage["steps"]["a"]
    assert made["inputs"]["d"]["id"] == hashlib.sha256(b"old\n").hexdigest()
    desk.do("code", 1, "a", code := desk.folder / "code")
    assert made["code"] == {"a.sh": hashlib.sha256((code / "a.sh").read_bytes()).hexdigest()}
    assert "v1" in (code / "a.sh").read_text()
    assert "n = 1" in desk.do("lineage", 2, "b")
    with pytest.raises(headrace.Error, match="no run in this store has made"):
        desk.do("lineage", desk.folder / "data")
    with pytest.raises(headrace.InvalidArgument, match="exists"):
        desk.do("code", 1, "a", code)


@pytest.mark.parametrize(
    ("how", "status"),
    [
        (signal.SIGKILL, "crashed"),
        (signal.SIGINT, "cancelled"),
        (signal.SIGTERM, "cancelled"),
        ("cancel", "cancelled"),
    ],
)
def test_a_run_that_was_cut_short_resumes_after_what_is_done(desk, how, status):
    desk.write(
        a=sh("echo $$ > out/x", cache=False),
        b=desk.gated("cp in/i out/x", needs={"i": "a.x"}),
        c=sh("cp in/i out/x", needs={"i": "b.x"}),
    )
    process = desk.spawn_run()
    [pid] = desk.started()
    with pytest.raises(headrace.InvalidArgument, match="run 1 is running"):
        desk.do("resume", 1)
    desk.do("cancel", 1) if how == "cancel" else process.send_signal(how)
    assert process.wait(60)
    assert how == signal.SIGKILL or is_gone(pid)
    before = desk.ask("show", 1)
    assert (before["status"], statuses(before)) == (
        status,
        {"a": "ran", "b": "failed", "c": "skipped"},
    )

    desk.gate.touch()
    desk.file.unlink()
    after = desk.ask("resume", 1)
    assert (after["id"], after["status"], after["steps"]["a"]) == (
        1,
        "succeeded",
        before["steps"]["a"],
    )
    assert desk.output(after, "c.x") == desk.output(before, "a.x")
    for command in ("resume", "cancel"):
        with pytest.raises(headrace.InvalidArgument, match="succeeded"):
            desk.do(command, 1)


def test_a_log_can_be_followed_and_a_cached_step_has_its_makers(desk):
    desk.write(a=desk.gated("echo last; echo > out/x"))
    running = desk.spawn_run()
    desk.started()
    following = desk.spawn("logs", 1, "a", "--follow")
    assert following.stdout.readline() == "waiting\n"
    desk.gate.touch()
    assert (following.stdout.read(), ran(finished(running))) == ("last\n", ["a"])
    assert desk.spawn("logs", desk.run()["id"], "a").stdout.read() == "waiting\nlast\n"


def test_a_sweep_is_ranked_and_its_best_goes_on(desk):
    desk.write(
        train=sh(SCORED, grid={"n": [4, 2, 1]}, minimize="loss"),
        best=sh("cp in/m out/x", needs={"m": "best:train.x"}),
        every=sh("grep -r . in/m | sort > out/x", needs={"m": "all:train.x"}),
    )
    report = desk.run()
    assert report["rankings"]["train"]["steps"] == ["train[n=2]", "train[n=1]", "train[n=4]"]
    assert desk.output(report, "best.x") == desk.output(report, "train.x") == "2\n"
    assert desk.output(report, "every.x").split() == [f"in/m/n={n}:{n}" for n in (1, 2, 4)]
    assert list(desk.ask("lineage", 1, "best")["steps"]) == ["best", "train[n=2]"]
    assert ran(desk.run("--grid=train.n=1,2,3")) == ["train[n=3]", "every"]
    assert statuses(desk.run("--set=train.n=4"))["train"] == "cached"
    lines = [
        line.split() for line in desk.do("sweep", desk.file, "--maximize=train.loss").splitlines()
    ]
    assert ["1", "train[n=4]", "4"] in lines
    assert ["3", "train[n=2]", "0"] in lines


def test_what_follows_a_swept_step_is_swept_with_it(desk):
    desk.write(
        a=sh("echo {param.k} > out/x", param={"k": "x"}),
        b=sh(
            SCORED + "; cat in/i >> out/x", needs={"i": "a.x"}, grid={"n": [1, 2]}, minimize="loss"
        ),
        c=sh("cat in/a in/b > out/x", needs={"a": "a.x", "b": "best:b.x"}),
    )
    report = desk.run('--grid=a.k=["p/q", "r,s"]')
    assert len(report["steps"]) == 8
    assert report["steps"]["c[a.k=p/q]"]["chosen"] == {"b": "b[a.k=p/q,n=2]"}
    assert desk.output(report, "c[a.k=r,s].x") == "r,s\n2\nr,s\n"


def test_a_sweep_without_its_metric_has_no_best(desk):
    train = sh("echo {param.n} > out/x", grid={"n": [1, 2]}, minimize="loss")
    desk.write(train=train, best=sh("cp in/m out/x", needs={"m": "best:train.x"}))
    assert "no number for 'loss'" in desk.run(fails=True)["steps"]["best"]["reason"]
    assert ["-", "train[n=1]", "-"] in map(str.split, desk.do("show", 1).splitlines())
    with pytest.raises(headrace.InvalidArgument, match="no number for 'loss', so it has no best"):
        desk.output({"id": 1}, "train.x")


def test_a_sweep_of_one_point_goes_by_its_plain_name(desk):
    desk.write(a=sh("echo {param.n} > out/x", grid={"n": [1]}))
    assert desk.output(desk.run(), "a.x") == "1\n"


def test_a_timer_repeats_a_flow_and_remembers_its_last_run(desk):
    desk.write(a=sh("echo > out/x"))
    lines = desk.do("watch", desk.file, "--every=300ms", "--runs=2", "--json").splitlines()
    lines += desk.do("watch", desk.file, "--every=300ms", "--runs=1", "--json").splitlines()
    one, two, three = (json.loads(line)["started_ms"] for line in lines)
    assert min(two - one, three - two) >= 300
    for arguments, cause in [((), "say when"), (("--after-rows=1",), "needs a topic")]:
        with pytest.raises(headrace.InvalidArgument, match=cause):
            desk.do("watch", desk.file, *arguments)


def test_two_files_of_one_name_are_not_taken_for_each_other(desk):
    (other := desk.folder / "other/flow.toml").parent.mkdir()
    for file in (desk.file, other):
        desk.write(file=file, a=sh("true", out=[]))
    desk.run()
    with desk.store() as store:
        flows = [launch.read(store, file, Changes()) for file in (desk.file, other)]
        reasons = [Trigger(3_600_000, None).reason(store, f, now_ms=now_ms()) for f in flows]
    assert reasons == [None, "its time has come"]
    with pytest.raises(headrace.InvalidArgument, match="are both the flow 'flow'"):
        desk.do("serve", desk.file, other, "--tls-key=none")


def operation(folder, version, word):
    folder.mkdir(exist_ok=True)
    (folder / "greet.sh").write_text(f"echo {word} $1 $(cat in/who) > out/x")
    table = {"version": version, "run": ["sh", "greet.sh", "{param.mark}"], "in": ["who"]}
    table |= {"out": ["x"], "param": {"mark": "-"}}
    (file := folder / "operations.toml").write_text(f"operation.greet = {toml(table)}")
    return file


def test_operations_are_shared_by_file_or_through_the_store_and_a_version_never_changes(desk):
    (desk.folder / "name").write_text("Ada")
    use, shared = {"use": "greet", "in": {"who": "file:name"}}, desk.folder / "shared"
    desk.do("operation", "publish", operation(shared, 1, "hello"))
    with pytest.raises(headrace.InvalidArgument, match="greet@1 is published, and differs"):
        desk.do("operation", "publish", operation(shared, 1, "hi"))
    desk.do("operation", "publish", operation(shared, 2, "hi"))
    operation(shared, 3, "hey")
    desk.do("store", "gc")
    assert list(desk.ask("operation", "list")) == ["greet@1", "greet@2"]

    desk.write(newest=use, pinned=use | {"use": "greet@1", "param": {"mark": "+"}})
    report = desk.run()
    assert [desk.output(report, f"{s}.x") for s in ("newest", "pinned")] == [
        "hi - Ada\n",
        "hello + Ada\n",
    ]
    desk.write({"include": ["shared/operations.toml"]}, own=use)
    assert desk.output(desk.run(), "own.x") == "hey - Ada\n"
    assert desk.ask("lineage", 2, "own")["steps"]["own"]["operation"] == "greet@3"
    for step, cause in [
        ({"use": "greet"}, "needs the input 'who'"),
        (use | {"param": {"marks": 1}}, "no parameter 'marks'"),
        (use | {"out": ["y"]}, "out of its own"),
    ]:
        desk.write(a=step)
        with pytest.raises(headrace.InvalidArgument, match=cause):
            desk.run()


def test_an_output_takes_the_place_of_no_pipe_device_or_link(desk, first):
    os.mkfifo(pipe := desk.folder / "pipe")
    (link := desk.folder / "stdout").symlink_to("data")
    for to, cause in [(pipe, "exists"), (link, "exists"), (desk.folder / ("x" * 300), "too long")]:
        with pytest.raises(headrace.InvalidArgument, match=cause):
            desk.do("get", 1, "a.x", to)


def test_a_run_outlasts_whoever_read_its_progress(desk):
    desk.write(a=desk.gated(), b=sh("cp in/i out/x", needs={"i": "a.x"}))
    process = desk.spawn("run", desk.file, "--json", stderr=subprocess.PIPE)
    desk.started()
    process.stderr.close()
    desk.gate.touch()
    assert ran(json.load(process.stdout)) == ["a", "b"]
