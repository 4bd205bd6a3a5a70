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
from headrace_flow.errors import StoreUnavailable
from headrace_flow.processors.local import Local
from headrace_flow.store import backends
from headrace_flow.store.collection import collect
from headrace_flow.store.index import now_ms
from tests.flow.desk import finished, ran, sh, statuses

DAY_MS = 86_400_000
PAIR = {
    "a": sh("echo a{param.n} > out/x; echo made", param={"n": 1}),
    "b": sh("cat in/i > out/x; echo b{param.n} >> out/x", needs={"i": "a.x"}, param={"n": 1}),
}


def collect_after(desk, days):
    with desk.store() as store:
        return collect(store.index, store.shelves, now_ms=now_ms() + days * DAY_MS).files


def test_contents_expire_unless_pinned_and_the_record_stays(desk):
    desk.write(**PAIR)
    desk.run(), desk.run("--set=a.n=2")
    desk.do("pin", 2)
    assert (collect_after(desk, 29), collect_after(desk, 31)) == (0, 2)
    assert [run["expired"] for run in desk.ask("list")] == [False, True]
    assert desk.ask("lineage", 1, "b")["steps"]["a"]["params"] == {"n": 1}
    assert (desk.log({"id": 1}, "a"), desk.log({"id": 2}, "a")) == ("", "made\n")
    for command in (("get", 1, "a.x", desk.folder / "x"), ("pin", 1)):
        with pytest.raises(headrace.Error, match="expired"):
            desk.do(*command)
    assert (ran(desk.run("--set=a.n=2")), ran(desk.run())) == ([], ["a", "b"])
    with pytest.raises(headrace.InvalidArgument, match="unpin it first"):
        desk.do("delete", 2)
    desk.do("unpin", 2)
    assert (collect_after(desk, 31), desk.stored_files()) == (4, [])


def test_a_step_a_flow_and_a_project_each_set_a_ttl(desk):
    desk.do("project", "set", "p", "--ttl=5d")
    desk.write({"project": "p"}, a=PAIR["a"] | {"ttl": "1d"}, b=PAIR["b"])
    desk.run()
    desk.write({"project": "p", "ttl": "9d"}, c=sh("echo c > out/x"))
    desk.run()
    assert [collect_after(desk, days) for days in (0, 2, 6, 10)] == [0, 1, 1, 1]


def test_a_result_lives_as_long_as_any_run_that_took_it(desk):
    desk.write({"ttl": "1d"}, **PAIR)
    desk.run()
    desk.write({"ttl": "9d"}, **PAIR)
    desk.run()
    assert (collect_after(desk, 2), ran(desk.run()), desk.log({"id": 1}, "a")) == (0, [], "made\n")


def test_a_quota_refuses_what_is_new_and_deletes_nothing(desk):
    desk.do("project", "set", "p", "--quota=2500")
    desk.write({"project": "p"}, a=sh("yes {param.n} | head -c 1000 > out/x", param={"n": 1}))
    desk.run(), desk.run("--set=a.n=2"), desk.run()
    refused = desk.run("--set=a.n=3", fails=True)["steps"]["a"]
    assert "project 'p' would keep 2.9 KiB, and its quota is 2.4 KiB" in refused["reason"]
    assert (len(desk.stored_files()), desk.ask("project", "list")[0]["size_bytes"]) == (2, 2000)
    desk.do("delete", 2)
    assert ran(desk.run("--set=a.n=3")) == ["a"]

    (desk.folder / "big").write_bytes(bytes(1000))
    desk.write({"project": "p"}, a=sh("true", out=[], needs={"i": "file:big"}))
    with pytest.raises(headrace.Error, match="its quota is"):
        desk.run()
    desk.do("project", "set", "p", "--ttl=1ms")
    assert ran(desk.run()) == ["a"]


def test_collection_takes_what_dead_writers_left_and_nothing_of_the_living(desk):
    desk.write({"ttl": "1ms"}, a=PAIR["a"], b=desk.gated(needs={"i": "a.x"}))
    running = desk.spawn_run()
    desk.started()
    with desk.store() as store:
        for writer in (store.index.holder.id, "dead"):
            backends.write(store.shelves.location, "0" * 64, [b"stray"], writer=writer)
        (foreign := desk.store_dir / "contents/00/notes.txt").touch()
        assert collect_after(desk, 99) == 1
    assert (collect_after(desk, 99), foreign.exists()) == (1, True)
    assert desk.output({"id": 1}, "a.x") == "a1\n"
    desk.gate.touch()
    assert ran(finished(running)) == ["a", "b"]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: path.write_text("a2\n")])
def test_a_damaged_file_is_never_served_and_is_made_again(desk, harm):
    desk.write(**PAIR)
    digest = desk.run()["steps"]["a"]["outputs"]["x"]["id"]
    harm(*(path for path in desk.stored_files() if digest in path.name))
    step = desk.run("--set=b.n=2", fails=True)["steps"]["b"]
    assert f"{digest[:12]}" in step["reason"]
    assert "the next run makes it again" in step["reason"]
    assert desk.output(report := desk.ask("resume", 2), "b.x") == "a1\nb2\n"
    assert ran(report) == ["a", "b"]


