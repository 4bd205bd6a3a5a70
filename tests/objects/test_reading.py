"""Every kind of reader gets from SeaweedFS what was written."""

import random

import numpy as np
import pyarrow as pa

import headrace
from headrace_bench.harness.wire import WireConnection
from tests.objects.bucket_broker import (
    TIERED,
    VALUES,
    await_eviction,
    describe,
    evicted,
    files,
    fill,
)
from tests.support.apis import Transactor, create_topic
from tests.support.records import (
    YESTERDAY_MS,
    batch_of,
    fetch,
    list_offset,
    produce,
    stored_values,
    values_in,
)
from tests.support.tables import publish, read_table


def test_objects_are_the_segment_files_and_by_default_both_are_kept(start, shelf):
    fill(broker := start(), {"local.retention.bytes": -2})
    broker.wait_for(lambda: len(files(broker, ".remote")) == 3, "upload")
    sealed = [path.read_bytes() for path in files(broker, ".log")[:3]]
    assert list(map(shelf.read, shelf.names())) == sealed
    broker.wait_for(lambda: describe(broker).object_bytes == sum(map(len, sealed)), "report it")
    assert describe(broker).disk_bytes == describe(broker).size_bytes


def test_fetch_waits_for_evicted_records_and_a_time_finds_them(start):
    evicted(start, first_ms=YESTERDAY_MS)
    broker = start()
    topic = describe(broker)
    assert topic.disk_bytes == topic.size_bytes - topic.object_bytes == topic.size_bytes // 10
    with WireConnection(broker.address) as wire:
        assert values_in(fetch(wire, "t", 4, wait_s=20).records) == VALUES[4:6]
        found = list_offset(wire, "t", YESTERDAY_MS + 7)
        assert (found.offset, found.timestamp) == (7, YESTERDAY_MS + 7)
    assert stored_values(broker, "t") == VALUES


def test_a_lost_index_is_made_again_from_the_objects(start):
    for path in files(evicted(start), ".index"):
        path.unlink()
    broker = start()
    assert stored_values(broker, "t") == VALUES
    broker.wait_for(lambda: len(files(broker, ".index")) >= 3, "save them")
    assert len(files(broker, ".log")) == 1


def test_aborts_and_producers_are_remembered_past_eviction(start):
    producer = {"producer_id": 77, "producer_epoch": 0, "base_sequence": 0}
    with WireConnection((broker := start()).address) as wire:
        create_topic(wire, "t", 1, TIERED)
        produce(wire, "t", once := batch_of(VALUES[0], **producer))
        for number in range(1, 10):
            Transactor(wire, "writer").write("t", VALUES[number], commit=number % 2 == 0)
    await_eviction(broker)
    broker.stop()
    with WireConnection((broker := start()).address) as wire:
        assert produce(wire, "t", once).base_offset == 0
    with headrace.Consumer(broker.address, "t", follow=False) as consumer:
        assert [record.value for record in consumer] == VALUES[::2]


def test_streams_and_consumers_read_more_than_the_cache_holds(start, shelf):
    pixels = np.frombuffer(random.Random(0).randbytes(48 << 20), np.int64)
    table = pa.table(
        {"id": np.arange(len(pixels) // 64), "x": pa.FixedSizeListArray.from_arrays(pixels, 64)}
    )
    with WireConnection((broker := start()).address) as wire:
        create_topic(
            wire,
            "t",
            1,
            TIERED
            | {"segment.bytes": 20 << 20, "local.retention.bytes": -2, "local.retention.ms": 0},
        )
    publish(broker, "t", table)
    await_eviction(broker)
    broker.stop()
    assert [name[-5:] for name in shelf.names()] == ["00000", "00001", "00002"] * 2

    broker = start(object_cache="32MiB")
    for transport in ("local", "network"):
        assert read_table(broker, "t", transport=transport).equals(table)
        assert (
            read_table(broker, "t", transport=transport, shuffle=True).sort_by("id").equals(table)
        )
    assert read_table(broker, "t", filters=[("id", "==", 70)]).equals(table.slice(70, 1))
    with headrace.Consumer(broker.address, "t", follow=False) as consumer:
        tables = [pa.ipc.open_stream(record.value).read_all() for record in consumer]
    assert pa.concat_tables(tables).equals(table)


def test_a_damaged_batch_is_refused_alone_until_its_object_is_put_right(start, shelf):
    evicted(start)
    good = {name: shelf.read(name) for name in shelf.names()}
    # In each segment's second batch: its offset, its time, and its value.
    for (name, data), at in zip(good.items(), (5, 30, 700), strict=True):
        damaged = bytearray(data)
        damaged[len(data) // 3 + at] ^= 4
        shelf.store.put(name, bytes(damaged))
    broker = start()
    with WireConnection(broker.address) as wire:
        for offset, value in enumerate(VALUES):
            answer = fetch(wire, "t", offset, wait_s=20, limit=1)
            expected = ("corrupt_message", []) if offset % 3 == 1 else ("none", [value])
            assert (answer.error_code.name, values_in(answer.records)) == expected
        for name, offset in zip(good, (1, 4, 7), strict=True):
            assert fetch(wire, "t", offset, wait_s=20).error_code
            shelf.store.put(name, good[name])
    assert stored_values(broker, "t") == VALUES


def test_a_lost_object_is_named_and_the_others_are_served(start, shelf):
    evicted(start)
    short, missing, _ = shelf.names()
    shelf.store.put(short, shelf.read(short)[:100])
    shelf.store.delete(missing)
    with WireConnection((broker := start()).address) as wire:
        for offset in (0, 3):
            assert fetch(wire, "t", offset, wait_s=20).error_code.name == "kafka_storage_error"
        assert values_in(fetch(wire, "t", 6, wait_s=20).records) == VALUES[6:9]
    assert f"{short.partition('/')[2]} is cut short" in broker.log
    assert f"{missing.partition('/')[2]} does not exist" in broker.log
