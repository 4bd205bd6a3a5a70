"""What a store keeps, for how long, and where."""

import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import pytest

import headrace
from headrace_bench.harness.seaweed import SECRET_KEY
from headrace_flow.errors import FlowStoreUnavailable
from headrace_flow.processors.local import LocalProcessor
from headrace_flow.store import backends
from headrace_flow.store.collection import collect
from headrace_flow.store.index import now_ms
from tests.flow.workspace import finished, ran, sh, statuses

DAY_MS = 86_400_000
PAIR = {
    "a": sh("echo a{param.n} > out/x; echo made", param={"n": 1}),
    "b": sh("cat in/i > out/x; echo b{param.n} >> out/x", needs={"i": "a.x"}, param={"n": 1}),
}


def collect_after(workspace, days):
    with workspace.store() as store:
        return collect(store.index, store.blobs, now_ms=now_ms() + days * DAY_MS).files


def test_contents_expire_unless_pinned_and_the_record_stays(workspace):
    workspace.write(**PAIR)
    workspace.run(), workspace.run("--set=a.n=2")
    workspace.do("pin", 2)
    assert (collect_after(workspace, 29), collect_after(workspace, 31)) == (0, 2)
    assert [run["expired"] for run in workspace.ask("list")] == [False, True]
    assert workspace.ask("lineage", 1, "b")["steps"]["a"]["params"] == {"n": 1}
    assert (workspace.log({"id": 1}, "a"), workspace.log({"id": 2}, "a")) == ("", "made\n")
    for command in (("get", 1, "a.x", workspace.folder / "x"), ("pin", 1)):
        with pytest.raises(headrace.Error, match="expired"):
            workspace.do(*command)
    assert (ran(workspace.run("--set=a.n=2")), ran(workspace.run())) == ([], ["a", "b"])
    with pytest.raises(headrace.InvalidArgument, match="unpin it first"):
        workspace.do("delete", 2)
    workspace.do("unpin", 2)
    assert (collect_after(workspace, 31), workspace.stored_files()) == (4, [])


def test_a_step_a_flow_and_a_project_each_set_a_ttl(workspace):
    workspace.do("project", "set", "p", "--ttl=5d")
    workspace.write({"project": "p"}, a=PAIR["a"] | {"ttl": "1d"}, b=PAIR["b"])
    workspace.run()
    workspace.write({"project": "p", "ttl": "9d"}, c=sh("echo c > out/x"))
    workspace.run()
    assert [collect_after(workspace, days) for days in (0, 2, 6, 10)] == [0, 1, 1, 1]


def test_a_result_lives_as_long_as_any_run_that_took_it(workspace):
    workspace.write({"ttl": "1d"}, **PAIR)
    workspace.run()
    workspace.write({"ttl": "9d"}, **PAIR)
    workspace.run()
    assert (collect_after(workspace, 2), ran(workspace.run()), workspace.log({"id": 1}, "a")) == (
        0,
        [],
        "made\n",
    )


def test_a_quota_refuses_what_is_new_and_deletes_nothing(workspace):
    workspace.do("project", "set", "p", "--quota=2500")
    workspace.write({"project": "p"}, a=sh("yes {param.n} | head -c 1000 > out/x", param={"n": 1}))
    workspace.run(), workspace.run("--set=a.n=2"), workspace.run()
    refused = workspace.run("--set=a.n=3", fails=True)["steps"]["a"]
    assert "project 'p' would keep 2.9 KiB, and its quota is 2.4 KiB" in refused["reason"]
    assert (len(workspace.stored_files()), workspace.ask("project", "list")[0]["size_bytes"]) == (
        2,
        2000,
    )
    workspace.do("delete", 2)
    assert ran(workspace.run("--set=a.n=3")) == ["a"]

    (workspace.folder / "big").write_bytes(bytes(1000))
    workspace.write({"project": "p"}, a=sh("true", out=[], needs={"i": "file:big"}))
    with pytest.raises(headrace.Error, match="its quota is"):
        workspace.run()
    workspace.do("project", "set", "p", "--ttl=1ms")
    assert ran(workspace.run()) == ["a"]


def test_collection_takes_what_dead_writers_left_and_nothing_of_the_living(workspace):
    workspace.write({"ttl": "1ms"}, a=PAIR["a"], b=workspace.gated(needs={"i": "a.x"}))
    running = workspace.spawn_run()
    workspace.started()
    with workspace.store() as store:
        for writer in (store.index.holder.id, "dead"):
            backends.write(store.blobs.location, "0" * 64, [b"stray"], writer=writer)
        (foreign := workspace.store_dir / "contents/00/notes.txt").touch()
        assert collect_after(workspace, 99) == 1
    assert (collect_after(workspace, 99), foreign.exists()) == (1, True)
    assert workspace.output({"id": 1}, "a.x") == "a1\n"
    workspace.gate.touch()
    assert ran(finished(running)) == ["a", "b"]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: path.write_text("a2\n")])
def test_a_damaged_file_is_never_served_and_is_made_again(workspace, harm):
    workspace.write(**PAIR)
    digest = workspace.run()["steps"]["a"]["outputs"]["x"]["id"]
    harm(*(path for path in workspace.stored_files() if digest in path.name))
    step = workspace.run("--set=b.n=2", fails=True)["steps"]["b"]
    assert f"{digest[:12]}" in step["reason"]
    assert "the next run makes it again" in step["reason"]
    assert workspace.output(report := workspace.ask("resume", 2), "b.x") == "a1\nb2\n"
    assert ran(report) == ["a", "b"]


