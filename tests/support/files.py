"""Files as `headrace load` reads them, and loads that are stopped."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import headrace
from headrace.files.csv_dialect import CsvOptions
from headrace.files.inputs import open_inputs
from tests.support.commands import eventually

ROWS = 200_000
SMALL_BLOCKS = ("--block-size", "2KiB")
"""So that a load of `ROWS` has about a thousand blocks, and can be stopped part of the way."""


def read(*paths, columns=None, **options):
    with open_inputs(paths, CsvOptions(**options), columns) as inputs:
        inputs.survey(lambda rows: None)
        table = pa.concat_tables(inputs.tables())
    assert table.num_rows == inputs.rows
    return table


def write_ids(path, start=0):
    pq.write_table(pa.table({"id": np.arange(start, start + ROWS)}), path)
    return path


def stored_ids(address, topic):
    return np.sort(headrace.read_table(address, topic)["id"].to_numpy())


@contextmanager
def loading(address, topic, path):
    """Yield a load once it has written some of its rows. The topic must exist."""
    command = [sys.executable, "-m", "headrace", "load", topic, path, "--broker", address]
    admin = headrace.Admin(address)
    with subprocess.Popen([*command, *SMALL_BLOCKS], stderr=subprocess.PIPE, text=True) as load:
        try:
            eventually(lambda: admin.describe_topic(topic).records > 20)
            yield load
        finally:
            load.kill()
