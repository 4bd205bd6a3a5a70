"""Any one flipped bit is never served, costs at most its own batch, is found, and is mended.

Every 37th bit is tried by default, and every bit from `--seeds 60` up.
"""

import logging
import random

import pytest

from headrace_broker.tools.verify.findings import RepairAction
from tests.support.folders import Writer


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "headrace_broker")


def written(*, spill):
    writer = Writer()
    writer.write(b"a", b"b")
    writer.write(b"aborted", producer=7)
    writer.end(7, commit=False)
    if spill:
        writer.spill()
    writer.write(b"committed", producer=7)
    writer.end(7, commit=True)
    writer.write(b"x", b"y", b"z")
    if spill:
        writer.spill()
    return writer


def sealed(*, indexed):
    writer = written(spill=True)
    writer.roll()
    writer.write(b"later")
    folder = writer.stop()
    return writer, folder if indexed else without_indexes(folder), ".log"


def active(*, indexed):
    folder = (writer := written(spill=True)).stop()
    return writer, folder if indexed else without_indexes(folder), ".log"


def without_indexes(folder):
    for path in folder.named(".index"):
        folder.disk.remove(path)
    return folder


def after(end, suffix, *, spill=True):
    return (writer := written(spill=spill)), end(writer), suffix


CASES = {
    "a sealed segment": lambda: sealed(indexed=True),
    "a sealed segment with no index": lambda: sealed(indexed=False),
    "the last segment": lambda: active(indexed=True),
    "the last segment with no index": lambda: active(indexed=False),
    "an index": lambda: after(Writer.stop, ".index"),
    "a hot block": lambda: after(Writer.kill, ".block", spill=False),
    "the journal after a stop": lambda: after(Writer.stop, ".journal"),
    "the journal after a kill": lambda: after(Writer.kill, ".journal"),
    "the journal as the only copy": lambda: after(lambda w: w.cut_power(random), ".journal"),
}


def meaningful(path, data):
    """Return the positions of the bytes that are ever read, which leaves out most padding."""
    if path.suffix == ".journal":
        return range(min(len(data), len(data.rstrip(b"\0")) + 60))
    if path.suffix != ".block":
        return range(len(data))
    return [*range(48), *range(64, 72), *range(4096, len(data) - 15)]


@pytest.mark.parametrize("case", CASES)
def test_a_flipped_bit_costs_at_most_its_batch_until_it_is_repaired(case, request, tally):
    writer, folder, suffix = CASES[case]()
    truth, path = folder.serve(), folder.named(suffix)[0]
    assert {truth.values[at] for at in truth.values.keys() - truth.committed} == {b"aborted"}
    data = folder.read(path)
    bits = [8 * at + bit for at in meaningful(path, data) for bit in range(8)]
    bits = bits[:: max(1, 111 // request.config.getoption("--seeds"))]
    for bit in bits:
        (harmed := folder.copy()).flip(path, bit)
        hit = {
            (index, offset)
            for index, offsets, batch in writer.batches
            if batch in data and 0 <= bit // 8 - data.index(batch) < len(batch)
            for offset in offsets
        }
        served = harmed.serve()
        assert served.refused <= hit, bit
        assert served.values == {k: v for k, v in truth.values.items() if k not in served.refused}
        assert served.committed <= truth.committed, bit

        before = harmed.files()
        damage = harmed.verify().damage
        assert harmed.files() == before
        assert damage or is_benign(path, data, bit), bit
        assert all(finding.remedy is RepairAction.MEND for finding in damage), bit
        harmed.repair()
        assert (harmed.serve(), harmed.verify().damage) == (truth, []), bit
    tally(flips=len(bits))


def is_benign(path, data, bit):
    """An index whose version has fallen is only out of date, and a journal's zeros say nothing."""
    if path.suffix == ".journal":
        return bit // 8 >= len(data.rstrip(b"\0"))
    return path.suffix == ".index" and bit // 8 == 4 and data[4] >> bit % 8 & 1
