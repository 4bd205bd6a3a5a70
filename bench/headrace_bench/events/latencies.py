"""Times an event's way to a following trainer, and a producer's wait while a stream opens."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from confluent_kafka import Producer

import headrace
from headrace_bench.events.formats import PARTITIONS, Codec, make_event

EVENTS_PER_S = 2000
FOLLOWER_BATCH_SIZE = 64
_TICK_S = 0.005
_WARM_UP_S = 2.0


@contextmanager
def _ticking(tick: Callable[[], None]) -> Iterator[None]:
    """Call a function every `_TICK_S` in a thread, during the `with` block."""
    stopped = threading.Event()

    def run() -> None:
        due = time.monotonic()
        while not stopped.wait(max((due := due + _TICK_S) - time.monotonic(), 0)):
            tick()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def follower_delays_ms(address: str, topic: str, codec: Codec, seconds: float) -> list[float]:
    """Return the median and the 99th percentile of the time from `produce` to an Avro batch."""
    headrace.Admin(address).create_topic(topic, partitions=PARTITIONS)
    producer, rng = Producer({"bootstrap.servers": address, "log_level": 0}), random.Random(0)

    def produce() -> None:
        for _ in range(round(EVENTS_PER_S * _TICK_S)):
            producer.produce(topic, codec.serialize(make_event(rng)))

    delays, measured_from = [], time.time() + _WARM_UP_S
    stream = headrace.Stream(
        address,
        topic,
        batch_size=FOLLOWER_BATCH_SIZE,
        decode="avro",
        metadata=["timestamp"],
        follow=True,
    )
    with _ticking(produce), stream:
        for batch in stream:
            if (now := time.time()) > measured_from + seconds:
                break
            sent_ms = batch["_timestamp"].view(np.int64)
            delays.append(now * 1000 - sent_ms[sent_ms >= measured_from * 1000])
    producer.flush()
    return [float(each) for each in np.percentile(np.concatenate(delays), [50, 99])]


def worst_acknowledgement_ms(address: str, during: Callable[[], object]) -> float:
    """Return the longest wait of a producer that writes one record at a time, during a call."""
    producer = Producer({"bootstrap.servers": address, "linger.ms": 0, "log_level": 0})
    waits = []

    def write() -> None:
        started = time.perf_counter()
        producer.produce("neighbour", b"ping")
        producer.flush()
        waits.append(time.perf_counter() - started)

    write()  # The first write connects, and may create the topic.
    with _ticking(write):
        during()
    return 1000 * max(waits[1:])
