"""`headrace verify`, on the folders of real brokers."""

import json
import os
import shutil

import pytest

import headrace
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.wire import WireConnection
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tools.folder_lock import hold
from headrace_broker.tools.verify.survey import survey_folder
from tests.support.apis import Transactor, commit, committed, create_topic
from tests.support.commands import eventually, fails, headrace_command, succeeds
from tests.support.records import batch_of, produce

VALUES = [b"value-%03d" % number + bytes(range(250)) * 4 for number in range(12)]
"""Three to a segment."""


def fill(broker):
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", config={"segment.bytes": 3500})
        for number, value in enumerate(VALUES):
            produce(wire, "t", batch_of(value, keys=[b"%d" % (number % 6)]))
        commit(wire, "g", "t", 2)
        Transactor(wire, "transactor").init()


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, hot_root):
    with Headrace(tmp_path_factory.mktemp("verify"), hot_dir=hot_root, hot_size="8MiB") as broker:
        fill(broker)
    return broker.data_dir


@pytest.fixture
def data(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "broker/data")


def contents(*folders):
    paths = (path for folder in folders for path in [folder, *folder.rglob("*")])
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in paths}


def holding(folder, text, suffix=".log"):
    [path] = (path for path in folder.rglob(f"*{suffix}") if text in path.read_bytes())
    return path


def overwrite(folder, old, new, suffix=".log"):
    path = holding(folder, old, suffix)
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


