"""The simulator finds no fault in the broker, and finds each one that is planted."""

import logging

import pytest

from headrace_broker.errors import Refused, StartupError
from headrace_broker.groups.service import Groups
from headrace_broker.tiers.backlog import Backlog
from headrace_broker.tiers.block import Block
from headrace_broker.tiers.spill import Spill
from headrace_broker.tiers.storage import Storage
from tests.faults.simulator.devices import ModelDisk, ModelMemory, ModelMetadata
from tests.faults.simulator.world import World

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


def test_a_seed_decides_the_whole_run():
    def outcome():
        (world := World(7, share=0.05)).run()
        return world.tally, world.clock.now

    assert outcome() == outcome()


def without_sync_of(suffix):
    sync = ModelDisk.sync
    return ModelDisk, "sync", lambda disk, path: path.name.endswith(suffix) or sync(disk, path)


def flush_headers_only(now, flushed, position, size, flush=ModelMemory.flush_lines):
    if position < 128:
        flush(now, flushed, position, size)


def sync_what_is_not_copied_yet(spill, max_syncs, advance=Spill._advance_checkpoint):
    spill._owed = spill._owed and {each: 1 for each in spill._owed if each.spilled_bytes}
    advance(spill, max_syncs)


async def nothing(*_):
    pass


PLANTED = {
    "no sync of segments": (DISK, without_sync_of(".log")),
    "no sync of the journal": (DISK, without_sync_of(".journal")),
    "no sync of a compacted file": (DISK, without_sync_of(".draft")),
    "no sync of the journal's name": (DISK, without_sync_of("journal")),
    "no sync of a segment's name": (DISK, without_sync_of("-0")),
    "no sync of a partition's name": (DISK, without_sync_of("partitions")),
    "no flush of data": (DAX, (ModelMemory, "flush_lines", staticmethod(flush_headers_only))),
    "a stale block": (DAX, (Block, "clear", lambda block: setattr(block, "length", 0))),
    "an old journal over a compacted file": (DISK, (Spill, "supersede", lambda *_: None)),
    "a journal dropped before it is copied": (
        DISK,
        (Spill, "_advance_checkpoint", sync_what_is_not_copied_yet),
    ),
    "a commit before its data is synced": (EMULATED, (Storage, "make_safe", nothing)),
    "no rewind after a loss": (EMULATED, (Groups, "rewind_lost", nothing)),
    "no new epoch after a loss": (EMULATED, (ModelMetadata, "raise_leader_epochs", lambda *_: 0)),
    "no bound on what is unsynced": (EMULATED, (Backlog, "admits", lambda *_: True)),
}
FIRST_SEEDS = {"an old journal over a compacted file": 13, "no rewind after a loss": 11}
"""Where to begin the search for the faults that few seeds meet."""


@pytest.mark.parametrize("fault", PLANTED)
def test_it_catches(monkeypatch, fault):
    mode, change = PLANTED[fault]
    monkeypatch.setattr(*change)
    with pytest.raises((AssertionError, StartupError, ExceptionGroup)) as caught:  # noqa: PT012
        for seed in range(FIRST_SEEDS.get(fault, 0), 300):
            World(seed, mode=mode, share=0.1).run()
    error = caught.value
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    assert isinstance(error, AssertionError | StartupError | Refused)
