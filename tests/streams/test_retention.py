"""Snapshots beside retention, on a single broker and on a cluster."""

import gc
import json
import shutil
from contextlib import ExitStack
from itertools import chain, islice

import pytest

import headrace
from headrace_bench.harness.cluster import HeadraceCluster
from headrace_bench.harness.headrace import Headrace
from headrace_flow.engine.topics import Topics
from tests.support.commands import eventually, succeeds
from tests.support.tables import ids_of, numbered, publish, read_table

ROWS = 1000
"""In a block, which is 16 kB and a segment of its own."""
TIGHT = {"segment.bytes": 1024, "retention.bytes": 40_000}
KEPT = 3
"""The blocks that this retention leaves."""


@pytest.fixture(scope="module", params=["single", "cluster"])
def service(request, tmp_path_factory, hot_root):
    folder = tmp_path_factory.mktemp(request.param)
    settings = {"hot_dir": hot_root / folder.name, "hot_size": "16MiB"}
    settings |= {"retention_check_interval": "50ms", "stream_hold_time": "3s"}
    with ExitStack() as stack:
        for each in (folder, settings["hot_dir"]):
            stack.callback(shutil.rmtree, each, ignore_errors=True)
        if request.param == "single":
            brokers = [service := stack.enter_context(Headrace(folder, **settings))]
        else:
            service = stack.enter_context(HeadraceCluster(folder, 2, **settings))
            brokers = service.brokers.values()
        yield service
        assert not [each.log for each in brokers if "Traceback" in each.log]


class Blocks:
    """A topic with a tight retention, in which block n has the ids from n * ROWS."""

    def __init__(self, service, name, config=TIGHT):
        self.service, self.name, self.count = service, name, 0
        self.admin = headrace.Admin(service.address)
        self.admin.create_topic(name, config=config)

    def add(self, count):
        numbers = range(self.count, self.count + count)
        publish(self.service, self.name, *(numbered(ROWS, n * ROWS) for n in numbers))
        self.count += count

    def start(self):
        return self.admin.describe_topic(self.name).partitions[0].start_offset

    def wait_for_start(self, offset):
        eventually(lambda: self.start() >= offset, timeout_s=15)
        assert self.start() == offset

    def follow(self, **options):
        options = {"batch_size": ROWS, "follow": True, "snapshot": "job"} | options
        return headrace.Stream(self.service.address, self.name, **options)

    def wait_for_retention(self):
        """Wait until retention has run, by watching it cut a topic that nothing holds."""
        canary = Blocks(self.service, f"{self.name}-{len(self.admin.list_topics())}")
        canary.add(KEPT + 1)
        canary.wait_for_start(1)


@pytest.fixture
def blocks(service, topic):
    return Blocks(service, topic)


