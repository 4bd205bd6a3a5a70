import pytest

from headrace_broker.errors import Refused, StartupError
from headrace_broker.tiers.block import Block
from tests.faults.model import ModelDisk, ModelMemory
from tests.faults.simulation import Simulation, shrink

MODES = {
    "hot on DAX": {"durability": "hot", "persistent": True},
    "hot on shared memory": {"durability": "hot", "persistent": False},
    "disk": {"durability": "disk", "persistent": False},
}


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch):
    shrink(monkeypatch)


@pytest.mark.parametrize("mode", MODES)
async def test_every_promised_record_survives_a_cut_at_every_step(mode, fault_seed):
    simulation = Simulation(fault_seed, **MODES[mode])
    await simulation.run()
    assert simulation.cuts > 200


async def test_the_simulation_catches_an_old_journal_laid_over_a_compacted_file(monkeypatch):
    monkeypatch.setattr("headrace_broker.tiers.spill.Spill.supersede", lambda *_: None)
    await _finds_a_fault("disk")


async def _finds_a_fault(mode):
    with pytest.raises((AssertionError, StartupError, Refused)):  # noqa: PT012
        for seed in range(5):
            await Simulation(seed, **MODES[mode]).run()


@pytest.mark.parametrize("skipped", [".log", ".journal", ".draft", "partitions", "journal", "-0"])
async def test_the_simulation_catches_a_missing_sync(monkeypatch, skipped):
    sync = ModelDisk.sync
    monkeypatch.setattr(
        ModelDisk, "sync", lambda disk, path: path.name.endswith(skipped) or sync(disk, path)
    )
    await _finds_a_fault("disk")


async def test_the_simulation_catches_a_missing_flush(monkeypatch):
    flush = ModelMemory.flush_lines

    def headers_only(now, flushed, position, size):
        if position < 128:
            flush(now, flushed, position, size)

    monkeypatch.setattr(ModelMemory, "flush_lines", staticmethod(headers_only))
    await _finds_a_fault("hot on DAX")


async def test_the_simulation_catches_a_block_recycled_with_its_old_length(monkeypatch):
    monkeypatch.setattr(Block, "clear", lambda block: setattr(block, "length", 0))
    await _finds_a_fault("hot on DAX")
