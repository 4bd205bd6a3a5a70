import pickle
import random

import confluent_kafka
import pytest

import headrace
from headrace.records.batch import read_pairs
from headrace_bench.harness.wire import WireConnection
from headrace_broker.log import compaction
from headrace_broker.log.config import LogConfig
from headrace_broker.log.index_file import SUFFIX
from headrace_broker.log.index_file import write as write_index_file
from headrace_broker.tiers.disk import LocalDisk
from tests.support.apis import Api, Transactor, commit, committed, create_topic, set_config
from tests.support.commands import eventually
from tests.support.records import batch_of, fetch_fields, list_offset, produce
from tests.support.tables import read_table

EAGER = {"cleanup.policy": "compact", "segment.ms": 50, "min.cleanable.dirty.ratio": 0}


@pytest.fixture
def start(start):
    return lambda **settings: start(retention_check_interval="50ms", **settings)


def records(broker, topic="t"):
    with headrace.Consumer(broker.address, topic, follow=False) as consumer:
        return [(r.offset, r.key, r.value, r.timestamp_ms, r.headers) for r in consumer]


def write(wire, *pairs, topic="t"):
    keys, values = zip(*pairs, strict=True)
    assert not produce(wire, topic, batch_of(*values, keys=keys)).error_code


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_each_key_keeps_its_last_record_just_as_it_was(start, codec):
    broker, rng = start(), random.Random(0)
    admin = headrace.Admin(broker.address)
    admin.create_topic("t", config={"segment.bytes": 20_000, "retention.ms": -1})
    config = {
        "bootstrap.servers": broker.address,
        "compression.type": codec,
        "batch.num.messages": 50,
    }
    producer = confluent_kafka.Producer(config | {"enable.idempotence": True})
    for number in range(3000):
        value = None if rng.random() < 0.1 else b"%d" % number * 20
        key = b"%d" % rng.randrange(300) * rng.choice([1, 20])
        producer.produce(
            "t", value, key, headers={"n": str(number)}, timestamp=10**12 + rng.randrange(10**6)
        )
    assert producer.flush(30) == 0
    latest = sorted({record[1]: record for record in records(broker)}.values())
    admin.alter_topic("t", config=EAGER)
    eventually(lambda: records(broker) == latest)
    broker.kill()
    for index_file in broker.data_dir.glob(f"partitions/*/*{SUFFIX}"):
        index_file.unlink()
    broker = start()
    assert records(broker) == latest
    with WireConnection(broker.address) as wire:
        offset, *_, newest_ms, _ = max(latest, key=lambda record: record[3])
        assert list_offset(wire, "t", newest_ms).offset == offset


def test_a_tombstone_stays_for_its_time_and_a_consumer_still_reaches_the_end(start):
    broker = start()
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", config=EAGER | {"delete.retention.ms": 3000})
        write(wire, (b"a", b"1"), (b"b", b"2"))
        write(wire, (b"a", None))
    eventually(lambda: [r[:3] for r in records(broker)] == [(1, b"b", b"2"), (2, b"a", None)])
    eventually(lambda: [r[:3] for r in records(broker)] == [(1, b"b", b"2")])


def test_aborted_records_go_and_supersede_nothing_and_open_ones_are_left_alone(start):
    broker = start()
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", config=EAGER | {"segment.bytes": 1024})
        key = b"k" * 1024  # So that each is in a segment of its own.
        producer = Transactor(wire, "x")
        for value, outcome in [
            (b"old", True),
            (b"kept", True),
            (b"aborted", False),
            (b"open", None),
        ]:
            producer.write("t", value, keys=[key], commit=outcome)

        def stored():
            return [
                v for pair in wire.read_partition("t", 0) for k, v in read_pairs(*pair) if k == key
            ]

        eventually(lambda: stored() == [b"kept", b"open"])
        assert [record[2] for record in records(broker)] == [b"kept"]
        assert producer.end(True) == 0
        eventually(lambda: stored() == [b"open"])


_HELD_READS = """
import asyncio, pathlib
from headrace_broker.log.segment import Segment
read = Segment._read_cold
async def held(segment, *arguments):
    batches, gate = await read(segment, *arguments), pathlib.Path({gate!r})
    if gate.exists():
        gate.unlink()
        while not segment.replaced:
            await asyncio.sleep(0.01)
    return batches
Segment._read_cold = held
"""


