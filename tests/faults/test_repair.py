"""A repair gives every transaction its true end or none, and may be cut short at any step."""

import errno
import logging
import os
import random
from contextlib import suppress

import pytest

from headrace_broker.errors import StartupError
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tools.verify.disks import SalvagingDisk
from tests.support.folders import LAYOUT, Writer

RUBBISH = b"\xa5" * 78
"""As long as a marker."""


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "headrace_broker")


def with_a_lost_marker(*, first, second, indexed):
    writer = Writer()
    writer.write(b"first", producer=1)
    writer.end(1, commit=first)
    writer.write(b"plain")
    writer.roll()
    if second is not None:
        writer.write(b"second", producer=1)
        writer.end(1, commit=second)
    writer.write(b"last")
    folder = writer.stop()
    path = folder.named(".log")[0]
    folder.put(path, folder.read(path).replace(writer.batches[1][2], RUBBISH))
    for path in [] if indexed else folder.named(".index"):
        folder.disk.remove(path)
    for path in [*folder.files(), LAYOUT.partition(*folder.metadata.partitions()[0])]:
        folder.disk.sync(path)
    return folder


def committed(folder):
    served = folder.serve()
    assert not served.refused
    return [served.values[place] for place in sorted(served.committed)]


@pytest.mark.parametrize("second", [True, False, None])
@pytest.mark.parametrize("first", [True, False])
def test_a_lost_marker_is_written_again_from_the_index(first, second):
    folder = with_a_lost_marker(first=first, second=second, indexed=True)
    folder.repair()
    expected = [b"first"] * first + [b"plain"] + [b"second"] * bool(second) + [b"last"]
    assert committed(folder) == expected
    for path in folder.named(".index"):
        folder.disk.remove(path)
    assert committed(folder) == expected


@pytest.mark.parametrize("started", [True, False])
@pytest.mark.parametrize("first", [True, False])
def test_a_transaction_whose_end_nothing_knows_is_aborted(first, started):
    folder = with_a_lost_marker(first=first, second=True, indexed=False)
    if started:
        with pytest.raises(StartupError, match=r"0\.log: .* `headrace verify --repair`"):
            folder.open()
    [finding] = folder.verify().damage
    assert "1 transaction(s) that may end here count as aborted" in finding.problem
    folder.repair()
    assert committed(folder) == [b"plain", b"second", b"last"]


@pytest.mark.parametrize("indexed", [True, False])
def test_a_repair_that_loses_power_at_any_step_can_be_run_again(indexed, request, tally):
    rng, cuts = random.Random(0), []
    keeps = [0, 1, *[0.5] * min(request.config.getoption("--seeds") // 3, 30)]
    folder = with_a_lost_marker(first=False, second=True, indexed=indexed)
    last = folder.named(".log")[-1]
    folder.flip(last, 8 * len(folder.read(last)) - 20)
    folder.disk.on_step = lambda: cuts.extend(
        folder.copy(folder.disk.after_power_cut(rng, keep)) for keep in keeps
    )
    folder.repair()
    for cut in cuts:
        cut.repair()
        assert committed(cut) == [b"plain", b"second", b"last"]
        assert cut.verify().damage == []
        assert RUBBISH in cut.files(LAYOUT.removed).values()
    tally(**{"power cuts": len(cuts)})


def two_transactions(writer):
    writer.write(b"aborted", producer=1)
    writer.end(1, commit=False)
    writer.write(b"committed", producer=1)
    writer.end(1, commit=True)
    return writer


@pytest.mark.parametrize("place", ["a journal entry", "a hot block's label", "a marker"])
def test_mending_a_flip_may_lose_power_at_any_step_and_never_exposes_an_abort(place, tally):
    rng, cuts, writer = random.Random(0), [], two_transactions(Writer())
    if place == "a journal entry":
        writer.spill()
        folder = writer.cut_power(rng)
        [path] = folder.named(".journal")
    else:
        writer.roll()  # So that a recovery could write an index, which would hide the marker.
        writer.write(b"plain")
        folder = writer.kill()
        [path] = (each for each in folder.named(".slab") if b"aborted" in folder.read(each))
    truth, marker_at = committed(folder), folder.read(path).index(writer.batches[1][2])
    folder.flip(path, 8 * (10 if place == "a hot block's label" else marker_at + 70))
    folder.disk.on_step = lambda: cuts.extend(
        folder.copy(folder.disk.after_power_cut(rng, keep)) for keep in (0, 0.5, 1)
    )
    folder.repair()
    for cut in cuts:
        with suppress(StartupError):
            assert committed(cut) == truth
        cut.repair()
        assert (committed(cut), cut.verify().damage, cut.has_recorded_loss) == (truth, [], False)
    assert b"committed" in truth
    tally(**{"power cuts": len(cuts)})


def test_a_flipped_marker_does_not_mislead_the_repair_of_a_gap_before_it():
    writer = Writer()
    writer.write(b"aborted", producer=1)
    writer.write(b"lost")
    writer.write(b"lost too")
    writer.roll()
    folder = two_transactions(writer).stop()
    first, last = folder.named(".log")
    lost = writer.batches[1][2] + writer.batches[2][2]
    folder.put(first, folder.read(first).replace(lost, b"\xa5" * len(lost)))
    folder.flip(last, 8 * (folder.read(last).index(writer.batches[4][2]) + 70))
    folder.disk.remove(last.with_suffix(".index"))
    folder.repair()
    assert committed(folder) == [b"committed"]


def test_a_bad_sector_costs_only_its_page(tmp_path, monkeypatch):
    data, read = os.urandom(20_000), LocalDisk.read
    (tmp_path / "file").write_bytes(data)

    def failing(disk, path, position, size_bytes):
        if position <= 9000 < position + size_bytes:
            raise OSError(errno.EIO, "Input/output error")
        return read(disk, path, position, size_bytes)

    monkeypatch.setattr(LocalDisk, "read", failing)
    salvaged = SalvagingDisk().read(tmp_path / "file", 100, 1 << 20)
    assert salvaged == data[100:8192] + bytes(4096) + data[12288:]
