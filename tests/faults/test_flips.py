"""A flipped bit costs at most its batch or stops a start, and `verify` finds it and mends it.

Every 37th bit is tried by default, and every bit from `--seeds 60` up.
"""

import logging
import random
import re
from itertools import product
from pathlib import Path

import pytest

import headrace_broker
from headrace.records.batch import HEADER_BYTES, TRANSACTIONAL_BIT, read_header
from headrace_broker.errors import StartupError
from headrace_broker.log import index_file, remote_metadata
from headrace_broker.tiers.bucket import Upload
from headrace_broker.tiers.journal import Journal
from headrace_broker.tools.verify.findings import RepairAction
from tests.faults.simulator.devices import SECTOR_BYTES
from tests.support.folders import HOT, LAYOUT, Writer

SPARSE = b"first" + bytes(3 * SECTOR_BYTES) + b"last"
"""A value that leaves blank sectors in the journal, as a torn write does."""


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
    "a hot block": lambda: after(Writer.kill, ".slab", spill=False),
    "the journal after a stop": lambda: after(Writer.stop, ".journal"),
    "the journal after a kill": lambda: after(Writer.kill, ".journal"),
    "the journal as the only copy": lambda: after(lambda w: w.cut_power(random), ".journal"),
}


def meaningful(path, data):
    """Return the positions of the bytes that are ever read, which leaves out most padding."""
    if path.suffix == ".journal":
        return range(min(len(data), len(data.rstrip(b"\0")) + 60))
    if path.suffix != ".slab":
        return range(len(data))
    data_start = data.index(b"\2", 8320) - 16  # The first batch, by its magic byte.
    return [*range(48), *range(64, 72), *range(data_start, len(data) - 15)]


def evidence(folder):
    return folder.files(LAYOUT.journal) | folder.files(HOT)


def refusal(folder):
    """Start on the folder itself, and return the one line with which that is refused."""
    before = evidence(folder)
    with pytest.raises(StartupError, match=r"\A.*; run `headrace verify --repair`\Z") as caught:
        folder.open()
    assert evidence(folder) == before
    assert not folder.has_recorded_loss
    return str(caught.value)


