"""Loads of numbered rows, which can be stopped part of the way."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import headrace
from headrace.files.csv_dialect import CsvOptions
from headrace.files.inputs import open_inputs
from headrace.files.loading import TopicLoader
from tests.support.commands import eventually

ROWS = 200_000
_SMALL_BLOCKS = ("--block-size", "400B")
"""So that a load of `ROWS` has over ten thousand blocks, and can be stopped part of the way."""


@contextmanager
def loader(address, topic, *paths, mode="new"):
    with open_inputs(paths, CsvOptions()) as inputs:
        inputs.survey(lambda rows: None)
        yield TopicLoader(inputs, address, topic, mode=mode, block_bytes=500_000)


def load(address, topic, *paths, mode="new", advance=lambda rows: None):
    """As the command does, in this process."""
    with loader(address, topic, *paths, mode=mode) as ready:
        ready.write(advance)


def write_ids(path, start=0):
    pq.write_table(pa.table({"id": np.arange(start, start + ROWS)}), path)
    return path


def stored_ids(address, topic):
    return np.sort(headrace.read_table(address, topic)["id"].to_numpy())


@contextmanager
def loading(address, topic, path, *flags):
    """Yield a load once it has written some of its rows. The topic must exist."""
    command = [sys.executable, "-m", "headrace", "load", topic, path, "--broker", address, *flags]
    admin = headrace.Admin(address)
    with subprocess.Popen([*command, *_SMALL_BLOCKS], stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: admin.describe_topic(topic).records > 20)
            yield process
        finally:
            process.kill()
