"""`headrace demo`: produce real data over the Kafka protocol, and train on it with a `Stream`."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
from confluent_kafka import Producer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from numpy.typing import NDArray

import headrace
from headrace.files.csv_dialect import CsvOptions
from headrace.files.inputs import open_inputs
from headrace.units import MIB, format_size
from headrace_bench.datasets import flights_path
from headrace_bench.harness.headrace import Headrace

Floats = NDArray[np.float64]

_HOT_BYTES = 16 * MIB
_TOPIC, _EVENTS = "flights", "flight-events"
_FEATURES = ["dep_delay", "distance", "hour", "month"]
_COLUMNS = [*_FEATURES, "day", "arr_delay"]
_LAST_TRAINING_DAY = 24


def run_demo() -> None:
    flights = flights_path()
    with (
        TemporaryDirectory(prefix="headrace-demo-") as folder,
        Headrace(Path(folder), hot_size=_HOT_BYTES) as broker,
    ):
        kind = broker.report()["hot_tier"]["kind"]
        print(f"Started a broker on {broker.address}. Hot tier: {format_size(_HOT_BYTES)}, {kind}.")
        _publish(broker.address, flights)
        broker.wait_until_spilled()
        topic = headrace.Admin(broker.address).describe_topic(_TOPIC)
        print(f"  hot tier  {format_size(topic.hot_bytes):>9}  (the newest part)")
        print(f"  disk      {format_size(topic.disk_bytes):>9}  (all of it, synced)")
        _train(broker.address, _TOPIC)
        _publish_events(broker.address, f"http://127.0.0.1:{broker.http_port}/registry")
        _train(broker.address, _EVENTS, decode="avro")
    print("Stopped the broker and removed its data.")


def _publish(address: str, flights: Path) -> None:
    with open_inputs([flights], CsvOptions()) as inputs, headrace.Producer(address) as producer:
        inputs.survey(lambda rows: None)
        for table in inputs.tables():
            producer.send_table(_TOPIC, table)
    print(f"Published the {inputs.rows:,} flights that left New York in 2013:")


def _publish_events(address: str, registry_url: str) -> None:
    """Write each flight again as one Avro record, as an application that knows only Kafka would."""
    flights = headrace.read_table(address, _TOPIC, columns=_COLUMNS)
    fields = [{"name": name, "type": ["null", "long"]} for name in _COLUMNS]
    schema = json.dumps({"type": "record", "name": "Flight", "fields": fields})
    serialize = AvroSerializer(SchemaRegistryClient({"url": registry_url}), schema)
    context = SerializationContext(_EVENTS, MessageField.VALUE)
    producer = Producer({"bootstrap.servers": address, "log_level": 0})
    for batch in flights.to_batches(8192):
        for flight in batch.to_pylist():
            producer.produce(_EVENTS, serialize(flight, context))
        producer.flush()
    print(
        "Published them again, one Avro event each, with confluent-kafka and the built-in registry."
    )


def _train(address: str, topic: str, decode: Literal["avro"] | None = None) -> None:
    """Fit arrival delay by least squares in one pass, and score it in a second."""
    nulls = {"arr_delay": np.nan, "dep_delay": np.nan}
    started = time.perf_counter()
    with headrace.Stream(
        address, topic, batch_size=8192, columns=_COLUMNS, fill_null=nulls, decode=decode
    ) as stream:
        size = len(_FEATURES) + 1
        gram, moments, streamed = np.zeros((size, size)), np.zeros(size), 0
        for x, y, rows in _examples(stream, held_out=False):
            gram += x.T @ x
            moments += x.T @ y
            streamed += rows
        weights = np.linalg.solve(gram, moments)
        rate = streamed / (time.perf_counter() - started)
        print(
            f"Trained a linear model of arrival delay on days 1-{_LAST_TRAINING_DAY} of each "
            f"month, from a {stream.transport} Stream of {topic} at {rate:,.0f} rows/s."
        )
        mean_delay = moments[0] / gram[0, 0]
        errors, count = np.zeros(2), 0
        for x, y, _ in _examples(stream, held_out=True):
            errors += np.abs(x @ weights - y).sum(), np.abs(mean_delay - y).sum()
            count += len(y)
    print(f"Mean absolute error on the {count:,} held-out flights of the other days:")
    print(f"  the model                {errors[0] / count:5.1f} minutes")
    print(f"  always the mean delay    {errors[1] / count:5.1f} minutes")


def _examples(stream: headrace.Stream, *, held_out: bool) -> Iterator[tuple[Floats, Floats, int]]:
    """Yield features, targets, and how many rows were streamed to get them."""
    for batch in stream:
        y = batch["arr_delay"]
        keep = ~np.isnan(y) & ((batch["day"] > _LAST_TRAINING_DAY) == held_out)
        x = np.column_stack([np.ones(len(y)), *(batch[name] for name in _FEATURES)])
        yield x[keep], y[keep], len(y)
