"""What the last release's brokers and client stored opens whole under today's code."""

import json
import shutil
from contextlib import ExitStack

import psutil
import pytest

from headrace_bench.harness.etcd import Etcd
from tests.faults.cluster.site import at_once
from tests.support.clusters import wipe_hot_tier
from tests.support.commands import eventually, succeeds
from tests.upkeep.formats import contents, trainer

pytestmark = pytest.mark.upgrade


@pytest.fixture(scope="module")
def users(release, tmp_path_factory):
    """A data folder that has nothing but users and ACLs."""
    with release.in_children():
        contents.add_users(folder := tmp_path_factory.mktemp("users"))
    return folder


@pytest.fixture
def start_all(kind, users, start, tmp_path):
    """Start every broker of one kind, on the same folders each time."""
    with ExitStack() as stack:
        places = [{"shards": 2, "hot_size": "16MiB"} if kind == "shards" else {}]
        if kind == "cluster":
            etcd = stack.enter_context(Etcd(tmp_path / "etcd"))
            places = [{"etcd": etcd.url, "node_id": node} for node in range(3)]
        for node in range(len(places)):
            shutil.copytree(users, tmp_path / f"{node}/data")

        def start_one(node):
            # With no timed sync, a killed broker leaves its records in the hot tier alone.
            return start(str(node), max_unsynced="off", **contents.SETTINGS, **places[node])

        def start_all():
            brokers = at_once(start_one, range(len(places)))
            eventually(
                lambda: is_serving(brokers[0].address, 2 if kind == "shards" else len(places))
            )
            return brokers

        yield start_all


def is_serving(address, count):
    with contents.AnyBroker(address) as wire:
        return len(wire.wires) == count


def stop(brokers):
    assert at_once(lambda broker: broker.stop(), brokers) == [0] * len(brokers)
    assert not [broker.log for broker in brokers if "Traceback" in broker.log]


def kill(brokers):
    for broker in brokers:
        (parent := psutil.Process(broker.process.pid)).suspend()  # Or it would restart its shards.
        for child in parent.children():
            child.kill()
            eventually(lambda child=child: child.status() == psutil.STATUS_ZOMBIE)
        broker.kill()


def verify(brokers, *, stopped_cleanly):
    for broker in brokers:
        found = json.loads(succeeds("verify", broker.data_dir, "--json"))
        assert (found["damage"], found["stopped_cleanly"]) == ([], stopped_cleanly)
        assert found["records"]


@pytest.mark.parametrize(
    ("kind", "end"),
    [
        *((kind, end) for kind in ("single", "shards", "cluster") for end in ("stopped", "killed")),
        ("single", "wiped"),
        ("single", "restored"),
    ],
)
def test_the_releases_folders_open_whole(kind, end, release, start_all, tmp_path):
    with release.in_children():
        brokers = start_all()
        saved = contents.fill(address := brokers[0].address)
        contents.write_last(address)
        writers = contents.Writers(address)
        if end in ("wiped", "restored"):  # A backup also syncs, so the wipe takes no record.
            contents.back_up(brokers[0], tmp_path / "backup.tar")
        (stop if end in ("stopped", "restored") else kill)(brokers)
    data_dir = brokers[0].data_dir
    assert [each["state"]["version"] for each in saved] == [1, 1], "not the release's client"
    assert (data_dir / "cluster.db").exists() == (kind == "shards"), "not the release's broker"
    if end == "wiped":
        wipe_hot_tier(brokers[0])
    elif end == "restored":
        shutil.rmtree(data_dir)
        succeeds("restore", tmp_path / "backup.tar", data_dir)
    verify(brokers, stopped_cleanly=end in ("stopped", "restored"))

    for check_writers in (writers.finish, writers.check):
        brokers = start_all()
        contents.check(address := brokers[-1].address)
        contents.check_streams(address, saved)
        check_writers(address, commits=end in ("stopped", "killed"))
        if end == "stopped" and check_writers == writers.check:
            with release.in_children():
                resumed = contents.train(trainer.resume, address, saved)
            assert resumed == [each["rest"] for each in saved]
        stop(brokers)
        verify(brokers, stopped_cleanly=True)
