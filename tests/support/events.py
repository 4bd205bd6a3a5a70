"""Writing one-row records as other applications do, with confluent-kafka."""

import json
import urllib.request

import confluent_kafka


def produce(broker, topic, values, *, config=None, **each):
    """Write records. A keyword gives an argument of `produce`, by the record's number."""
    producer = confluent_kafka.Producer({"bootstrap.servers": broker.address} | (config or {}))
    failures = []
    for number, value in enumerate(values):
        options = {name: of(number) for name, of in each.items()}
        producer.produce(topic, value, on_delivery=lambda e, _: e and failures.append(e), **options)
        if number % 10_000 == 9_999:
            producer.flush()
    assert (producer.flush(30), failures) == (0, [])


def produce_json(broker, topic, rows, **options):
    produce(broker, topic, (None if row is None else json.dumps(row) for row in rows), **options)


def metric(broker, name):
    """Return the values of one of the broker's metrics."""
    with urllib.request.urlopen(f"http://127.0.0.1:{broker.http_port}/metrics") as response:
        lines = response.read().decode().splitlines()
    samples = (line.rpartition(" ") for line in lines)
    return [float(value) for key, _, value in samples if key.split("{")[0] == f"headrace_{name}"]