def test_a_read_that_compaction_overtakes_shows_no_aborted_record(start, tmp_path, monkeypatch):
    broker, gate = start(), tmp_path / "gate"
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", config=EAGER | {"cleanup.policy": "delete"})
        Transactor(wire, "x").write("t", b"aborted", keys=[b"k"], commit=False)
    broker.stop()
    (tmp_path / "sitecustomize.py").write_text(_HELD_READS.format(gate=str(gate)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    broker = start()
    gate.touch()
    with WireConnection(broker.address) as reader, WireConnection(broker.address) as wire:
        answer = reader.send(Api.Fetch, 12, **fetch_fields("t", {0: 0}, isolation_level=1))
        eventually(lambda: not gate.exists())
        set_config(wire, "t", "cleanup.policy", "compact")
        [found] = answer().responses[0].partitions
    assert found.aborted_transactions or b"aborted" not in found.records
    assert not found.error_code


def test_a_snapshots_rows_never_change_and_a_resume_knows_if_they_have(start):
    broker = start()
    admin = headrace.Admin(broker.address)
    with WireConnection(broker.address) as wire:
        for topic in ("t", "witness"):
            create_topic(wire, topic, config=EAGER | {"cleanup.policy": "delete"})
            write(wire, *((b"k", b'{"n": %d}' % n) for n in range(10)), topic=topic)
        admin.create_snapshot("t", "held")
        with headrace.Stream(broker.address, "t", batch_size=2, decode="json") as stream:
            state = stream.state_dict()
        for topic in ("t", "witness"):
            set_config(wire, topic, "cleanup.policy", "compact")
    eventually(lambda: len(records(broker, "witness")) == 1)
    assert read_table(broker, "t", decode="json", snapshot="held")["n"].to_pylist() == [*range(10)]
    admin.drop_snapshot("t", "held")
    eventually(lambda: len(records(broker)) == 1)
    with headrace.Stream(broker.address, "t", batch_size=2, decode="json") as stream:
        with pytest.raises(headrace.SnapshotUnavailable, match="compaction"):
            stream.load_state_dict(state)
        assert [batch["n"].tolist() for batch in stream] == [[9]]


def test_the_offsets_topic_stays_small(start):
    broker = start()
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t")
        for offset in range(3000):
            assert commit(wire, "g", "t", offset, metadata="m" * 4000) == 0
    admin = headrace.Admin(broker.address)
    eventually(lambda: admin.describe_topic("__consumer_offsets").size_bytes < 3 << 20)
    eventually(lambda: len(list(broker.data_dir.glob("partitions/*/*.log"))) <= 3)
    broker.kill()
    with WireConnection(start().address) as wire:
        assert committed(wire, "g", "t").committed_offset == 2999


def test_more_keys_than_a_pass_can_hold_take_more_passes(start, monkeypatch):
    broker = start()
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t")
        for number in range(40):
            write(wire, (b"%d" % (number % 20), b"%d" % number))
    broker.stop()
    monkeypatch.setattr(compaction, "MAX_KEYS", 8)
    [path] = broker.data_dir.glob("partitions/*/*.log")
    clean_offsets = [0]
    while clean_offsets[-1] < 40:
        source = compaction.SourceSegment(path, 0, 40, path.stat().st_size)
        work = compaction.CompactionPass(
            LocalDisk(), [source], clean_offsets[-1], [], {}, LogConfig(1, 10**6, 1), 0
        )
        [rewritten] = pickle.loads(pickle.dumps(work))()
        rewritten.path.replace(path)
        write_index_file(LocalDisk(), path, rewritten.index_bytes)
        clean_offsets.append(rewritten.summary.clean_offset)
    assert clean_offsets == [0, 8, 16, 24, 32, 40]
    assert rewritten.summary.plain_records == 20


def test_using_a_config_does_not_change_it_under_the_thread_that_sends_it_to_a_pass():
    config = LogConfig(max_message_bytes=100, segment_bytes=1000, segment_ms=50, compact=True)
    sent = pickle.dumps(config)
    assert (config.roll_bytes, config.roll_ms, config.allows_fast_validation) == (1000, 50, False)
    assert pickle.dumps(config) == sent


def test_a_damaged_segment_is_left_as_it_is(start):
    broker = start()
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", config=EAGER | {"cleanup.policy": "delete"})
        write(wire, (b"k", b"first"), (b"k", b"second"))
        eventually(lambda: list(broker.data_dir.glob(f"partitions/*/*{SUFFIX}")))
        [path] = broker.data_dir.glob("partitions/*/*.log")
        path.write_bytes(damaged := path.read_bytes().replace(b"first", b"f1rst"))
        set_config(wire, "t", "cleanup.policy", "compact")
    eventually(lambda: "is not compacted until" in broker.log)
    assert path.read_bytes() == damaged
    assert broker.stop() == 0
