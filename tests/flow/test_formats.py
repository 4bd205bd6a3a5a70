"""A sample of each version of the store opens whole.

A sample is a store's `contents`, and its index as `sqlite3 flow-index.db .dump` prints it.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from headrace_flow.store.index import VERSION
from tests.flow.workspace import ran, statuses

SAMPLES = Path(__file__).parents[1] / "upkeep/formats/flows"


def unpack_sample(workspace, version, changes=""):
    shutil.copytree(SAMPLES / str(version), workspace.store_dir)
    with closing(sqlite3.connect(workspace.store_dir / "flow-index.db")) as db:
        db.executescript((workspace.store_dir / "index.sql").read_text() + changes)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_sample_opens_whole_and_its_results_are_found(workspace, version):
    unpack_sample(workspace, version)
    assert workspace.ask("store", "gc")["files"] == 0
    report = workspace.ask("show", 1)
    assert (workspace.output(report, "b.x"), workspace.log(report, "a[n=1]")) == (
        "hello\n1\n",
        "made\n",
    )
    assert list(workspace.ask("lineage", workspace.folder / "got")["steps"]) == ["a[n=1]"]
    assert report["topics"]["empty"]["end_offsets"] == [0]
    assert report["topics"]["empty"]["rows"] is None
    assert list(workspace.ask("operation", "list")) == ["score@1"]
    assert workspace.ask("project", "list")[0]["quota_bytes"] == 2**30
    assert ran(workspace.ask("clone", 1, "--grid=a.n=1,2,3")) == ["a[n=3]"]


def test_version_1_has_its_cancelled_steps_told_from_its_failed_ones(workspace):
    changes = """
        UPDATE steps SET status = 'failed' WHERE name IN ('b', 'rows');
        UPDATE steps SET record = '{"status":"failed","reason":"the run was cancelled"}'
            WHERE name = 'b';
        UPDATE steps SET record = '{"status":"failed","reason":"it ended with code 1"}'
            WHERE name = 'rows';"""
    unpack_sample(workspace, 1, changes)
    report = workspace.ask("show", 1)
    assert (statuses(report)["b"], statuses(report)["rows"]) == ("cancelled", "failed")
    assert report["counts"] == {"cancelled": 1, "failed": 1, "ran": 2}


def test_version_2_keeps_curves_and_the_outputs_of_a_deleted_original(workspace):
    unpack_sample(workspace, 2)
    assert workspace.ask("show", 3)["verdict"]["result"] == "same"
    with workspace.store() as store:
        assert store.curves.read(3, "a", "loss").points == [(1, 4), (2, 1)]
