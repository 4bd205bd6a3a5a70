"""A sample of each stored format opens whole, and a newer format is refused by name."""

import gzip
import json
import shutil
import sqlite3
import struct
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import headrace
from headrace.records.batch import rewrite_header, split_batches
from headrace.stream import position
from headrace_broker.admin.backup import archive
from headrace_broker.errors import StartupError
from headrace_broker.groups import records
from headrace_broker.log import index_file, remote_metadata
from headrace_broker.log.aborts import Aborted
from headrace_broker.log.producers import ProducerStates
from headrace_broker.log.recovery import recover
from headrace_broker.log.summary import SegmentSummary
from headrace_broker.metadata import folder_metadata
from headrace_broker.metadata.stores import embedded_tables
from headrace_broker.tiers import block, hot, journal, other_folders
from headrace_broker.tiers.crc import with_crc
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tools.backup.restore import restore_folder
from headrace_broker.tools.verify.survey import survey_folder
from headrace_broker.transactions import coordinator as transactions
from tests.support.folders import Writer
from tests.support.records import values_in
from tests.upkeep.formats import contents

FORMATS = Path(__file__).with_name("formats")
SAMPLES = sorted(FORMATS.glob("[0-9]*"), key=lambda p: int(p.name))


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(SAMPLES[-1] / "data", tmp_path / "broker/data")


def test_the_last_sample_is_of_these_versions():
    """When one rises, add a sample with formats/make.py, and keep the others."""
    versioned = (folder_metadata, embedded_tables, journal, hot, archive, records, transactions)
    assert (SAMPLES[-1].name, [each.VERSION for each in versioned]) == ("3", [1, 2, 2, 2, 1, 1, 1])


@pytest.mark.parametrize("kind", ["data", "backup.tar"])
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_a_sample_opens_whole(sample, kind, start, tmp_path):
    layout = FolderLayout(tmp_path / "broker/data")
    if kind == "data":
        shutil.copytree(sample / kind, layout.root)
    else:
        with (sample / kind).open("rb") as stream:
            restore_folder(stream, layout, of=kind)
    assert survey_folder(layout).damage == []
    contents.check(address := start(**contents.SETTINGS).address)
    if (states := sample / "states.json").exists():
        contents.check_streams(address, json.loads(states.read_text()))


@pytest.mark.parametrize("sample", sorted(FORMATS.glob("shards-*")), ids=lambda sample: sample.name)
def test_a_sample_of_shards_opens_whole(sample, start, tmp_path):
    layout = FolderLayout(shutil.copytree(sample / "data", tmp_path / "broker/data"))
    assert store_version(layout.root) == int(sample.name.removeprefix("shards-"))
    assert [survey_folder(shard).damage for shard in layout.shards()] == [[], []]
    with start(shards=2, hot_size="16MiB", **contents.SETTINGS) as broker:
        contents.check(broker.address)
        contents.check_streams(broker.address, json.loads((sample / "states.json").read_text()))
    assert store_version(layout.root) == embedded_tables.VERSION
    assert [survey_folder(shard).damage for shard in layout.shards()] == [[], []]


def store_version(data):
    with closing(sqlite3.connect(data / "cluster.db")) as db:
        return embedded_tables.version(db)


def test_a_following_streams_state_of_each_version_resumes(start, tmp_path):
    """Each was taken after one step of sample 2's table, and lists the later steps."""
    shutil.copytree(FORMATS / "2/data", tmp_path / "broker/data")
    address = start(**contents.SETTINGS).address
    paths = sorted(FORMATS.glob("states/*.json"))
    assert paths[-1].stem == str(position.VERSION)
    for sample in (json.loads(path.read_text()) for path in paths):
        options = sample["options"] | {"credentials": contents.ROOT}
        with headrace.Stream(address, "table", **options) as stream:
            stream.load_state_dict(sample["state"])
            assert [batch["x"].tolist() for batch in stream] == sample["rest"]


