"""`verify`, `backup` and `restore`, with segments that only object storage has."""

import json

import headrace
from headrace_bench.harness.wire import WireConnection
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tools.backup.download import download
from headrace_broker.tools.backup.restore import restore_folder
from headrace_broker.tools.verify.repair import repair_folder
from headrace_broker.tools.verify.survey import survey_folder
from tests.objects.bucket_broker import TIERED, VALUES, await_eviction, evicted, files, fill
from tests.support.apis import Transactor, create_topic
from tests.support.commands import eventually, headrace_command, succeeds
from tests.support.records import stored_values


def values_of(broker):
    with headrace.Consumer(broker.address, "t", follow=False) as consumer:
        return [record.value for record in consumer]


def repair(broker):
    """Return the problems that there were."""
    survey = survey_folder(layout := FolderLayout(broker.data_dir))
    repair_folder(layout, survey, layout.new_removed())
    assert survey_folder(layout).damage == []
    return [finding.problem for finding in survey.damage]


def test_a_backup_holds_evicted_segments_and_restores_without_the_bucket(start, tmp_path):
    with WireConnection((broker := start()).address) as wire:
        create_topic(wire, "t", 1, TIERED)
        for commit, values in {True: VALUES[:5], False: VALUES[5:]}.items():
            (writer := Transactor(wire, "writer")).write("t", values[0], commit=None)
            for value in values[1:]:  # So that a transaction spans segments.
                writer.send("t", value)
            if not commit:
                eventually(lambda: files(broker, ".remote"))
                assert len(files(broker, ".remote")) == 1, "an open transaction was uploaded"
            writer.end(commit)
    await_eviction(broker)
    download(broker.address, tmp_path / "b.tar")
    broker.stop()
    assert survey_folder(FolderLayout(broker.data_dir)).damage == []
    with (tmp_path / "b.tar").open("rb") as stream:
        restore_folder(stream, FolderLayout(tmp_path / "restored/data"), of="it")
    assert values_of(start("restored", object_store="off")) == VALUES[:5]


def test_verify_reads_objects_back_and_a_lost_segment_can_be_given_up(start, shelf, tmp_path):
    broker, config = evicted(start), tmp_path / "headrace.toml"
    config.write_text("".join(f'{key} = "{value}"\n' for key, value in shelf.settings.items()))
    assert "Another 3 segment(s)" in succeeds("verify", broker.data_dir)
    name = shelf.names()[1]
    shelf.store.put(name, shelf.read(name)[:-1] + b"!")
    result = headrace_command("verify", broker.data_dir, "--objects", "--config", config, "--json")
    [finding] = json.loads(result.stdout)["damage"]
    assert (result.returncode, finding["start_offset"], finding["end_offset"]) == (1, 3, 6)
    assert "fails its checksum" in finding["problem"]

    receipt = files(broker, ".remote")[1]
    assert finding["file"] == str(receipt)
    receipt.unlink()
    assert repair(broker)
    assert values_of(start()) == VALUES[:3] + VALUES[6:]


def test_a_repair_puts_an_object_in_the_place_of_a_damaged_file(start):
    fill(broker := start(), {"local.retention.bytes": -2})
    eventually(lambda: len(files(broker, ".remote")) == 3)
    broker.stop()
    file, receipt = files(broker, ".log")[0], files(broker, ".remote")[1]
    file.write_bytes(bytes(file.stat().st_size))
    receipt.write_bytes(b"nonsense")
    assert repair(broker) == [
        "the file is damaged, and object storage has a good copy",
        "the upload's receipt is damaged",
    ]
    assert stored_values(start(), "t") == VALUES
