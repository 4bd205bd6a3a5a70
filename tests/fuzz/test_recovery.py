"""Whatever happens to a folder's files, a start refuses in words or serves only true records.

And `verify` sees whatever a start or a reader would, and a repair leaves a folder that is sound.
"""

import logging
import random
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from headrace_broker.errors import StartupError
from headrace_broker.metadata.folder_metadata import FolderMetadata
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tools.verify.findings import RepairAction
from headrace_broker.tools.verify.survey import survey_folder
from tests.support.folders import LAYOUT, Writer

FOLDERS_PER_SEED, HARMS_PER_FOLDER = 3, 20
SAMPLE = Path(__file__).parents[1] / "upkeep/formats/1/data"


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "headrace_broker")


def history(rng):
    """Return a folder, its records, and which of them may ever be read as committed."""
    writer, values, committed, open = Writer(partitions=2), {}, set(), {}
    for _ in range(rng.randint(5, 70)):
        index, producer, draw = rng.randrange(2), rng.choice([None, 1, 2]), rng.random()
        if draw < 0.6:
            some = [rng.randbytes(rng.randint(4, 200)) for _ in range(rng.randint(1, 4))]
            places = [(index, writer.partitions[index].end_offset + n) for n in range(len(some))]
            writer.write(*some, partition=index, producer=producer)
            values.update(zip(places, some, strict=True))
            (open.setdefault((index, producer), set()) if producer else committed).update(places)
        elif draw < 0.8 and (places := open.pop((index, producer), None)):
            writer.end(producer, commit=(commit := rng.random() < 0.5), partition=index)
            committed |= places if commit else set()
        elif draw < 0.87:
            writer.roll(index)
        else:
            writer.spill()
    end = rng.choice([writer.stop, writer.kill, lambda: writer.cut_power(rng, keep=0.5)])
    return end(), values, committed


def harm(folder, rng):
    """Return what was done."""
    files = folder.files()
    path, other = rng.choices(list(files), k=2)
    data = files[path]
    start = rng.randint(
        12288 * (path.suffix == ".slab" and len(data) > 12288 and rng.random() < 0.7), len(data)
    )
    size = min(rng.choice([1, 8, 100, 512, 4096]), len(data) - start)
    kind = rng.choice(["cut", "garbage", "zeros", "echo", "append", "remove", "swap", "stray"])
    match kind:
        case "cut":
            folder.put(path, data[: rng.choice([0, start])])
        case "garbage" | "zeros" | "echo":
            at = rng.randint(0, len(data) - size)
            new = {"garbage": rng.randbytes(size), "zeros": bytes(size), "echo": data[at:][:size]}
            folder.put(path, data[:start] + new[kind] + data[start + size :])
        case "append":
            folder.put(path, data + rng.choice([rng.randbytes(size), bytes(size), data]))
        case "remove":
            whole = path.parent.parent == LAYOUT.partitions and rng.random() < 0.2
            folder.disk.remove(path.parent if whole else path)
        case "swap":
            if rng.random() < 0.7:
                other = rng.choice([each for each in files if each.suffix == path.suffix])
            folder.put(path, files[other])
            folder.put(other, data)
            if ".log" in (path.suffix, other.suffix) and path.parent != other.parent:
                return "swap between partitions"
        case "stray":
            folder.put(path.with_name(rng.choice(["copy of ", "."]) + path.name), data)
    return kind


def check(folder, values, committed, *, mixed):
    """`mixed` allows for the one thing that nothing can tell: another partition's whole batches."""

    def require_true(served):
        for place, value in served.values.items():
            assert value in values.values() if mixed else values[place] == value

    try:
        require_true(served := folder.serve())
    except StartupError as error:
        assert "\n" not in str(error)  # noqa: PT017
        served = None
    before = folder.files()
    damage = folder.verify().damage
    assert folder.files() == before
    assert damage or (served and not served.refused)
    assert all(finding.remedy is not RepairAction.NONE for finding in damage)
    folder.repair()
    require_true(repaired := folder.serve())
    assert (repaired.refused, folder.verify().damage) == (set(), [])
    if not mixed:
        assert repaired.committed <= committed
        assert not served or served.values.keys() <= repaired.values.keys()
    return "refused starts" if not served else "repairs" if damage else "harmless"


def test_a_harmed_folder_is_refused_or_serves_only_true_records(fault_seed, tally):
    rng, counts = random.Random(fault_seed), Counter()
    for _ in range(FOLDERS_PER_SEED):
        folder, values, committed = history(rng)
        assert folder.verify().damage == []
        for _ in range(HARMS_PER_FOLDER):
            harmed = folder.copy()
            kinds = [harm(harmed, rng) for _ in range(rng.choice([1, 1, 2, 4])) if harmed.files()]
            outcome = check(harmed, values, committed, mixed="swap between partitions" in kinds)
            counts.update(["folders", outcome])
    tally(**counts)


def test_text_in_place_of_a_number_is_reported(tmp_path):
    path = Path(shutil.copy(SAMPLE / "metadata.db", tmp_path))
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE topics SET partitions = 'x'")
    [finding] = survey_folder(FolderLayout(tmp_path)).damage
    assert "partitions in its topics is not a number" in finding.problem


def test_harmed_metadata_is_refused_or_is_as_it_was(fault_seed, tmp_path, tally):
    rng, path, counts = random.Random(fault_seed), tmp_path / "metadata.db", Counter()
    good = (SAMPLE / path.name).read_bytes()
    in_use = [at for at, byte in enumerate(good) if byte]

    def rows(data):
        path.write_bytes(data)
        with closing(FolderMetadata(path)) as metadata:
            notes = [metadata.topic_records(kind) for kind in ("snapshot", "start", "epoch")]
            rules = [metadata.cluster_records(kind) for kind in ("user", "acl")]
            return metadata.cluster_id, metadata.topics(), notes, rules

    truth = rows(good)
    for _ in range(100):
        at = rng.choice(in_use)
        new = rng.choice([bytes([good[at] ^ 1 << rng.randrange(8)]), rng.randbytes(30), bytes(512)])
        data = good[:at] + new + good[at + len(new) :] if rng.random() < 0.9 else good[: at + 2]
        try:
            assert rows(data) == truth
            counts["harmless"] += 1
        except StartupError as error:
            assert "\n" not in str(error)  # noqa: PT017
            assert survey_folder(FolderLayout(tmp_path)).damage
            counts["refused"] += 1
    tally(**counts)