def verify(*arguments):
    result = headrace_command("verify", *arguments, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (0 if report["ok"] else 1, "")
    return report


def consumed(broker):
    with headrace.Consumer(broker.address, "t", follow=False) as consumer:
        return {record.offset: record.value for record in consumer}


def test_a_sound_folder_passes_untouched_even_with_repair(data):
    before = contents(data)
    assert succeeds("verify", data, "--repair").endswith("No damage.\n")
    assert contents(data) == before


def test_damage_is_named_and_repaired_only_when_asked_and_all_goes_on(data, start):
    flipped = overwrite(data, b"value-001", b"walue-001")
    (missing := holding(data, b"value-006")).unlink()
    ruined = overwrite(data, b"value-004", b"RUINED!!!")
    last = holding(data, b"value-011")
    os.truncate(last, last.stat().st_size - 100)
    before = contents(data)

    result = headrace_command("verify", data)
    size_bytes = flipped.stat().st_size // 3
    assert result.returncode == 1
    assert result.stdout.splitlines()[:4] == [
        f"topic t, partition 0, offset 1, {flipped} at byte {size_bytes}: "
        "a batch is damaged, and can be put right",
        f"topic t, partition 0, offset 4, {ruined} at byte {size_bytes}: the records are damaged",
        f"topic t, partition 0, offsets 6 to 8, {missing}: the file is missing",
        f"topic t, partition 0, offset 11, {last} at byte {2 * size_bytes}: the file is cut short",
    ]
    assert contents(data) == before

    report = verify(data, "--repair")
    assert [each["remedy"] for each in report["damage"]] == ["mend", "drop", "drop", "drop"]
    kept = b"".join(path.read_bytes() for path in (data / "removed").glob("*/*"))
    assert all(text in kept for text in (b"walue-001", b"RUINED!!!", b"value-011"))
    assert verify(data)["damage"] == []

    broker = start(retention_check_interval="50ms")
    assert consumed(broker) == {offset: VALUES[offset] for offset in (0, 1, 2, 3, 5, 9, 10)}
    with WireConnection(broker.address) as wire:
        assert produce(wire, "t", batch_of(b"new", keys=[b"new"])).base_offset == 12
        assert committed(wire, "g", "t").committed_offset == 2
    headrace.Admin(broker.address).alter_topic("t", config={"cleanup.policy": "compact"})
    eventually(lambda: list(consumed(broker)) == [0, 1, 2, 5, 9, 10, 12])


def test_a_broker_whose_transactions_are_damaged_starts_after_a_repair(data, start):
    overwrite(data, b"transactor", b"0123456789")
    with pytest.raises(headrace.Error, match="headrace verify --repair"):
        start()
    [finding] = verify(data, "--repair")["damage"]
    assert finding["topic"] == "__transaction_state"
    with WireConnection(start().address) as wire:
        Transactor(wire, "transactor").write("t", b"new")


def test_a_flip_in_a_committed_offset_stops_a_start_until_a_repair_mends_it(data, start):
    [path] = (each for each in data.rglob("*.log") if b"\0\1g\0\1t" in each.read_bytes())
    log = bytearray(path.read_bytes())
    log[-2] ^= 1
    path.write_bytes(log)
    with pytest.raises(headrace.Error, match=f"{path}: .*headrace verify --repair"):
        start()
    [finding] = verify(data, "--repair")["damage"]
    assert (finding["topic"], finding["remedy"]) == ("__consumer_offsets", "mend")
    with WireConnection(start().address) as wire:
        assert committed(wire, "g", "t").committed_offset == 2


def test_after_a_kill_it_reads_the_hot_tier_and_mends_a_block_that_stops_a_start(start, hot_dir):
    fill(broker := start())
    assert "is in use by a broker" in fails("verify", broker.data_dir)
    broker.kill()
    block = holding(hot_dir, b"value-011", ".slab")
    with block.open("r+b") as file:
        file.write(b"I")
    with pytest.raises(headrace.Error, match=r"hot block .*headrace verify --repair"):
        start()
    before = contents(broker.data_dir, hot_dir)
    report = verify(broker.data_dir)
    assert ([each["file"] for each in report["damage"]], report["records"]) == ([str(block)], 14)
    assert contents(broker.data_dir, hot_dir) == before
    assert verify(broker.data_dir, "--repair")["repaired"]
    assert list(consumed(start()).values()) == VALUES


def test_what_only_a_backup_can_mend_stops_a_repair(data):
    overwrite(data, b"value-001", b"walue-001")
    os.truncate(data / "metadata.db", 5000)
    before = contents(data)
    [finding] = verify(data, "--repair")["damage"]
    assert (finding["remedy"], finding["file"]) == ("none", str(data / "metadata.db"))
    assert finding["file"] in finding["problem"]
    assert contents(data) == before


def test_metadata_that_was_altered_stops_a_start_until_a_repair_takes_it(data, start):
    overwrite(data, b'"segment.bytes": "3500"', b'"segment.bytes": "3501"', "metadata.db")
    with pytest.raises(headrace.Error, match="fails its checksum"):
        start()
    [finding] = verify(data, "--repair")["damage"]
    assert finding["file"] == str(data / "metadata.db")
    assert survey_folder(FolderLayout(data)).damage == []


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("harm", ["a changed row", "a lost page"])
def test_a_damaged_store_stops_a_start_and_is_rebuilt_after_a_repair(start, shards, harm):
    fill(broker := start())
    assert broker.stop() == 0
    start(shards=shards).stop()
    store = broker.data_dir / "cluster.db"
    if harm == "a lost page":
        os.truncate(store, 5000)
    else:
        store.write_bytes(store.read_bytes().replace(b'"3500"', b'"3501"'))
    with pytest.raises(headrace.Error, match=r"cluster\.db is damaged.*verify --repair"):
        start(shards=shards)
    before = contents(broker.data_dir)
    [finding] = verify(broker.data_dir)["damage"]
    assert (finding["file"], contents(broker.data_dir)) == (str(store), before)
    assert verify(broker.data_dir, "--repair")["repaired"]
    broker = start(shards=shards, **{"recover": True} if shards > 1 else {})
    assert list(consumed(broker).values()) == VALUES
    assert headrace.Admin(broker.address).describe_topic("t").config["segment.bytes"] == "3500"


def test_an_older_copy_of_the_folders_metadata_costs_no_topic(start, tmp_path):
    (broker := start()).stop()
    older = (broker.data_dir / "metadata.db").read_bytes()
    fill(broker := start())
    assert broker.stop() == 0
    (broker.data_dir / "metadata.db").write_bytes(older)
    assert list(consumed(start()).values()) == VALUES


def test_it_names_a_folder_that_is_not_a_brokers(tmp_path):
    assert "is not a data folder" in fails("verify", tmp_path / "nothing")


def test_only_the_owner_may_change_a_folder(data, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: data.stat().st_uid + 1)
    with hold(FolderLayout(data), to_change=False):
        pass
    with pytest.raises(headrace.Error, match="run it as"), hold(FolderLayout(data), to_change=True):
        pass
