"""Producers and consumer groups together, all confluent-kafka, each in a process of its own.

The workloads follow the OpenMessaging benchmark's usual one: keyed records, acks=all, idempotence
and a linger of 1 ms, offered at a fixed rate. A record's latency runs from when it was due until a
consumer has it, so a stall counts against every record that it delays.
"""

import multiprocessing
import os
import struct
import time
import uuid
from array import array
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Barrier, BrokenBarrierError

import confluent_kafka
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from headrace.errors import Error
from headrace.units import KIB, format_size
from headrace_bench.speed.contenders import Contender, settle
from headrace_bench.speed.load_generator import Figures, percentiles
from headrace_bench.speed.trials import Entries, Turns

_PRODUCER_CONFIG = {"enable.idempotence": True, "linger.ms": 1, "queue.buffering.max.kbytes": 65536}
_DUE = struct.Struct("<d")
_TICK_S = 0.001
_PATIENCE_S = 60

ClientConfig = Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class ClientWorkload:
    """Records that one producer offers at a fixed rate, and that each group's one member reads."""

    records_per_s: int
    duration_s: float
    """How long the records take at that rate. A run lasts longer if the rate cannot be kept."""
    record_bytes: int = KIB
    partitions: int = 100
    groups: int = 1

    @property
    def records(self) -> int:
        return int(self.records_per_s * self.duration_s)

    def __str__(self) -> str:
        return (
            f"{self.records:,} keyed {format_size(self.record_bytes)} records, offered at "
            f"{self.records_per_s:,} a second to {self.partitions} partitions, and read by "
            f"{self.groups} group(s); confluent-kafka"
        )


def measure(
    turns: Turns, load: ClientWorkload, configs: Mapping[Contender, ClientConfig] | None = None
) -> Entries:
    """Measure delivered throughput, end-to-end latency and the broker's CPU time.

    `configs` are the clients' settings for each contender, if its address is not enough.
    """
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(load.groups + 1, spawn) as processes:

        def trial(contender: Contender) -> Figures:
            config = configs[contender] if configs else {"bootstrap.servers": contender.address}
            ready = manager.Barrier(load.groups + 2, timeout=_PATIENCE_S)
            with _topic(config, load.partitions) as topic:
                settle(turns.contenders)
                jobs = [
                    processes.submit(_consume, config, topic, load, ready)
                    for _ in range(load.groups)
                ]
                producing = processes.submit(_produce, config, topic, load, ready)
                try:
                    ready.wait()
                except BrokenBarrierError:
                    raise Error(f"the clients did not all connect to {contender.name}") from None
                started, before_s = time.monotonic(), contender.cpu_s()
                producing.result()
                latencies_s = [each for job in jobs for each in job.result()]
                elapsed_s = time.monotonic() - started
                cores = (contender.cpu_s() - before_s) / elapsed_s
            figures = {"mb_per_s": load.records * load.record_bytes / elapsed_s / 1e6}
            return (
                figures | percentiles(latencies_s) | ({"cores": cores} if contender.process else {})
            )

        return turns.take(trial, 2 * load.records * load.record_bytes)


@contextmanager
def _topic(config: ClientConfig, partitions: int) -> Iterator[str]:
    admin, name = AdminClient({**config, "log_level": 0}), f"headrace-bench-{uuid.uuid4().hex[:8]}"
    admin.create_topics([NewTopic(name, partitions)])[name].result()
    try:
        yield name
    finally:
        admin.delete_topics([name])[name].result()


def _produce(config: ClientConfig, topic: str, load: ClientWorkload, ready: Barrier) -> None:
    producer = confluent_kafka.Producer({**config, **_PRODUCER_CONFIG, "log_level": 0})
    padding = os.urandom(load.record_bytes - _DUE.size)
    # An empty record to each partition, which consumers pass over, gets connecting out of the way.
    for index in range(load.partitions):
        producer.produce(topic, b"", partition=index)
    producer.flush(_PATIENCE_S)
    ready.wait()
    started = time.monotonic()
    for number in range(load.records):
        due = started + number / load.records_per_s
        if due > time.monotonic():
            producer.poll(0)
            time.sleep(max(due - time.monotonic(), _TICK_S))
        while True:
            try:
                producer.produce(topic, _DUE.pack(due) + padding, number.to_bytes(8))
                break
            except BufferError:
                producer.poll(_TICK_S)
    if producer.flush(_PATIENCE_S):
        raise Error("the broker did not acknowledge every record")


def _consume(
    config: ClientConfig, topic: str, load: ClientWorkload, ready: Barrier
) -> "array[float]":
    group = {"group.id": f"{topic}-{uuid.uuid4().hex[:8]}", "auto.offset.reset": "earliest"}
    consumer = confluent_kafka.Consumer({**config, **group, "log_level": 0})

    def next_value() -> bytes:
        if (message := consumer.poll(_PATIENCE_S)) is None or message.error():
            raise Error(f"a consumer got no record: {message.error() if message else 'timeout'}")
        return message.value() or b""

    try:
        consumer.subscribe([topic])
        for _ in range(load.partitions):
            next_value()
        ready.wait()
        latencies_s = array("d")
        for _ in range(load.records):
            [due] = _DUE.unpack_from(next_value())
            latencies_s.append(time.monotonic() - due)
        return latencies_s
    finally:
        consumer.close()
