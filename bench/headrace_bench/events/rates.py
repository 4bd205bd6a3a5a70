"""Times epochs of events, through a `Stream` and through a Kafka consumer. Both give Arrow."""

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import NamedTuple

import confluent_kafka
import pyarrow as pa

import headrace
from headrace_bench.events.formats import PARTITIONS, Format, codec_of

BATCH_SIZE = 4096
_LATER_EPOCHS_S = 1.0


class Epochs(NamedTuple):
    """Rates in rows a second. The first includes opening the stream, and so all decoding."""

    first: float
    later: float


def time_stream(address: str, topic: str, decode: Format | None, *, once: bool = False) -> Epochs:
    started = perf_counter()
    with headrace.Stream(
        address, topic, batch_size=BATCH_SIZE, decode=decode, format="arrow"
    ) as stream:
        first = _train(stream) / (perf_counter() - started)
        if once:
            return Epochs(first, 0)
        rows, started = 0, perf_counter()
        while (elapsed_s := perf_counter() - started) < _LATER_EPOCHS_S:
            rows += _train(stream)
    return Epochs(first, rows / elapsed_s)


def time_consumer(address: str, registry_url: str, topic: str, format: Format, count: int) -> float:
    """Return the rows a second of confluent-kafka, its deserializer and `from_pylist`.

    The clock starts at the first record, so connecting is not counted.
    """
    deserialize = codec_of(format, registry_url, topic).deserialize
    config = {"bootstrap.servers": address, "group.id": "bench", "log_level": 0}
    tuning = {"enable.auto.commit": False, "fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 5}
    consumer = confluent_kafka.Consumer(config | tuning)
    consumer.assign([confluent_kafka.TopicPartition(topic, n, 0) for n in range(PARTITIONS)])

    def tables(count: int) -> Iterator[pa.Table]:
        while count:
            if not (messages := consumer.consume(min(count, BATCH_SIZE), timeout=10)):
                raise headrace.Error("the Kafka consumer received nothing for 10 s")
            count -= len(messages)
            yield pa.Table.from_pylist([deserialize(each.value() or b"") for each in messages])

    try:
        _train(tables(1))
        started = perf_counter()
        return _train(tables(count - 1)) / (perf_counter() - started)
    finally:
        consumer.close()


def _train(batches: Iterable[pa.RecordBatch | pa.Table]) -> int:
    """Stand in for a trainer by reading four columns of each batch, and return the rows."""
    rows = 0
    for batch in batches:
        for name in ("user", "item", "price", "score"):
            batch[name].to_numpy().max()
        rows += len(batch)
    return rows
