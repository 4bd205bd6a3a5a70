"""A broker with a data folder on each of several disks."""

import shutil
from collections import Counter
from pathlib import Path
from uuid import uuid4

import pytest

import headrace
from headrace_bench.harness.wire import WireConnection
from headrace_broker.settings import load_settings
from headrace_broker.tiers.layout import FolderLayout
from tests.support.apis import Api
from tests.support.commands import eventually, fails, succeeds
from tests.support.records import batch_of, produce, stored_values

PARTITIONS = 4
WRITTEN = [[b"%d" % index * 300_000, b"small"] for index in range(PARTITIONS)]


@pytest.fixture
def other(hot_dir):
    """On another filesystem than the first folder, as a second disk would be."""
    return hot_dir / "other"


@pytest.fixture
def filled(start, other):
    fill(broker := start(other_data_dirs=other), "t")
    return broker


def fill(broker, topic):
    with WireConnection(broker.address) as wire:
        wire.create_topic(topic, PARTITIONS)
        for index, values in enumerate(WRITTEN):
            for value in values:
                assert not produce(wire, topic, batch_of(value), partition=index).error_code


def read(broker, topic="t"):
    return [stored_values(broker, topic, index) for index in range(PARTITIONS)]


def held_by(*folders):
    return [len(list(folder.glob("partitions/*"))) for folder in folders]


def refusal(start, *name, **settings):
    with pytest.raises(headrace.Error) as caught:
        start(*name, **settings)
    return str(caught.value)


def test_partitions_are_spread_evenly_and_survive_a_kill(filled, start, other):
    filled.kill()
    broker = start(other_data_dirs=other)
    assert (read(broker), held_by(broker.data_dir, other)) == (WRITTEN, [2, 2])
    with WireConnection(broker.address) as wire:
        results = wire.call(Api.DescribeLogDirs, 4, topics=None).results
    listed = {each.log_dir: sum(len(t.partitions) for t in each.topics) for each in results}
    assert listed == {str(broker.data_dir): 2, str(other): 2}
    succeeds("topic", "delete", "t", "--broker", broker.address)
    eventually(lambda: held_by(broker.data_dir, other) == [0, 0])


@pytest.mark.parametrize("stride", [2, 3, 4])
def test_a_broker_with_every_nth_partition_uses_every_folder(stride):
    layout, topic_id = FolderLayout(Path("a"), [Path("b")]), uuid4()
    used = Counter(layout.folder_of(topic_id, n * stride).root for n in range(400))
    assert min(used[Path("a")], used[Path("b")]) > 120


def test_a_folder_can_be_added_moved_and_retired(start, other):
    fill(broker := start(), "t")
    broker.stop()
    fill(broker := start(other_data_dirs=other), "u")
    broker.stop()
    assert held_by(broker.data_dir, other) == [6, 2]
    moved = other.rename(other.with_name("moved"))
    broker = start(other_data_dirs=moved)
    assert read(broker, "u") == WRITTEN
    broker.stop()
    for partition in moved.glob("partitions/*"):
        shutil.move(partition, broker.data_dir / "partitions")
    [listing] = broker.data_dir.glob("folders/*")
    assert refusal(start).endswith(f"remove {listing}")
    listing.unlink()
    broker = start()
    assert read(broker, "t") == read(broker, "u") == WRITTEN


def test_nothing_starts_or_repairs_without_an_unmounted_disk(filled, start, other):
    filled.kill()
    unmounted = other.rename(other.with_name("unmounted"))
    cause = f"also keeps partitions in {other}, which is not given or not mounted"
    assert cause in refusal(start, other_data_dirs=other)
    assert cause in fails("verify", "--repair", filled.data_dir)
    assert not other.exists()
    unmounted.rename(other)
    assert "Checked 8 record(s)" in succeeds("verify", filled.data_dir, other)
    assert read(start(other_data_dirs=other)) == WRITTEN


