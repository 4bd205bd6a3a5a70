"""The simulator finds no fault in the broker, and finds each one that is planted."""

import logging
import re
from typing import NamedTuple

import pytest

from headrace_broker.groups.coordinator import GroupCoordinator
from headrace_broker.metadata import portable
from headrace_broker.tiers.backlog import Backlog
from headrace_broker.tiers.slab import HotBlock
from headrace_broker.tiers.spill import Spill
from headrace_broker.tiers.storage import Storage
from tests.faults.simulator.devices import ModelDisk, ModelMemory, ModelMetadata
from tests.faults.simulator.world import World, first_failure

DAX, EMULATED, DISK = "hot on DAX", "hot, emulated", "disk"


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "headrace_broker")


def test_every_promise_survives_a_crash_at_any_step(fault_seed, tally):
    """An audit takes as long as twenty steps, so most seeds of a long run draw their steps."""
    exhaustive = fault_seed % 100 < 3
    world = World(fault_seed, share=1 if exhaustive else 0.05)
    world.run()
    tally(seeds=1, **{"cut at every step": exhaustive}, **world.tally)
    assert world.tally["power cuts"] + world.tally["kills"] >= 3


def test_so_it_does_while_segments_move_to_object_storage_and_back(fault_seed, tally):
    world = World(fault_seed, share=0.1, tiered=True)
    for _ in range(20):
        world.run(steps=300)
        if world.tally["evicted segments read"]:
            break
    tally(seeds=1, **world.tally)
    assert world.tally["evicted segments read"]


def test_a_floor_that_was_never_synced_leaves_no_aborted_record_visible():
    World(2676, share=0.05).run()


def test_a_floor_that_was_never_synced_deletes_nothing_before_it_is():
    World(1537, share=0.05).run()


def test_a_checkpoint_that_was_queued_behind_a_failed_sync_does_not_run():
    World(4047, share=0.05).run()


def test_a_tear_that_passes_for_a_flipped_bit_may_fence_producers_but_loses_nothing():
    World(5912, share=0.05).run()


def test_a_seed_decides_the_whole_run():
    def outcome():
        (world := World(7, share=0.05)).run()
        return world.tally, world.clock.now

    assert outcome() == outcome()


def without_sync_of(suffix):
    sync = ModelDisk.sync
    return ModelDisk, "sync", lambda disk, path: str(path).endswith(suffix) or sync(disk, path)


def flush_headers_only(now, flushed, position, size, flush=ModelMemory.flush_lines):
    if position < 1024:
        flush(now, flushed, position, size)


def sync_what_is_not_copied_yet(spill, max_syncs, advance=Spill._advance_checkpoint):
    spill._owed = spill._owed and {each: 1 for each in spill._owed if each.spilled_bytes}
    advance(spill, max_syncs)


async def nothing(*_):
    pass


class Planted(NamedTuple):
    mode: str
    change: tuple
    reason: str
    """A pattern for the message with which the simulator must catch the fault."""
    first_seed: int = 0
    """Where to begin the search, for a fault that few seeds meet."""


CUT_SHORT, MISSING = r"\.log is cut short .* within what was synced", r"\.log is missing"
LOST, DAMAGED = "lost promised offset|a promised commit is lost", "is damaged|has a stale record"
PLANTED = {
    "no sync of segments": Planted(DISK, without_sync_of(".log"), CUT_SHORT),
    "no sync of the journal": Planted(DISK, without_sync_of(".journal"), LOST),
    "no sync of a compacted file": Planted(DISK, without_sync_of(".draft"), CUT_SHORT),
    "no sync of the journal's name": Planted(DISK, without_sync_of("/journal"), LOST),
    "no sync of a segment's name": Planted(DISK, without_sync_of("-0"), MISSING),
    "no sync of a partition's name": Planted(DISK, without_sync_of("partitions"), MISSING),
    "no flush of data": Planted(
        DAX, (ModelMemory, "flush_lines", staticmethod(flush_headers_only)), DAMAGED
    ),
    "a stale block": Planted(
        DAX, (HotBlock, "clear", lambda block: setattr(block, "length", 0)), DAMAGED
    ),
    "an old journal over a compacted file": Planted(
        DISK, (Spill, "record_compacted", lambda *_: None), f"{MISSING}|{CUT_SHORT}|{DAMAGED}"
    ),
    "a journal dropped before it is copied": Planted(
        DISK, (Spill, "_advance_checkpoint", sync_what_is_not_copied_yet), CUT_SHORT
    ),
    "a commit before its data is synced": Planted(
        EMULATED,
        (Storage, "wait_until_durable", nothing),
        "a transaction (is torn|lacks its offsets)",
    ),
    "no rewind after a loss": Planted(
        EMULATED,
        (GroupCoordinator, "_within_log", lambda _, key, at: at),
        "a group would skip new records",
    ),
    "no new epoch after a loss": Planted(
        EMULATED, (ModelMetadata, "record_loss", lambda _: None), "consumers cannot tell of a loss"
    ),
    "no bound on what is unsynced": Planted(
        EMULATED, (Backlog, "admits", lambda *_: True), LOST, 10
    ),
    "a migration that forgets log starts": Planted(
        DISK,
        (portable, "import_topic_records", nothing),
        "deleted records are back|never written",
        9,
    ),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught_for_its_own_reason(monkeypatch, fault):
    mode, change, reason, first_seed = PLANTED[fault]
    monkeypatch.setattr(*change)
    worlds = (World(seed, mode=mode, share=0.1) for seed in range(first_seed, first_seed + 100))
    # In some runs a fault breaks another promise first.
    assert any(re.search(reason, first_failure([world])) for world in worlds)
