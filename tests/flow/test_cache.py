"""What runs again, and what does not."""

import json
import os
import signal

import pytest

from headrace_flow.store import shelves
from tests.flow.desk import finished, is_gone, ran, sh, statuses
from tests.support.commands import eventually


@pytest.fixture
def chain(desk):
    (desk.folder / "data.txt").write_text("1\n")
    (desk.folder / "a.sh").write_text("head -n $1 in/d.txt > out/x")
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
    desk.write(**steps)
    assert sorted(ran(desk.run())) == ["a", "apart", "b"]
    return steps


def test_only_what_depends_on_a_change_runs_again(desk, chain):
    assert set(statuses(desk.run("--set=b.m=1", "--set=a.n=1.0")).values()) == {"cached"}
    assert ran(desk.run("--set=b.m=2")) == ["b"]
    (desk.folder / "data.txt").write_text("2\n")
    assert ran(desk.run()) == ["a", "b"]
    (desk.folder / "data.txt").write_text("1\n")
    assert ran(desk.run()) == []
    desk.write(**chain | {"apart": chain["apart"] | {"env": {"SEED": "1"}}})
    assert ran(desk.run()) == ["apart"]


def test_a_step_that_gives_the_same_bytes_leaves_its_dependants_cached(desk, chain):
    assert ran(desk.run("--set=a.n=5")) == ["a"]
    (desk.folder / "a.sh").write_text("# A remark.\nhead -n $1 in/d.txt > out/x")
    assert ran(desk.run()) == ["a"]


def test_the_cache_is_shared_whatever_the_names_places_and_resources(desk, chain):
    (other := desk.folder / "other").mkdir()
    (other / "renamed.txt").write_text("1\n")
    (other / "a.sh").write_bytes((desk.folder / "a.sh").read_bytes())
    same = chain["a"] | {"in": {"d": "file:renamed.txt"}, "cpu": 1, "retries": 3, "timeout": "1h"}
    desk.write({"project": "theirs"}, other / "f.toml", same=same)
    step = desk.ask("run", other / "f.toml")["steps"]["same"]
    assert (step["status"], step["made_by"]) == ("cached", {"run": 1, "step": "a"})


def test_a_step_can_opt_out(desk):
    steps = {
        "a": sh("echo same > out/x", cache=False),
        "b": sh("cp in/i out/x", needs={"i": "a.x"}),
    }
    desk.write(**steps)
    desk.run()
    assert statuses(desk.run()) == {"a": "ran", "b": "cached"}
    desk.write(a=steps["a"] | {"cache": True})
    assert ran(desk.run()) == ["a"]
    assert len(desk.stored_files()) == 1


def test_a_large_file_is_read_once_and_again_when_it_changes_behind_its_time(desk, monkeypatch):
    read, digest_of = [], shelves.digest_of
    monkeypatch.setattr(shelves, "_SETTLED_NS", 0)
    monkeypatch.setattr(shelves, "digest_of", lambda path: read.append(path) or digest_of(path))
    (data := desk.folder / "data").write_bytes(bytes(2 << 20))
    desk.write(a=sh("cksum < in/d > out/x", needs={"d": "file:data"}))
    assert (ran(desk.run()), ran(desk.run()), read) == (["a"], [], [data])
    before = data.stat()
    data.write_bytes(b"1" * (2 << 20))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ran(desk.run()) == ["a"]


def waits_for_another(desk, id):
    runs = desk.ask("list")
    return len(runs) >= id and "making the same" in str(
        desk.ask("show", id)["steps"]["a"]["reason"]
    )


def test_two_runs_that_need_one_result_compute_it_once(desk):
    desk.write(a=desk.gated())
    first = desk.spawn_run()
    desk.started()
    second = desk.spawn_run()
    eventually(lambda: waits_for_another(desk, 2))
    desk.gate.touch()
    assert (statuses(finished(first)), statuses(finished(second))) == (
        {"a": "ran"},
        {"a": "cached"},
    )
    assert len(desk.started()) == 1


def test_runs_that_race_to_make_a_store_and_a_result_make_one_of_each(desk):
    desk.write(
        a=sh(f"echo 1 >> {desk.journal}; echo > out/x"),
        twin=sh(f"echo 1 >> {desk.journal}; echo > out/x"),
    )
    reports = [finished(each) for each in [desk.spawn_run() for _ in range(4)]]
    assert (sum(len(ran(each)) for each in reports), desk.started()) == (1, [1])


def test_a_killed_run_leaves_no_result_and_no_process_and_the_next_takes_over(desk):
    desk.write(a=desk.gated("echo whole >> out/x"))
    first = desk.spawn_run()
    [pid] = desk.started()
    second = desk.spawn_run()
    eventually(lambda: waits_for_another(desk, 2))
    first.send_signal(signal.SIGKILL)
    eventually(lambda: is_gone(pid))
    desk.started(2)
    assert desk.stored_files() == []
    desk.gate.touch()
    assert desk.output(report := finished(second), "a.x") == "whole\n"
    assert (statuses(report), desk.ask("show", 1)["status"]) == ({"a": "ran"}, "crashed")
    desk.do("store", "gc")
    assert not list((desk.store_dir / "work").iterdir())


def test_runs_of_one_store_share_the_machine(desk):
    desk.write(a=desk.gated("echo {param.n} > out/x", cpu=1, param={"n": 1}))
    first = desk.spawn_run("--processor=local:cpus=1")
    desk.started()
    second = desk.spawn_run("--processor=local:cpus=1", "--set=a.n=2")
    eventually(lambda: len(desk.ask("list")) == 2 and desk.ask("show", 2)["steps"]["a"]["reason"])
    assert len(desk.started()) == 1
    desk.gate.touch()
    assert ran(finished(first)) == ran(finished(second)) == ["a"]


@pytest.mark.parametrize("code", [".", "*"])
def test_neither_the_flows_file_nor_its_store_is_part_of_a_folder(desk, code):
    for n, expected in [(1, ["a", "b"]), (2, ["b"])]:
        desk.write(a=sh("true", out=[], code=[code]), b=sh("true", out=[], param={"n": n}))
        assert ran(desk.run()) == expected
    desk.write(a=sh("ls in/d > out/x", needs={"d": "file:."}))
    assert desk.output(desk.run(), "a.x").split() == ["flow.toml", "journal"]


def test_a_table_in_another_order_is_another_parameter(desk):
    for layers in ({"p": 1, "q": 2}, {"q": 2, "p": 1}):
        desk.write(a=sh('echo "$1" > out/x', "{param.layers}", param={"layers": layers}))
        assert desk.output(desk.run(), "a.x") == json.dumps(layers) + "\n"