def test_a_pin_holds_what_another_run_has_made_again(workspace):
    workspace.write(a=PAIR["a"] | {"ttl": "1d"}, b=PAIR["b"])
    first = workspace.run()
    collect_after(workspace, 2)
    workspace.do("pin", 1)
    os.unlink(*workspace.stored_files())
    with pytest.raises(headrace.Error, match="is missing"):
        workspace.output(first, "b.x")
    assert (ran(workspace.run()), collect_after(workspace, 99)) == (["a", "b"], 0)
    assert (workspace.output(first, "a.x"), workspace.output(first, "b.x")) == ("a1\n", "a1\nb1\n")


def test_a_volume_that_is_not_mounted_costs_nothing(workspace):
    workspace.write(**PAIR)
    workspace.do("store", "migrate", volume := workspace.folder / "volume")
    workspace.run()
    volume.rename(away := workspace.folder / "away")
    assert "is not on this host" in workspace.run("--set=b.n=2", fails=True)["steps"]["b"]["reason"]
    away.rename(volume)
    assert statuses(workspace.run("--set=b.n=2")) == {"a": "cached", "b": "ran"}


def test_a_store_can_be_moved_and_a_newer_one_is_refused(workspace):
    workspace.write(**PAIR)
    workspace.run()
    workspace.store_dir = shutil.move(workspace.store_dir, workspace.folder / "moved ?#")
    assert ran(workspace.run("--set=b.n=2")) == ["b"]
    with closing(sqlite3.connect(f"{workspace.store_dir}/flow-index.db")) as db:
        db.execute("PRAGMA user_version = 9")
    with pytest.raises(FlowStoreUnavailable, match="format version 9"):
        workspace.run()


def test_a_step_whose_input_moves_as_it_starts_is_not_to_blame(workspace, monkeypatch):
    workspace.write(**PAIR)
    workspace.run()
    start = LocalProcessor.start

    def migrating_first(*arguments):
        workspace.spawn("store", "migrate", workspace.folder / "new").wait()
        start(*arguments)

    monkeypatch.setattr(LocalProcessor, "start", migrating_first)
    assert workspace.output(workspace.run("--set=b.n=2"), "b.x") == "a1\nb2\n"
    assert workspace.stored_files() == []


def test_a_store_moves_to_s3_and_back_while_a_run_goes_on(workspace, s3, seaweed):
    large = sh("seq 3000000 > out/x; : > out/empty", out=["x", "empty"])
    lines = sh("cat in/i in/e in/g | wc -l > out/x", needs={"i": "a.x", "e": "a.empty", "g": "b.x"})
    workspace.write(a=large, b=workspace.gated(needs={"e": "a.empty"}), c=lines)
    running = workspace.spawn_run()
    workspace.started()
    assert workspace.ask("store", "migrate", *s3)["files"] == 2
    workspace.gate.touch()
    assert workspace.output(finished(running), "c.x").strip() == "3000001"
    [(url, held)] = workspace.ask("store", "status")["locations"].items()
    assert (url.startswith(s3[0]), held["files"], workspace.stored_files()) == (True, 4, [])
    assert SECRET_KEY.encode() not in b"".join(
        p.read_bytes() for p in workspace.store_dir.glob("*.db*")
    )

    assert (
        workspace.ask("store", "migrate", workspace.store_dir)["files"]
        == len(workspace.stored_files())
        == 4
    )
    assert seaweed.store.list(s3[0].rpartition("/")[2]).collect() == []
    assert ran(workspace.run()) == []


def test_s3_is_collected_and_a_bucket_that_does_not_work_is_never_chosen(
    workspace, s3, monkeypatch
):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(FlowStoreUnavailable, match="cannot use s3://") as refusal:
        workspace.do("store", "migrate", f"{s3[0]}/x", *s3[1:])
    assert "wrong-secret" not in str(refusal.value)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(FlowStoreUnavailable, match="needs keys"):
        workspace.do("store", "migrate", f"{s3[0]}/y", *s3[1:])
    assert workspace.ask("store", "status")["location"] == str(workspace.store_dir / "contents")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    workspace.do("store", "migrate", *s3)
    workspace.write(**PAIR)
    workspace.run()
    assert (collect_after(workspace, 0), collect_after(workspace, 31)) == (0, 2)


def test_runs_collections_and_migrations_at_once_lose_nothing(workspace):
    links = {
        f"s{n}": sh(f"cat in/i > out/x; echo {n} >> out/x", needs={"i": f"s{n - 1}.x"})
        for n in range(1, 30)
    }
    workspace.write({"ttl": "1h"}, s0=sh("echo {param.n} > out/x", param={"n": 0}), **links)
    runs, turns = [workspace.spawn_run(f"--set=s0.n={n % 2}") for n in range(3)], count()
    with ThreadPoolExecutor() as threads:
        endings = [threads.submit(finished, each) for each in runs]
        while not all(each.done() for each in endings):
            workspace.do("store", "migrate", workspace.folder / f"place{next(turns) % 3}")
            workspace.do("store", "gc")
    for n, ending in enumerate(endings):
        assert workspace.output(ending.result(), "s29.x").split() == [
            str(n % 2),
            *map(str, range(1, 30)),
        ]


def test_a_store_deletes_nothing_that_was_in_its_folder(workspace):
    theirs = [workspace.store_dir / name for name in ("work/thesis/draft", "holders/list")]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.touch()
    workspace.write(**PAIR)
    workspace.run(), workspace.do("store", "gc")
    assert all(path.exists() for path in theirs)
