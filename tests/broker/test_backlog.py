"""What is admitted while the disk is behind, and how producers are paced."""

import asyncio
from collections import Counter
from heapq import heappop, heappush

import pytest

from headrace.units import GIB, MIB
from headrace_broker.clock import use_clock
from headrace_broker.tiers.backlog import Backlog
from headrace_broker.tiers.pool import Backpressure
from headrace_broker.tiers.storage import StorageStalled
from tests.faults.simulator.clock import Clock
from tests.support.storage import CHUNK, fill


@pytest.fixture
def clock():
    with use_clock(clock := Clock()):
        yield clock


async def test_a_full_disk_refuses_writes_and_loses_none(storage):
    storage.disk.full = True
    channel = await fill(storage, 1, 5, 2)
    with pytest.raises(StorageStalled, match="No space left"):
        await storage.flush()
    with pytest.raises(Backpressure):
        channel.append(memoryview(b"more"))
    storage.disk.full = False
    recovered = asyncio.Event()
    storage.migrator.when_spilled(recovered.set)
    await recovered.wait()
    assert channel.path.read_bytes() == b"\5" * (2 * CHUNK)
    channel.append(memoryview(b"more"))


@pytest.mark.parametrize(("channels", "urgent_mib"), [(1, 16), (256, 32), (4096, 256)])
def test_a_round_of_many_channels_gathers_more_before_it_is_urgent(clock, channels, urgent_mib):
    backlog, count = Backlog(None, GIB), 0
    while not backlog.is_urgent.is_set():
        backlog.appended(count % channels, 0, MIB // 64)
        count += 1
    assert count == 64 * urgent_mib


def test_no_write_is_admitted_while_an_older_one_is_overdue(clock):
    def admits_at(now):
        clock.now = now
        return backlog.admits()

    backlog = Backlog(1.0, GIB)
    backlog.appended("a", 1, 1)
    backlog.begin_round()
    clock.now = 0.6
    backlog.appended("a", 2, 1)
    assert (admits_at(0.9), admits_at(1.0)) == (True, False)
    backlog.end_round()
    assert (admits_at(1.5), admits_at(1.6)) == (True, False)


def test_the_backlog_is_held_to_what_the_disk_can_sync_in_time(clock):
    backlog = Backlog(1.0, GIB)
    for _ in range(50):
        backlog.throttle.note_sync(10 * MIB, 1.0)
    backlog.appended("a", 5 * MIB, 5 * MIB)
    assert backlog.admits()
    backlog.appended("a", 10 * MIB, 5 * MIB)
    assert not backlog.admits()


def test_a_disk_that_has_not_been_measured_is_trusted_with_little(clock):
    backlog = Backlog(1.0, GIB)
    backlog.appended("a", 4 * MIB, 4 * MIB)
    assert not backlog.admits()


def test_a_long_backlog_is_spilled_oldest_first_and_each_callback_waits_for_its_bytes(clock):
    backlog, callback = Backlog(None, 64 * MIB), lambda: None
    for mib in range(1, 41):
        backlog.appended("ab"[mib % 2], mib, MIB)
    backlog.when_durable(callback)
    rounds = []
    while backlog.has_work.is_set():
        rounds.append(backlog.begin_round())
        backlog.end_round()
    assert [max(each.ends.values()) for each in rounds] == [16, 32, 40]
    assert [each.callbacks for each in rounds] == [[], [], [callback]]


def test_a_burst_that_the_disk_can_absorb_in_time_is_not_paced(clock):
    backlog = Backlog(1.0, GIB)
    backlog.throttle.note_sync(4 * MIB, 0.01)
    for mib in range(100):
        backlog.appended("a", mib, MIB)
        assert backlog.pause_s(MIB) == 0


@pytest.mark.parametrize("disk_mib_per_s", [100, 400, 2000])
@pytest.mark.parametrize("max_unsynced_s", [1.0, None])
def test_a_lasting_load_is_paced_evenly_and_never_refused(clock, disk_mib_per_s, max_unsynced_s):
    """Four producers could each write 1,000 MiB/s. The disk takes 25 ms for each slice."""
    backlog, slice_bytes = Backlog(max_unsynced_s, GIB), disk_mib_per_s * MIB // 40
    events, written, pauses_s, round = [(0.0, n) for n in range(5)], Counter(), [], None
    while clock.now < 12:
        clock.now, producer = heappop(events)
        is_settled = clock.now > 8
        if not producer:
            round = round or backlog.begin_round()
            size_bytes = min(slice_bytes, round.size_bytes)
            backlog.synced(size_bytes, elapsed_s=(wait_s := size_bytes / (disk_mib_per_s * MIB)))
            if not round.size_bytes:
                round = backlog.end_round()
        elif backlog.admits():
            backlog.appended(producer, 0, MIB)
            wait_s = backlog.pause_s(MIB)
            written[producer] += is_settled
            pauses_s += [wait_s] * is_settled
        else:
            assert not is_settled
            wait_s = 0.01
        heappush(events, (clock.now + max(wait_s, 0.001), producer))
    assert sum(written.values()) == pytest.approx(4 * disk_mib_per_s, rel=0.1)
    assert max(written.values()) <= 1.05 * min(written.values())
    assert max(pauses_s) <= 2 * 4 / disk_mib_per_s
