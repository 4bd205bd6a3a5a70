"""A single broker's folder keeps everything as its metadata moves from one store to another."""

import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest import mock

import pytest

import headrace
from headrace_bench.harness.etcd import Etcd
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.wire import WireConnection
from headrace_broker.errors import Code
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tools.verify.survey import survey_folder
from tests.support.access import log_in
from tests.support.commands import succeeds
from tests.upkeep.formats import contents
from tests.upkeep.formats.contents import PASSWORD, ROOT, SETTINGS

_KILLED = "killed before a commit"
# Counts the commits that change a file, over all connections.
_DIE_AT_COMMIT = f"""
import itertools, os, signal, sqlite3
connect, commits = sqlite3.connect, itertools.count(1)
def mortal(*arguments, **options):
    db, changes = connect(*arguments, **options), [0]
    def trace(statement):
        if statement == "COMMIT" and changes != [db.total_changes]:
            changes[0] = db.total_changes
            if next(commits) == {{number}}:
                print({_KILLED!r}, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
    db.set_trace_callback(trace)
    return db
sqlite3.connect = mortal
"""


class Original:
    """A stopped single broker's folder, and a copy of its `cluster.db` from before any topic."""

    def __init__(self, folder, hot_dir):
        self.data, self.older_store = folder / "data", folder / "older.db"
        settings = SETTINGS | {"hot_dir": hot_dir, "hot_size": "8MiB"}
        contents.add_users(self.data)
        assert Headrace(folder, **settings).stop() == 0
        shutil.copy(self.data / "cluster.db", self.older_store)
        with Headrace(folder, **settings) as broker:
            self.saved = contents.fill(broker.address)
            contents.write_last(broker.address)
            self.writers = contents.Writers(broker.address)

    def check(self, broker, *, has_links=True):
        """Check all the contents, stop the broker, and verify its folder."""
        with broker:
            contents.check(broker.address)
            contents.check_streams(broker.address, self.saved, has_links=has_links)
            self.writers.finish(broker.address)
        assert (broker.process.returncode, "Traceback" in broker.log) == (0, False), broker.log
        for shard in FolderLayout(broker.data_dir).shards():
            assert survey_folder(shard).damage == []


@pytest.fixture(scope="module")
def original(tmp_path_factory, hot_root):
    yield Original(folder := tmp_path_factory.mktemp("original"), hot_root)
    shutil.rmtree(folder)


@pytest.fixture
def data(original, tmp_path):
    return shutil.copytree(original.data, tmp_path / "broker/data")


def node_ids(broker):
    with contents.AnyBroker(broker.address) as wire:
        return sorted(each.node_id for each in wire.wires[0].metadata().brokers)


def test_a_folder_keeps_everything_under_another_node_id(original, data, start):
    broker = start(node_id=7, **SETTINGS)
    assert node_ids(broker) == [7]
    original.check(broker)


def test_a_folder_brings_everything_to_etcd(original, data, start, tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        original.check(start(etcd=etcd.url, **SETTINGS))
    assert FolderLayout(data).store_files() == []


def test_a_folder_keeps_everything_when_it_is_given_shards(original, data, start):
    broker = start(shards=2, hot_size="16MiB", **SETTINGS)
    assert node_ids(broker) == [0, 1]
    original.check(broker)


def test_a_folder_keeps_everything_when_its_users_are_edited(original, data, start):
    succeeds("user", "add", "bo", "--data-dir", data, input=PASSWORD)
    succeeds("user", "grant", "bo", "read", "--topic", "table", "--data-dir", data)
    broker, bo = start(**SETTINGS), headrace.Credentials("bo", PASSWORD)
    assert headrace.Admin(broker.address, credentials=bo).describe_topic("table")
    original.check(broker)


@pytest.mark.parametrize("fate", ["deleted", "older"])
def test_a_folder_rebuilds_its_store(original, data, start, fate):
    """No folder has a copy of followers' links, so they resume to the same rows in a new order."""
    lose_store(original, data, fate)
    original.check(start(**SETTINGS), has_links=False)


@pytest.mark.parametrize("fate", ["deleted", "older"])
def test_a_user_removed_from_a_stopped_folder_stays_removed(original, data, start, fate):
    succeeds("user", "remove", "ada", "--data-dir", data)
    lose_store(original, data, fate)
    require_no_ada(start(**SETTINGS))


def test_a_store_from_before_a_change_of_node_id_is_rebuilt_too(original, data, start):
    assert start(node_id=7, **SETTINGS).stop() == 0
    succeeds("user", "remove", "ada", "--data-dir", data)
    lose_store(original, data, "older")
    require_no_ada(start(node_id=7, **SETTINGS))


def lose_store(original, data, fate):
    (data / "cluster.db").unlink()
    if fate == "older":
        shutil.copy(original.older_store, data / "cluster.db")


def require_no_ada(broker):
    assert headrace.Admin(broker.address, credentials=ROOT).describe_topic("plain")
    with WireConnection(broker.address) as wire:
        assert log_in(wire, "ada", PASSWORD).error_code == Code.SASL_AUTHENTICATION_FAILED


def test_a_released_folder_opens_whole_wherever_its_first_start_is_killed(start, tmp_path):
    sample, folder = Path(__file__).with_name("formats") / "2/data", tmp_path / "broker"
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    for number in count(1):
        shutil.rmtree(folder, ignore_errors=True)
        layout = FolderLayout(shutil.copytree(sample, folder / "data"))
        (tmp_path / "sitecustomize.py").write_text(_DIE_AT_COMMIT.format(number=number))
        with mock.patch.dict(os.environ, PYTHONPATH=path), suppress(headrace.Error):
            if start(**SETTINGS).stop() == 0:
                break
        assert _KILLED in (folder / "headrace.log").read_text()
        assert survey_folder(layout).damage == [], number
        with start(**SETTINGS) as broker:
            contents.check(broker.address)
    assert number > 10, "the commits are not being counted"