def test_an_unmounted_first_disk_is_not_taken_for_a_new_broker(start, other, tmp_path):
    (broker := start(other_data_dirs=other)).stop()
    broker.data_dir.rename(tmp_path / "unmounted")
    broker.data_dir.mkdir()
    assert "which has no data; mount that disk" in refusal(start, other_data_dirs=other)
    assert not any(broker.data_dir.iterdir())


def test_a_start_that_lacks_a_partition_leaves_room_to_move_it_back(filled, start, other, tmp_path):
    filled.stop()
    partition = next(other.glob("partitions/*"))
    away = shutil.move(partition, tmp_path)
    assert ".log is missing" in refusal(start, other_data_dirs=other)
    assert not partition.exists()
    shutil.move(away, partition)
    assert read(start(other_data_dirs=other)) == WRITTEN


def test_a_folder_serves_only_the_broker_that_it_belongs_to(filled, start, other, tmp_path):
    filled.stop()
    first, whose = filled.data_dir, f"partitions of the broker in {filled.data_dir}"
    shutil.copytree(first, tmp_path / "copy/data")
    assert whose in refusal(start, "stranger", other_data_dirs=other)
    assert whose in refusal(start, "copy", other_data_dirs=other)
    assert whose in refusal(start, data_dir=other, other_data_dirs=first)
    assert whose in fails("user", "list", "--data-dir", other)
    assert "first data folder" in refusal(start, "stranger", other_data_dirs=first)
    assert "given twice" in refusal(start, other_data_dirs=[other, other])
    shutil.copytree(first, tmp_path / "copy/data", dirs_exist_ok=True)
    copied = shutil.copytree(other, other.with_name("copied"))
    assert read(start("copy", other_data_dirs=copied)) == WRITTEN


def test_a_partition_in_two_folders_is_refused(filled, start, other):
    filled.stop()
    partition = next(other.glob("partitions/*"))
    shutil.copytree(partition, filled.data_dir / "partitions" / partition.name)
    assert f"{partition.name} is also in" in refusal(start, other_data_dirs=other)


@pytest.mark.parametrize("folders", [1, 2])
def test_a_backup_restores_to_any_number_of_folders(filled, start, other, tmp_path, folders):
    succeeds("backup", tmp_path / "b.tar", "--broker", filled.address)
    first, *others = [tmp_path / "restored/data", other.with_name("restored")][:folders]
    succeeds("restore", tmp_path / "b.tar", first, *others)
    assert held_by(first, *others) == [PARTITIONS // folders] * folders
    assert read(start("restored", other_data_dirs=others)) == WRITTEN


def test_each_shard_uses_every_folder(start, other):
    settings = {"shards": 2, "hot_size": "16MiB", "other_data_dirs": other}
    broker = start(**settings)
    with headrace.Admin(broker.address) as admin, headrace.Producer(broker.address) as producer:
        admin.create_topic("t", partitions=64)
        for index in range(64):
            producer.send("t", b"value", partition=index)
    broker.stop()
    roots = [root / shard for root in (broker.data_dir, other) for shard in ("", "shards/1")]
    assert min(held_by(*roots)) > 0
    assert "Checked 64 record(s)" in succeeds("verify", broker.data_dir, other)


def test_a_list_gives_several_folders_and_text_gives_one(tmp_path):
    (config := tmp_path / "headrace.toml").write_text('data_dir = ["a,1", "b,2", "/c"]')
    assert load_settings({}, {}, config).data_dirs == (
        *(tmp_path / "a,1", tmp_path / "b,2"),
        Path("/c"),
    )
    assert load_settings({"data_dir": ["d"]}, {}, config).data_dirs == (Path("d"),)
    assert load_settings({"data_dir": ["a", "b"]}, {}, None).data_dirs == (Path("a"), Path("b"))
    assert load_settings({}, {"HEADRACE_DATA_DIR": "a,b"}, None).data_dirs == (Path("a,b"),)
