"""What runs again, and what does not."""

import json
import os
import signal

import pytest

from headrace_flow.store import blobs
from tests.flow.workspace import finished, is_gone, ran, sh, statuses
from tests.support.commands import eventually


@pytest.fixture
def chain(workspace):
    (workspace.folder / "data.txt").write_text("1\n")
    (workspace.folder / "a.sh").write_text("head -n $1 in/d.txt > out/x")
    steps = {
        "a": {
            "run": ["sh", "a.sh", "{param.n}"],
            "in": {"d": "file:data.txt"},
            "out": ["x"],
            "param": {"n": 1},
        },
        "b": sh("cat in/i > out/x; echo {param.m} >> out/x", needs={"i": "a.x"}, param={"m": 1.0}),
        "apart": sh("echo apart > out/x"),
    }
    workspace.write(**steps)
    assert sorted(ran(workspace.run())) == ["a", "apart", "b"]
    return steps


def test_only_what_depends_on_a_change_runs_again(workspace, chain):
    assert set(statuses(workspace.run("--set=b.m=1", "--set=a.n=1.0")).values()) == {"cached"}
    assert ran(workspace.run("--set=b.m=2")) == ["b"]
    (workspace.folder / "data.txt").write_text("2\n")
    assert ran(workspace.run()) == ["a", "b"]
    (workspace.folder / "data.txt").write_text("1\n")
    assert ran(workspace.run()) == []
    workspace.write(**chain | {"apart": chain["apart"] | {"env": {"SEED": "1"}}})
    assert ran(workspace.run()) == ["apart"]


def test_a_step_that_gives_the_same_bytes_leaves_its_dependants_cached(workspace, chain):
    assert ran(workspace.run("--set=a.n=5")) == ["a"]
    (workspace.folder / "a.sh").write_text("# A remark.\nhead -n $1 in/d.txt > out/x")
    assert ran(workspace.run()) == ["a"]


def test_the_cache_is_shared_whatever_the_names_places_and_resources(workspace, chain):
    (other := workspace.folder / "other").mkdir()
    (other / "renamed.txt").write_text("1\n")
    (other / "a.sh").write_bytes((workspace.folder / "a.sh").read_bytes())
    same = chain["a"] | {"in": {"d": "file:renamed.txt"}, "cpu": 1, "retries": 3, "timeout": "1h"}
    workspace.write({"project": "theirs"}, other / "f.toml", same=same)
    step = workspace.ask("run", other / "f.toml")["steps"]["same"]
    assert (step["status"], step["made_by"]) == ("cached", {"run": 1, "step": "a"})


def test_a_step_can_opt_out(workspace):
    steps = {
        "a": sh("echo same > out/x", cache=False),
        "b": sh("cp in/i out/x", needs={"i": "a.x"}),
    }
    workspace.write(**steps)
    workspace.run()
    assert statuses(workspace.run()) == {"a": "ran", "b": "cached"}
    workspace.write(a=steps["a"] | {"cache": True})
    assert ran(workspace.run()) == ["a"]
    assert len(workspace.stored_files()) == 1


def test_a_large_file_is_read_once_and_again_when_it_changes_behind_its_time(
    workspace, monkeypatch
):
    read, digest_of = [], blobs.digest_of
    monkeypatch.setattr(blobs, "_SETTLED_NS", 0)
    monkeypatch.setattr(blobs, "digest_of", lambda path: read.append(path) or digest_of(path))
    (data := workspace.folder / "data").write_bytes(bytes(2 << 20))
    workspace.write(a=sh("cksum < in/d > out/x", needs={"d": "file:data"}))
    assert (ran(workspace.run()), ran(workspace.run()), read) == (["a"], [], [data])
    before = data.stat()
    data.write_bytes(b"1" * (2 << 20))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ran(workspace.run()) == ["a"]


def waits_for_another(workspace, id):
    runs = workspace.ask("list")
    return len(runs) >= id and "making the same" in str(
        workspace.ask("show", id)["steps"]["a"]["reason"]
    )


def test_two_runs_that_need_one_result_compute_it_once(workspace):
    workspace.write(a=workspace.gated())
    first = workspace.spawn_run()
    workspace.started()
    second = workspace.spawn_run()
    eventually(lambda: waits_for_another(workspace, 2))
    workspace.gate.touch()
    assert (statuses(finished(first)), statuses(finished(second))) == (
        {"a": "ran"},
        {"a": "cached"},
    )
    assert len(workspace.started()) == 1


def test_runs_that_race_to_make_a_store_and_a_result_make_one_of_each(workspace):
    workspace.write(
        a=sh(f"echo 1 >> {workspace.journal}; echo > out/x"),
        twin=sh(f"echo 1 >> {workspace.journal}; echo > out/x"),
    )
    reports = [finished(each) for each in [workspace.spawn_run() for _ in range(4)]]
    assert (sum(len(ran(each)) for each in reports), workspace.started()) == (1, [1])


def test_a_killed_run_leaves_no_result_and_no_process_and_the_next_takes_over(workspace):
    workspace.write(a=workspace.gated("echo whole >> out/x"))
    first = workspace.spawn_run()
    [pid] = workspace.started()
    second = workspace.spawn_run()
    eventually(lambda: waits_for_another(workspace, 2))
    first.send_signal(signal.SIGKILL)
    eventually(lambda: is_gone(pid))
    workspace.started(2)
    assert workspace.stored_files() == []
    workspace.gate.touch()
    assert workspace.output(report := finished(second), "a.x") == "whole\n"
    assert (statuses(report), workspace.ask("show", 1)["status"]) == ({"a": "ran"}, "crashed")
    workspace.do("store", "gc")
    assert not list((workspace.store_dir / "work").iterdir())


def test_runs_of_one_store_share_the_machine(workspace):
    workspace.write(a=workspace.gated("echo {param.n} > out/x", cpu=1, param={"n": 1}))
    first = workspace.spawn_run("--processor=local:cpus=1")
    workspace.started()
    second = workspace.spawn_run("--processor=local:cpus=1", "--set=a.n=2")
    eventually(
        lambda: len(workspace.ask("list")) == 2 and workspace.ask("show", 2)["steps"]["a"]["reason"]
    )
    assert len(workspace.started()) == 1
    workspace.gate.touch()
    assert ran(finished(first)) == ran(finished(second)) == ["a"]


@pytest.mark.parametrize("code", [".", "*"])
def test_neither_the_flows_file_nor_its_store_is_part_of_a_folder(workspace, code):
    for n, expected in [(1, ["a", "b"]), (2, ["b"])]:
        workspace.write(a=sh("true", out=[], code=[code]), b=sh("true", out=[], param={"n": n}))
        assert ran(workspace.run()) == expected
    workspace.write(a=sh("ls in/d > out/x", needs={"d": "file:."}))
    assert workspace.output(workspace.run(), "a.x").split() == ["flow.toml", "journal"]


def test_a_table_in_another_order_is_another_parameter(workspace):
    for layers in ({"p": 1, "q": 2}, {"q": 2, "p": 1}):
        workspace.write(a=sh('echo "$1" > out/x', "{param.layers}", param={"layers": layers}))
        assert workspace.output(workspace.run(), "a.x") == json.dumps(layers) + "\n"
