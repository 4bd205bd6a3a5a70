"""The baseline without `Stream`: a plain Kafka consumer that reads one record per sample."""

import json
import random
from collections.abc import Iterator
from math import prod

import confluent_kafka
import msgpack
import numpy as np

import headrace
from headrace_bench.loader.case import DatasetLocation, LoaderCase
from headrace_bench.loader.data import ENCODED, MAX_SAMPLES, Columns, each_sample, packed

_MAX_RECORDS = 1024
_MAX_VALUES = 4 << 20


class KafkaConsumer:
    """A `Loader` that reads msgpack records from Headrace with confluent-kafka.

    It shuffles only within the records of each `consume` call.
    """

    def __init__(self, place: DatasetLocation, case: LoaderCase) -> None:
        config = {"bootstrap.servers": place.address, "group.id": "bench", "log_level": 0}
        tuning = {"enable.auto.commit": False, "fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 5}
        self._consumer = confluent_kafka.Consumer(config | tuning)
        self._layout = json.loads((place.folder / "layout.json").read_text())
        self._partitions = [0, 1][place.rank :: case.ranks]
        self._place, self._case = place, case

    @staticmethod
    def store(columns: Columns, place: DatasetLocation, limit: int | None = MAX_SAMPLES) -> None:
        headrace.Admin(place.address).create_topic(place.topic, partitions=2)
        with headrace.Producer(place.address) as producer:
            for number, sample in enumerate(each_sample(columns, limit)):
                producer.send(
                    place.topic, sample | {"image": bytes(sample["image"])}, partition=number % 2
                )
        image = packed(columns)["image"]
        layout = {"rows": number + 1, "dtype": image.dtype.str, "shape": image.shape[1:]}
        (place.folder / "layout.json").write_text(json.dumps(layout))

    def epoch(self, number: int) -> Iterator[Columns]:
        self._consumer.assign(
            [confluent_kafka.TopicPartition(self._place.topic, p, 0) for p in self._partitions]
        )
        case, left = self._case, self._layout["rows"] // self._case.ranks
        # A trial counts only the batches that it has taken, so do not read far ahead of them.
        at_once = min(_MAX_RECORDS, _MAX_VALUES // prod(self._layout["shape"]))
        while left:
            messages = self._consumer.consume(min(left, max(case.batch_size, at_once)), timeout=10)
            if not messages:
                raise headrace.Error("the Kafka consumer received nothing for 10 s")
            left -= len(messages)
            samples = [msgpack.unpackb(message.value()) for message in messages]
            if case.shuffle:
                random.shuffle(samples)
            for at in range(0, len(samples), case.batch_size):
                yield self._batch(samples[at : at + case.batch_size])

    def _batch(self, samples: list[Columns]) -> Columns:
        batch: Columns = {name: [sample[name] for sample in samples] for name in samples[0]}
        batch["label"] = np.array(batch["label"])
        if self._case.data not in ENCODED:
            pixels = np.frombuffer(b"".join(batch["image"]), self._layout["dtype"])
            batch["image"] = pixels.reshape(-1, *self._layout["shape"])
        return self._case.finish(batch)
