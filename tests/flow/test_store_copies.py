"""Copies of a store's folder share its migrated back end, and never delete each other's files."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.flow.desk import Desk, sh

STEP = sh("echo {param.n} > out/x", param={"n": 1})


@pytest.fixture(params=["folder", "s3"])
def count_files(request, desk):
    """Migrate the desk's store, make run 1 there, and give a way to count the back end's files."""
    desk.write(a=STEP)
    if request.param == "folder":
        desk.do("store", "migrate", volume := desk.folder / "volume")
        desk.run()
        return lambda: len(list(volume.glob("*/*/*")))
    desk.do("store", "migrate", *(s3 := request.getfixturevalue("s3")))
    desk.run()
    bucket = request.getfixturevalue("seaweed").store
    return lambda: len(bucket.list(s3[0].rpartition("/")[2]).collect())


def copy_of(desk, name="copy"):
    (folder := desk.folder / name).mkdir()
    copy = desk.enter_context(Desk(folder))
    shutil.copytree(desk.store_dir, copy.store_dir)
    copy.write(a=STEP)
    return copy


def clone_of(desk):
    """Return a copy that takes itself for the original, as a volume snapshot does."""
    clone = copy_of(desk)
    with closing(sqlite3.connect(clone.store_dir / "flow-index.db")) as db, db:
        db.execute("DELETE FROM settings WHERE name = 'identity'")
    return clone


def delete_and_collect(desk, *runs):
    for run in runs:
        desk.do("delete", run)
    desk.do("store", "gc")


@pytest.mark.parametrize("duplicate", [copy_of, clone_of])
def test_neither_copy_collects_what_the_other_made_or_still_uses(desk, count_files, duplicate):
    copy = duplicate(desk)
    desk.run("--set=a.n=2"), copy.run("--set=a.n=3")
    delete_and_collect(desk, 1), delete_and_collect(copy)
    assert desk.output({"id": 2}, "a.x") == "2\n"
    assert [copy.output({"id": id}, "a.x") for id in (1, 2)] == ["1\n", "3\n"]


def test_a_file_is_deleted_once_no_copy_needs_it(desk, count_files):
    first, second = copy_of(desk), copy_of(desk, "second")
    second.do("list")
    delete_and_collect(first, 1)
    assert desk.output({"id": 1}, "a.x") == "1\n"
    delete_and_collect(desk, 1)
    assert second.output({"id": 1}, "a.x") == "1\n"
    delete_and_collect(second, 1), delete_and_collect(desk)
    assert count_files() == 0


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_copy_that_migrates_away_leaves_the_others_files(desk, count_files, leaver):
    desks = [desk, copy_of(desk)]
    desks[1].do("list")
    assert desks[leaver].ask("store", "migrate", desks[leaver].store_dir)["files"] == 1
    assert [each.output({"id": 1}, "a.x") for each in desks] == ["1\n", "1\n"]


def test_copies_that_later_migrate_to_one_place_keep_apart(desk):
    desk.write(a=STEP)
    desk.run()
    desks = [desk, copy_of(desk)]
    for each in desks:
        each.do("store", "migrate", desk.folder / "volume")
    delete_and_collect(desk, 1)
    assert desks[1].output({"id": 1}, "a.x") == "1\n"


def test_a_restored_store_takes_over_once_told_that_it_is_the_only_copy(desk, count_files):
    restored = copy_of(desk)
    desk.run("--set=a.n=2")
    shutil.rmtree(desk.store_dir)
    assert restored.ask("store", "gc")["files"] == 0
    assert restored.ask("store", "gc", "--only-copy")["files"] == 1
    assert restored.output({"id": 1}, "a.x") == "1\n"
    delete_and_collect(restored, 1)
    assert count_files() == 0
