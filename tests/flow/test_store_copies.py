"""Copies of a store's folder share its migrated back end, and never delete each other's files."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.flow.workspace import Workspace, sh

STEP = sh("echo {param.n} > out/x", param={"n": 1})


@pytest.fixture(params=["folder", "s3"])
def count_files(request, workspace):
    """Migrate the store, make run 1 there, and give a way to count the back end's files."""
    workspace.write(a=STEP)
    if request.param == "folder":
        workspace.do("store", "migrate", volume := workspace.folder / "volume")
        workspace.run()
        return lambda: len(list(volume.glob("*/*/*")))
    workspace.do("store", "migrate", *(s3 := request.getfixturevalue("s3")))
    workspace.run()
    bucket = request.getfixturevalue("seaweed").store
    return lambda: len(bucket.list(s3[0].rpartition("/")[2]).collect())


def copy_of(workspace, name="copy"):
    (folder := workspace.folder / name).mkdir()
    copy = workspace.enter_context(Workspace(folder))
    shutil.copytree(workspace.store_dir, copy.store_dir)
    copy.write(a=STEP)
    return copy


def clone_of(workspace):
    """Return a copy that takes itself for the original, as a volume snapshot does."""
    clone = copy_of(workspace)
    with closing(sqlite3.connect(clone.store_dir / "flow-index.db")) as db, db:
        db.execute("DELETE FROM settings WHERE name = 'identity'")
    return clone


def delete_and_collect(workspace, *runs):
    for run in runs:
        workspace.do("delete", run)
    workspace.do("store", "gc")


@pytest.mark.parametrize("duplicate", [copy_of, clone_of])
def test_neither_copy_collects_what_the_other_made_or_still_uses(workspace, count_files, duplicate):
    copy = duplicate(workspace)
    workspace.run("--set=a.n=2"), copy.run("--set=a.n=3")
    delete_and_collect(workspace, 1), delete_and_collect(copy)
    assert workspace.output({"id": 2}, "a.x") == "2\n"
    assert [copy.output({"id": id}, "a.x") for id in (1, 2)] == ["1\n", "3\n"]


def test_a_file_is_deleted_once_no_copy_needs_it(workspace, count_files):
    first, second = copy_of(workspace), copy_of(workspace, "second")
    second.do("list")
    delete_and_collect(first, 1)
    assert workspace.output({"id": 1}, "a.x") == "1\n"
    delete_and_collect(workspace, 1)
    assert second.output({"id": 1}, "a.x") == "1\n"
    delete_and_collect(second, 1), delete_and_collect(workspace)
    assert count_files() == 0


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_copy_that_migrates_away_leaves_the_others_files(workspace, count_files, leaver):
    desks = [workspace, copy_of(workspace)]
    desks[1].do("list")
    assert desks[leaver].ask("store", "migrate", desks[leaver].store_dir)["files"] == 1
    assert [each.output({"id": 1}, "a.x") for each in desks] == ["1\n", "1\n"]


def test_copies_that_later_migrate_to_one_place_keep_apart(workspace):
    workspace.write(a=STEP)
    workspace.run()
    desks = [workspace, copy_of(workspace)]
    for each in desks:
        each.do("store", "migrate", workspace.folder / "volume")
    delete_and_collect(workspace, 1)
    assert desks[1].output({"id": 1}, "a.x") == "1\n"


def test_a_restored_store_takes_over_once_told_that_it_is_the_only_copy(workspace, count_files):
    restored = copy_of(workspace)
    workspace.run("--set=a.n=2")
    shutil.rmtree(workspace.store_dir)
    assert restored.ask("store", "gc")["files"] == 0
    assert restored.ask("store", "gc", "--only-copy")["files"] == 1
    assert restored.output({"id": 1}, "a.x") == "1\n"
    delete_and_collect(restored, 1)
    assert count_files() == 0