@pytest.mark.parametrize("case", CASES)
def test_a_flipped_bit_costs_at_most_its_batch_or_stops_a_start_until_repaired(
    case, request, tally
):
    writer, folder, suffix = CASES[case]()
    truth, path = folder.serve(), folder.named(suffix)[0]
    assert {truth.values[at] for at in truth.values.keys() - truth.committed} == {b"aborted"}
    data = folder.read(path)
    bits = [8 * at + bit for at in meaningful(path, data) for bit in range(8)]
    bits = bits[:: max(1, 111 // request.config.getoption("--seeds"))]
    for bit in bits:
        (harmed := folder.copy()).flip(path, bit)
        before = harmed.files()
        damage = harmed.verify().damage
        assert harmed.files() == before
        assert damage or is_benign(path, data, bit), bit
        assert all(finding.remedy is RepairAction.MEND for finding in damage), bit

        hit = [
            (offsets, read_header(batch).attributes & TRANSACTIONAL_BIT)
            for _, offsets, batch in writer.batches
            if batch in data and 0 <= bit // 8 - data.index(batch) < len(batch)
        ]
        started = harmed if bit % 2 else harmed.copy()  # So half of the repairs follow a start.
        kept = evidence(started)
        try:
            served = started.serve(on_a_copy=False)
        except StartupError as error:
            line, is_scanned = str(error), not harmed.named(".index")
            in_transaction = is_scanned and any(transactional for _, transactional in hit)
            assert suffix == ".journal" or in_transaction or (suffix == ".slab" and not hit), bit
            assert (".log" if hit and suffix == ".slab" else str(path)) in line, bit
            assert re.fullmatch(r".*; run `headrace verify --repair`", line), bit
            assert evidence(started) == kept, bit
        else:
            assert served.refused <= {(0, each) for offsets, _ in hit for each in offsets}, bit
            readable = {k: v for k, v in truth.values.items() if k not in served.refused}
            assert served.values == readable, bit
            assert served.committed <= truth.committed, bit
        harmed.repair()
        assert (harmed.serve(), harmed.verify().damage) == (truth, []), bit
        assert not harmed.has_recorded_loss, bit
    tally(flips=len(bits))


def is_benign(path, data, bit):
    """An index whose version has fallen is only out of date, and a journal's zeros say nothing."""
    if path.suffix == ".journal":
        return bit // 8 >= len(data.rstrip(b"\0"))
    return path.suffix == ".index" and bit // 8 == 4 and data[4] >> bit % 8 & 1


def flip_in(folder, suffix, text, *, at=0, bit=0):
    """Flip a bit of the byte that lies `at` bytes after the start of `text`."""
    [path] = (each for each in folder.named(suffix) if text in folder.read(each))
    folder.flip(path, 8 * (folder.read(path).index(text) + at) + bit)
    return path


def values(folder):
    served = folder.serve(on_a_copy=False)
    assert not served.refused
    return list(served.values.values())


def journaled(*writes, partitions=1):
    """Each write is a value for each of the first partitions, and gets a sync of its own."""
    writer = Writer(partitions)
    for write in writes:
        for index, value in enumerate(write):
            writer.write(value, partition=index)
        writer.spill()
    return writer


def test_a_last_write_that_is_torn_in_any_order_needs_no_repair_and_is_no_loss():
    last = [b"x" * 700, SPARSE[:700], b"y" * 500]
    folder = journaled([b"synced"], last, partitions=3).cut_power(random)
    data = folder.read(path := folder.named(".journal")[0])
    start, end = data.index(b"synced") + len(b"synced\0"), len(data.rstrip(b"\0"))
    data = data[: end + SECTOR_BYTES]
    sectors = range(0, end, SECTOR_BYTES)
    tears = [data[:cut] + tail for cut in range(start, end, 97) for tail in (b"", bytes(4096))]
    for lost in product([False, True], repeat=len(sectors)):
        tears.append(torn := bytearray(data))
        for sector in (each for each, is_lost in zip(sectors, lost, strict=True) if is_lost):
            first = max(sector, start)
            torn[first : sector + SECTOR_BYTES] = bytes(sector + SECTOR_BYTES - first)
    for torn in tears:
        (cut := folder.copy()).put(path, bytes(torn))
        assert cut.verify().damage == []
        assert b"synced" in (found := values(cut))
        assert set(found) <= {b"synced", *last}
        assert not cut.has_recorded_loss


def test_a_flip_in_the_last_write_that_no_tear_explains_stops_a_start():
    folder = journaled([b"synced"], [b"last"]).cut_power(random)
    assert str(flip_in(folder, ".journal", b"last")) in refusal(folder)
    folder.repair()
    assert values(folder) == [b"synced", b"last"]


@pytest.mark.parametrize(
    ("value", "text", "at"),
    [(SPARSE, b"first", 0), (b"last\1", b"last", 4)],
    ids=["beside a blank sector", "in the file's last byte"],
)
def test_a_flip_that_may_be_a_tear_is_dropped_only_with_a_recorded_loss(value, text, at):
    folder = journaled([b"synced"], [value]).cut_power(random)
    flip_in(folder, ".journal", text, at=at)
    (repaired := folder.copy()).repair()
    assert (values(repaired), repaired.has_recorded_loss) == ([b"synced", value], False)
    assert (values(folder), folder.has_recorded_loss) == ([b"synced"], True)


@pytest.mark.parametrize("width", ["one bit", "a sector"])
def test_damage_that_a_later_write_proves_is_no_tear_stops_a_start(width):
    value = SPARSE + b"z" * 2 * SECTOR_BYTES
    folder = journaled([value], [b"later"]).cut_power(random)
    data = folder.read(path := folder.named(".journal")[0])
    if width == "one bit":
        flip_in(folder, ".journal", b"first")
    else:
        sector = -(-data.index(b"zzzz") // SECTOR_BYTES) * SECTOR_BYTES
        folder.put(path, data[:sector] + bytes(SECTOR_BYTES) + data[sector + SECTOR_BYTES :])
    assert str(path) in refusal(folder)
    folder.repair()
    assert values(folder) == [value] * (width == "one bit") + [b"later"]


@pytest.mark.parametrize("later_writes", [0, 2])
def test_a_flip_that_blanks_the_start_of_a_head_hides_no_later_entry(later_writes):
    """The topic's id has one bit set, and is placed so that it ends a sector."""
    probe = journaled([b"." * 200 + b"!"]).cut_power(random)
    end = probe.read(probe.named(".journal")[0]).index(b".!") + len(b".!\0")
    padding = b"." * (200 + SECTOR_BYTES - 16 - end) + b"!"
    writes = [padding, b"hit", *[b"later"] * later_writes]
    folder = journaled(*([each] for each in writes)).cut_power(random)
    folder.flip(path := folder.named(".journal")[0], 8 * (SECTOR_BYTES - 1))
    if later_writes:
        assert f"{path} is damaged at byte {SECTOR_BYTES - 16}" in refusal(folder)
        folder.repair()
        assert values(folder) == writes
    else:
        assert (values(folder), folder.has_recorded_loss) == ([padding], True)


def test_after_a_kill_a_flip_that_may_be_a_tear_costs_nothing():
    folder = journaled([b"synced"], [SPARSE]).kill()
    path = flip_in(folder, ".journal", b"first")
    evicted = folder.copy()
    assert (values(folder), folder.has_recorded_loss) == ([b"synced", SPARSE], False)

    for block in evicted.named(".slab"):  # As if it had been recycled, its bytes being durable.
        evicted.put(block, bytes(128))
    assert str(path) in refusal(evicted)
    evicted.repair()
    assert values(evicted) == [b"synced", SPARSE]


def test_a_repair_does_not_put_a_tear_that_passes_for_a_flip_over_the_hot_tiers_copy():
    folder = journaled([SPARSE]).kill()
    journal = Journal(folder.disk, LAYOUT.journal)
    [entry], _ = journal.replay()
    journal.rotate()
    journal.drop_older()
    torn = bytes(entry.parts[0])[:-400] + bytes(400)
    journal.commit([entry._replace(parts=[memoryview(torn)])])
    flip_in(folder, ".journal", b"first")
    assert folder.verify().damage == []
    assert values(folder) == [SPARSE]


def test_a_flip_that_makes_a_transactions_batch_look_plain_stops_a_start():
    writer = written(spill=False)
    folder = writer.kill()
    attributes_at, bit = 22, TRANSACTIONAL_BIT.bit_length() - 1
    flip_in(folder, ".slab", writer.batches[1][2], at=attributes_at, bit=bit)
    assert "the batch at offset 2 is damaged" in refusal(folder)


def test_a_plain_batch_within_another_producers_transaction_costs_only_itself():
    writer = Writer()
    writer.write(b"aborted", producer=7)
    writer.write(b"plain")
    writer.end(7, commit=False)
    folder = writer.kill()
    for at in (11, HEADER_BYTES):  # In the batch's length, and in its record.
        flip_in(harmed := folder.copy(), ".slab", writer.batches[1][2], at=at)
        served = harmed.serve()
        assert (served.refused, served.committed) == ({(0, 1)}, set())


def test_a_damaged_batch_still_begins_its_leader_epoch():
    writer = Writer()
    writer.write(b"old")
    writer.partitions[0].leader_epoch = 3
    writer.write(b"new")
    writer.write(b"newer")
    flip_in(folder := writer.kill(), ".slab", writer.batches[1][2], at=HEADER_BYTES)
    [partition] = folder.open().partitions
    assert partition.segments[0].summary.epochs == [(0, 0), (3, 1)]


@pytest.mark.parametrize("local_file", ["evicted", "the last", "followed by another"])
def test_a_flip_in_a_receipt_stops_only_a_start_that_needs_it_and_is_mended(local_file):
    writer = journaled([b"uploaded"])
    writer.roll()
    if local_file == "followed by another":
        writer.write(b"later")
    segment = (folder := writer.stop()).named(".log")[0]
    head = index_file.read_head(folder.disk, segment)
    upload = Upload(f"{segment.parent.name}/{segment.stem}-0", head.summary.size_bytes, 512, (1,))
    remote_metadata.write(
        folder.disk,
        segment,
        remote_metadata.RemoteSegmentMetadata(upload, head.summary, head.producers),
    )
    if local_file == "evicted":
        folder.disk.remove(segment)
    good = folder.read(path := segment.with_suffix(remote_metadata.SUFFIX))
    for bit in range(0, 8 * len(good), 83):
        (harmed := folder.copy()).flip(path, bit)
        if local_file == "followed by another":
            assert values(harmed) == [b"uploaded", b"later"]
        else:
            assert str(path) in refusal(harmed)
        [finding] = harmed.verify().damage
        assert (finding.file, finding.position, finding.remedy) == (
            path,
            bit // 8,
            RepairAction.MEND,
        )
        harmed.repair()
        assert harmed.read(path) == good


def test_nothing_but_verify_imports_the_correction_code():
    root = Path(headrace_broker.__file__).parent
    importers = {
        path.parent.name
        for path in root.rglob("*.py")
        if re.search(r"^\s*(from|import) .*crc_repair", path.read_text(), re.MULTILINE)
    }
    assert importers == {"verify"}
