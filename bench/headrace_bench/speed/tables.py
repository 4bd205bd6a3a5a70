"""The scenarios that Kafka has no equivalent of: writing tables, and streaming them twice."""

from time import perf_counter

import confluent_kafka
import numpy as np
import psutil
import pyarrow as pa

import headrace
from headrace.tables.blocks import split_table
from headrace.units import KIB, MIB
from headrace_bench.harness.headrace import Headrace
from headrace_bench.speed import load_generator
from headrace_bench.speed.contenders import Contender, settle
from headrace_bench.speed.results import Entry
from headrace_bench.speed.topics import scratch_topic
from headrace_bench.speed.workload import ProduceWorkload

_COLUMNS = 16
_BLOCK_BYTES = 900 * KIB


def make_table(size_bytes: int) -> pa.Table:
    noise = np.random.default_rng(0)
    rows = size_bytes // _COLUMNS // 8
    return pa.table({f"column{number}": noise.random(rows) for number in range(_COLUMNS)})


def sending(ours: Contender, table: pa.Table, repeats: int) -> dict[str, Entry]:
    """Compare `Producer.send_table` with confluent-kafka sending the same blocks, pre-encoded."""
    blocks = [block.to_pybytes() for block, _ in split_table(table, _BLOCK_BYTES)]
    config = {"bootstrap.servers": ours.address, "enable.idempotence": True, "log_level": 0}
    raw = confluent_kafka.Producer(config | {"linger.ms": 0, "batch.num.messages": 1})
    with scratch_topic(ours.address, 1) as topic, headrace.Producer(ours.address) as producer:

        def send_table() -> None:
            producer.send_table(topic.name, table)
            producer.flush()

        def send_blocks() -> None:
            for block in blocks:
                raw.produce(topic.name, block)
            raw.flush()

        ways = {"Producer.send_table": send_table, "confluent-kafka": send_blocks}
        entries = {name: ours.entry() for name in ways}
        for turn in range(-1, repeats):
            for name, send in ways.items():
                settle([ours], table.nbytes)
                started = perf_counter()
                send()
                if turn >= 0:
                    entries[name].note(
                        {"mb_per_s": table.nbytes / (perf_counter() - started) / 1e6}
                    )
    return entries


def second_epoch(ours: Contender, table: pa.Table, hot_bytes: int) -> dict[str, Entry]:
    """Push a table out of the hot tier, and measure how much of it two epochs read from disk.

    Each epoch uses a new stream, so that the trainer retains nothing from the previous one.
    """
    assert isinstance(ours.process, Headrace)
    process = psutil.Process(ours.process.process.pid)
    entries = {"second epoch": ours.entry(), "first epoch": ours.entry()}
    with scratch_topic(ours.address, 1) as topic, scratch_topic(ours.address, 4) as other:
        with headrace.Producer(ours.address) as producer:
            producer.send_table(topic.name, table)
        load_generator.write(
            other, ProduceWorkload(total_bytes=hot_bytes * 5 // 4, batch_bytes=MIB)
        )
        for entry in reversed(entries.values()):
            settle([ours])
            ours.drop_cached_files()
            before_bytes, started = process.io_counters().read_bytes, perf_counter()
            with headrace.Stream(ours.address, topic.name, batch_size=4096) as stream:
                rows = sum(len(batch["column0"]) for batch in stream)
            assert rows == len(table), rows
            share = (process.io_counters().read_bytes - before_bytes) / table.nbytes
            mb_per_s = table.nbytes / (perf_counter() - started) / 1e6
            entry.note({"disk_share": share, "mb_per_s": mb_per_s})
    return entries
