"""A sample of each version of the store opens whole.

A sample is a store's `contents`, and its index as `sqlite3 flow-index.db .dump` prints it.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from headrace_flow.store.index import VERSION
from tests.flow.workspace import ran


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_sample_opens_whole_and_its_results_are_found(workspace, version):
    shutil.copytree(Path(__file__).with_name("formats") / str(version), workspace.store_dir)
    with closing(sqlite3.connect(workspace.store_dir / "flow-index.db")) as db:
        db.executescript((workspace.store_dir / "index.sql").read_text())
    assert workspace.ask("store", "gc")["files"] == 0
    report = workspace.ask("show", 1)
    assert (workspace.output(report, "b.x"), workspace.log(report, "a[n=1]")) == (
        "hello\n1\n",
        "made\n",
    )
    assert list(workspace.ask("lineage", workspace.folder / "got")["steps"]) == ["a[n=1]"]
    assert report["topics"]["empty"]["end_offsets"] == [0]
    assert list(workspace.ask("operation", "list")) == ["score@1"]
    assert workspace.ask("project", "list")[0]["quota_bytes"] == 2**30
    assert ran(workspace.ask("clone", 1, "--grid=a.n=1,2,3")) == ["a[n=3]"]