def firsts(batches):
    """Return the block that each batch starts in."""
    return [ids[0] // ROWS for ids in ids_of(batches)]


def test_a_daily_flow_does_not_keep_its_topic_for_ever(blocks):
    flows, yesterday = Topics(blocks.service.address), None
    for _ in range(3):
        blocks.add(5)
        blocks.wait_for_retention()
        today = flows.take(blocks.name)
        assert today.snapshot.starts == (blocks.count - KEPT,)
        if yesterday:
            rows = read_table(blocks.service, blocks.name, snapshot=yesterday.name)
            assert rows.num_rows == KEPT * ROWS
            blocks.admin.drop_snapshot(blocks.name, yesterday.name)  # As when it expires.
        blocks.wait_for_start(blocks.count - KEPT)
        yesterday = today


def test_a_jobs_hold_moves_with_its_slowest_rank(blocks):
    blocks.add(1)
    half = {"batch_size": ROWS // 2, "world_size": 2, "idle_timeout": 0}
    with blocks.follow(rank=0, **half) as fast:
        blocks.add(9)
        assert len(list(fast)) == 10
        blocks.wait_for_retention()
        assert blocks.start() == 0, "the other rank has yet to open"
        with blocks.follow(rank=1, **half) as slow:
            batches = iter(slow)
            assert len(list(islice(batches, 2))) == 2
            blocks.wait_for_start(1)
            assert len(list(batches)) == 8
            blocks.wait_for_start(10 - KEPT)


def test_a_job_keeps_what_its_last_checkpoint_needs_and_no_more(blocks):
    with blocks.follow(idle_timeout=0) as stream:
        for _ in range(2):
            blocks.add(4)
            assert len(list(stream)) == 4
            state = json.loads(json.dumps(stream.state_dict()))
        blocks.add(6)
        assert len(list(stream)) == 6
        blocks.wait_for_start(8)
    blocks.add(2)
    blocks.wait_for_retention()
    assert blocks.start() == 8
    with blocks.follow(idle_timeout=0) as resumed:
        resumed.load_state_dict(state)
        assert firsts(resumed) == list(range(8, 16))


def test_a_job_that_has_moved_on_needs_its_state(blocks):
    blocks.add(1)
    with blocks.follow(idle_timeout=0) as stream:
        blocks.add(5)
        assert firsts(stream) == list(range(6))
        state = stream.state_dict()
    blocks.wait_for_start(6 - KEPT)
    blocks.add(1)
    with blocks.follow(idle_timeout=0) as again:
        with pytest.raises(headrace.SnapshotUnavailable, match="load the job's state"):
            list(again)
        again.load_state_dict(state)
        assert firsts(again) == [6]


@pytest.mark.parametrize("pinned", [False, True])
def test_following_does_not_move_a_name_that_others_need(blocks, pinned):
    blocks.add(1)
    with blocks.follow(idle_timeout=0) as stream:
        blocks.admin.create_snapshot(blocks.name, "job", pinned=pinned)
        blocks.add(6)
        assert len(list(stream)) == 7
    blocks.wait_for_retention()
    assert read_table(blocks.service, blocks.name, snapshot="job") == numbered(ROWS)


def test_a_follower_whose_filter_keeps_nothing_moves_too(blocks):
    blocks.add(1)
    with blocks.follow(idle_timeout=0, filters=[("id", "<", 10)]) as stream:
        blocks.add(6)
        assert ids_of(stream) == [list(range(10))]
        blocks.wait_for_start(7 - KEPT)


@pytest.mark.parametrize("name", [None, "job"])
def test_workers_follow_on_without_their_main_process_holding_the_start(blocks, torch, name):
    blocks.add(1)
    with blocks.follow(snapshot=name, idle_timeout=0.2) as stream:
        loader = torch.utils.data.DataLoader(stream, None, num_workers=2, persistent_workers=True)
        blocks.add(7)
        gc.collect()  # A worker would crash if it collected an earlier test's librdkafka client.
        assert sorted(chain(*ids_of(loader))) == list(range(8 * ROWS))
        blocks.wait_for_start(8 - KEPT)


def test_all_holds_are_listed_with_the_bytes_that_each_keeps(blocks):
    blocks.add(1)
    blocks.admin.create_snapshot(blocks.name, "first", pinned=True)
    blocks.add(5)
    blocks.wait_for_retention()
    at = ("--broker", blocks.service.address)
    with headrace.Stream(blocks.service.address, blocks.name, batch_size=ROWS):
        blocks.add(1)
        blocks.wait_for_retention()
        listed = json.loads(succeeds("snapshot", "list", "--json", *at))
        table = succeeds("snapshot", "list", *at)
    block_bytes = blocks.admin.describe_topic(blocks.name).size_bytes / 7
    assert [
        (h["kind"], h["name"], h["held_bytes"] / block_bytes, h["expired_bytes"] / block_bytes)
        for h in listed
        if h["topic"] == blocks.name
    ] == [("snapshot", "first", 7, 4), ("stream", None, 4, 1)]
    [line] = [each for each in table.splitlines() if blocks.name in each and "first" in each]
    assert "pinned snapshot" in line
    assert line.count("KiB") == 2


def test_a_hold_outlasts_a_kill_straight_after_its_stream_opened(start):
    broker = start(retention_check_interval="1h")
    blocks = Blocks(broker, "t", {"segment.bytes": 1024})
    blocks.add(6)
    with headrace.Stream(broker.address, "t", batch_size=ROWS) as stream:
        blocks.admin.alter_topic("t", config=TIGHT)
        broker.kill()
        blocks.service = broker = start(port=broker.port, retention_check_interval="20ms")
        blocks.admin = headrace.Admin(broker.address)
        blocks.wait_for_retention()
        assert firsts(stream) == list(range(6))