def test_a_pin_holds_what_another_run_has_made_again(desk):
    desk.write(a=PAIR["a"] | {"ttl": "1d"}, b=PAIR["b"])
    first = desk.run()
    collect_after(desk, 2)
    desk.do("pin", 1)
    os.unlink(*desk.stored_files())
    with pytest.raises(headrace.Error, match="is missing"):
        desk.output(first, "b.x")
    assert (ran(desk.run()), collect_after(desk, 99)) == (["a", "b"], 0)
    assert (desk.output(first, "a.x"), desk.output(first, "b.x")) == ("a1\n", "a1\nb1\n")


def test_a_volume_that_is_not_mounted_costs_nothing(desk):
    desk.write(**PAIR)
    desk.do("store", "migrate", volume := desk.folder / "volume")
    desk.run()
    volume.rename(away := desk.folder / "away")
    assert "is not on this host" in desk.run("--set=b.n=2", fails=True)["steps"]["b"]["reason"]
    away.rename(volume)
    assert statuses(desk.run("--set=b.n=2")) == {"a": "cached", "b": "ran"}


def test_a_store_can_be_moved_and_a_newer_one_is_refused(desk):
    desk.write(**PAIR)
    desk.run()
    desk.store_dir = shutil.move(desk.store_dir, desk.folder / "moved ?#")
    assert ran(desk.run("--set=b.n=2")) == ["b"]
    with closing(sqlite3.connect(f"{desk.store_dir}/flow-index.db")) as db:
        db.execute("PRAGMA user_version = 9")
    with pytest.raises(StoreUnavailable, match="format version 9"):
        desk.run()


def test_a_step_whose_input_moves_as_it_starts_is_not_to_blame(desk, monkeypatch):
    desk.write(**PAIR)
    desk.run()
    start = Local.start

    def migrating_first(*arguments):
        desk.spawn("store", "migrate", desk.folder / "new").wait()
        start(*arguments)

    monkeypatch.setattr(Local, "start", migrating_first)
    assert desk.output(desk.run("--set=b.n=2"), "b.x") == "a1\nb2\n"
    assert desk.stored_files() == []


def test_a_store_moves_to_s3_and_back_while_a_run_goes_on(desk, s3, seaweed):
    large = sh("seq 3000000 > out/x; : > out/empty", out=["x", "empty"])
    lines = sh("cat in/i in/e in/g | wc -l > out/x", needs={"i": "a.x", "e": "a.empty", "g": "b.x"})
    desk.write(a=large, b=desk.gated(needs={"e": "a.empty"}), c=lines)
    running = desk.spawn_run()
    desk.started()
    assert desk.ask("store", "migrate", *s3)["files"] == 2
    desk.gate.touch()
    assert desk.output(finished(running), "c.x").strip() == "3000001"
    [(url, held)] = desk.ask("store", "status")["locations"].items()
    assert (url.startswith(s3[0]), held["files"], desk.stored_files()) == (True, 4, [])
    assert SECRET_KEY.encode() not in b"".join(p.read_bytes() for p in desk.store_dir.glob("*.db*"))

    assert desk.ask("store", "migrate", desk.store_dir)["files"] == len(desk.stored_files()) == 4
    assert seaweed.store.list(s3[0].rpartition("/")[2]).collect() == []
    assert ran(desk.run()) == []


def test_s3_is_collected_and_a_bucket_that_does_not_work_is_never_chosen(desk, s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(StoreUnavailable, match="cannot use s3://") as refusal:
        desk.do("store", "migrate", f"{s3[0]}/x", *s3[1:])
    assert "wrong-secret" not in str(refusal.value)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StoreUnavailable, match="needs keys"):
        desk.do("store", "migrate", f"{s3[0]}/y", *s3[1:])
    assert desk.ask("store", "status")["location"] == str(desk.store_dir / "contents")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    desk.do("store", "migrate", *s3)
    desk.write(**PAIR)
    desk.run()
    assert (collect_after(desk, 0), collect_after(desk, 31)) == (0, 2)


def test_runs_collections_and_migrations_at_once_lose_nothing(desk):
    links = {
        f"s{n}": sh(f"cat in/i > out/x; echo {n} >> out/x", needs={"i": f"s{n - 1}.x"})
        for n in range(1, 30)
    }
    desk.write({"ttl": "1h"}, s0=sh("echo {param.n} > out/x", param={"n": 0}), **links)
    runs, turns = [desk.spawn_run(f"--set=s0.n={n % 2}") for n in range(3)], count()
    with ThreadPoolExecutor() as threads:
        endings = [threads.submit(finished, each) for each in runs]
        while not all(each.done() for each in endings):
            desk.do("store", "migrate", desk.folder / f"place{next(turns) % 3}")
            desk.do("store", "gc")
    for n, ending in enumerate(endings):
        assert desk.output(ending.result(), "s29.x").split() == [
            str(n % 2),
            *map(str, range(1, 30)),
        ]


def test_a_store_deletes_nothing_that_was_in_its_folder(desk):
    theirs = [desk.store_dir / name for name in ("work/thesis/draft", "holders/list")]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.touch()
    desk.write(**PAIR)
    desk.run(), desk.do("store", "gc")
    assert all(path.exists() for path in theirs)
