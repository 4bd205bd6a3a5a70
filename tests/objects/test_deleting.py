"""Objects go when their records do, and never while a data folder needs them."""

import shutil

import headrace
from headrace_bench.harness.wire import WireConnection
from tests.objects.bucket_broker import VALUES, await_eviction, claims, evicted, files, fill
from tests.support.apis import delete_records, set_config
from tests.support.commands import eventually
from tests.support.records import fetch, stored_values


def test_retention_and_deleting_a_topic_remove_only_this_brokers_objects(start, shelf):
    fill(other := start("other"))
    await_eviction(other)
    others = shelf.names()
    fill(broker := start())
    await_eviction(broker)
    with WireConnection(broker.address) as wire:
        assert not delete_records(wire, "t", 4).error_code
        eventually(lambda: len(shelf.names()) == 5)
        assert not set_config(wire, "t", "retention.bytes", "4096")
        eventually(lambda: len(shelf.names()) == 4)
        assert fetch(wire, "t", 5).error_code.name == "offset_out_of_range"
        wire.delete_topic("t")
    eventually(lambda: not claims(broker))
    assert shelf.names() == others


def test_what_is_deleted_in_an_outage_leaves_the_bucket_afterwards(start, shelf, refusing):
    evicted(start)
    broker = start(object_endpoint=refusing)
    headrace.Admin(broker.address).delete_topic("t")
    broker.kill()
    assert len(shelf.names()) == 3
    start()
    eventually(lambda: not claims(broker))
    assert shelf.names() == []


def test_a_copy_of_a_data_folder_makes_its_own_objects(start, shelf, tmp_path):
    original, names = evicted(start), shelf.names()
    shutil.copytree(original.data_dir, tmp_path / "copy/data")
    copy = start("copy")
    eventually(lambda: len(shelf.names()) == 6)
    assert "this data folder is a copy" in copy.log
    assert stored_values(copy, "t") == VALUES
    headrace.Admin(copy.address).delete_topic("t")
    eventually(lambda: shelf.names() == names)


def test_turning_it_off_brings_the_segments_back(start, shelf):
    fill(broker := start())
    await_eviction(broker)
    objects = list(map(shelf.read, shelf.names()))
    with WireConnection(broker.address) as wire:
        assert set_config(wire, "t", "cleanup.policy", "compact").name == "invalid_config"
        assert not set_config(wire, "t", "remote.storage.enable", "false")
    eventually(lambda: not claims(broker))
    assert shelf.names() == files(broker, ".remote") == []
    assert [path.read_bytes() for path in files(broker, ".log")[:3]] == objects


def test_a_file_is_not_evicted_on_the_word_of_an_old_upload(start, shelf):
    fill(broker := start(), {"local.retention.bytes": -2})
    eventually(lambda: len(files(broker, ".remote")) == 3)
    objects = list(map(shelf.read, shelf.names()))
    shelf.store.delete(shelf.names()[1])
    with WireConnection(broker.address) as wire:
        assert not set_config(wire, "t", "local.retention.ms", "0")
    await_eviction(broker)
    assert list(map(shelf.read, shelf.names())) == objects
