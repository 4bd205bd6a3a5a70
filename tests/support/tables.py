import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.csv

import headrace
from headrace_bench.datasets import flights_path


def read_flights():
    """Read the flights without any of Headrace's own code."""
    with zipfile.ZipFile(flights_path()) as archive:
        text = archive.read("flights.csv")
    options = pyarrow.csv.ConvertOptions(null_values=["NA"], strings_can_be_null=True)
    return pyarrow.csv.read_csv(pa.BufferReader(text), convert_options=options)


def numbered(rows, start=0):
    ids = np.arange(start, start + rows)
    return pa.table({"id": ids, "half": ids / 2})


def publish(broker, topic, *tables, **options):
    with headrace.Producer(broker.address) as producer:
        for table in tables:
            producer.send_table(topic, table, **options)


def read_table(broker, topic, **options):
    options = {"batch_size": 10_000, "format": "arrow"} | options
    with headrace.Stream(broker.address, topic, **options) as stream:
        return pa.Table.from_batches(stream, stream.schema)


def ids_of(batches):
    return [np.asarray(batch["id"]).tolist() for batch in batches]