def test_a_receipt_of_the_first_version_is_read_and_a_newer_one_is_refused(tmp_path, monkeypatch):
    """Nothing can make one again, so a change to a summary or to producers must still read it."""
    [path] = FORMATS.glob("receipts/*/*.remote")
    found = remote_metadata.read(disk := LocalDisk(), path)
    assert found.upload[1:] == (900, 512, (11, 12))
    assert found.summary == SegmentSummary(
        end_offset=5,
        size_bytes=900,
        max_timestamp=1_700_000_000_000,
        plain_records=3,
        irregular=True,
        aborted=[Aborted(6, 0, 1, 2)],
        epochs=[(3, 0)],
    )
    producers = ProducerStates.decode(found.producers)
    assert (producers.open, producers.epoch(7)) == ({7: 4}, 2)
    with monkeypatch.context() as newer:
        newer.setattr(remote_metadata, "VERSION", 9)
        remote_metadata.write(disk, tmp_path / path.name, found)
    with pytest.raises(StartupError, match="remote has format version 9"):
        remote_metadata.read(disk, tmp_path / path.name)


def newer_database(name, data):
    with closing(sqlite3.connect(data / name)) as db:
        db.execute("PRAGMA user_version = 9")


def newer_journal(data):
    [path] = data.glob("journal/*")
    path.write_bytes(with_crc(struct.pack("<4sI", b"HRJL", 9)) + b"who knows what")


def newer_run(data):
    (data / "run.json").write_text(json.dumps({"version": 9}))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        *((partial(newer_database, name), name) for name in ("metadata.db", "cluster.db")),
        (newer_journal, ".journal"),
        (newer_run, "run.json"),
    ],
)
def test_a_newer_file_is_refused_by_name_and_is_not_repaired(data, change, name):
    change(data)
    [finding] = survey_folder(FolderLayout(data)).damage
    assert finding.remedy == "none"
    assert f"{name} has format version 9, and this Headrace reads up to " in finding.problem


def test_a_newer_folder_tag_is_refused(tmp_path):
    (layout := FolderLayout(tmp_path)).tag.write_text('{"version": 2}')
    with pytest.raises(StartupError, match=r"folder\.json has format version 2"):
        other_folders.check_others(layout)


def test_a_newer_hot_block_is_refused(monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(block, "VERSION", 3)
        (writer := Writer()).write(b"a")
    with pytest.raises(StartupError, match="a hot block has format version 3"):
        writer.kill().serve()


@pytest.mark.parametrize("step", [-1, 1])
def test_an_index_of_another_version_is_made_again(monkeypatch, step):
    with monkeypatch.context() as other:
        other.setattr(index_file, "VERSION", index_file.VERSION + step)
        (writer := Writer()).write(b"a")
        writer.roll()
        writer.write(b"b")
        folder = writer.stop()
    assert list(folder.serve().values.values()) == [b"a", b"b"]
    folder.open()
    assert folder.read(folder.named(".index")[0])[4] == index_file.VERSION


def test_a_newer_transaction_record_is_refused_at_the_start(data, start):
    [path] = (p for p in data.glob("partitions/*/*.log") if b"writer" in p.read_bytes())
    log = memoryview(bytearray(path.read_bytes()))
    header, batch = next(split_batches(log))
    batch[bytes(batch).index(b"producer_id") - 3] += 1
    rewrite_header(batch, header)
    path.write_bytes(log)
    with pytest.raises(headrace.Error, match="a transaction's record has format version 2"):
        start()


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        (records.group_record("g", "", None)[0], b"\2", "a group's record"),
        (records.offset_record("g", ("t", 0), None)[0], b"\0\5" + bytes(12), "a committed offset"),
    ],
)
def test_a_newer_group_record_is_refused(key, value, name):
    with pytest.raises(StartupError, match=f"{name} has format version"):
        records.decode(key, value, 0)


@pytest.mark.parametrize("version", range(1, block.VERSION + 1))
def test_a_hot_tier_of_each_version_is_recovered_whole(version, tmp_path):
    [sample] = (FORMATS / f"hot-{version}").iterdir()
    path, slab = Path(sample.stem), memoryview(gzip.decompress(sample.read_bytes()))
    [header_at] = block.used_headers(path, slab)
    channel, layout = block.read_recovered_block(slab, header_at).channel, FolderLayout(tmp_path)
    assert not recover(LocalDisk(), layout, [channel[:2]], {path: slab}).hot_damage
    assert values_in(layout.segment(channel).read_bytes()) == [b"first", b"second", b"third"]
