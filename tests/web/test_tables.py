"""A table topic in DuckDB, Polars and pandas."""

import io
import json
from http.client import IncompleteRead

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import headrace
from headrace.records.batch import build_batch
from headrace.tables.blocks import encode_block
from headrace_broker.web.conversion import Converter
from tests.support.access import ask
from tests.support.http_api import get
from tests.support.tables import numbered, publish


@pytest.fixture
def table(broker, topic):
    """Its later blocks have a column that the earlier ones lack."""
    later = numbered(2000, 3000).append_column("note", pa.array(["é"] * 2000))
    publish(broker, topic, numbered(3000), later, block_size="8KiB")
    return pa.concat_tables([numbered(3000), later], promote_options="default")


def test_each_reads_a_topic_in_a_line_or_two(broker, topic, table):
    url = f"http://127.0.0.1:{broker.http_port}/api/v1/topics/{topic}/table"
    assert pd.read_parquet(f"{url}?format=parquet").equals(table.to_pandas())
    assert pl.read_ipc_stream(url).equals(pl.from_arrow(table))
    rows = headrace.read_table(broker.address, topic)
    assert rows.equals(table)
    assert duckdb.sql("select count(note), sum(id) from rows").fetchall() == [(2000, 12497500)]


def test_columns_rows_and_a_snapshot_can_be_chosen(broker, topic, table):
    headrace.Admin(broker.address).create_snapshot(topic, "s")
    publish(broker, topic, numbered(1))
    path = f"/api/v1/topics/{topic}/table?snapshot=s&column=note&column=id&format="
    lines = ask(broker, "GET", path + "jsonl")[1].splitlines()
    assert list(map(json.loads, lines)) == table.select(["note", "id"]).to_pylist()
    assert pd.read_csv(io.BytesIO(ask(broker, "GET", path + "csv")[1])).shape == (5000, 2)
    chosen = headrace.read_table(
        broker.address, topic, columns=["id"], filters=[("half", "<", 1)], snapshot="s"
    )
    assert chosen.to_pydict() == {"id": [0, 1]}
    assert [
        c["name"] for c in get(broker, f"topics/{topic}/schema")["columns"]
    ] == table.column_names
    assert (
        "did you mean 'note'"
        in get(broker, f"topics/{topic}/table", column="notes", status=422)["error"]
    )


def test_what_cannot_be_given_is_refused_or_cut_off_and_never_passes_for_whole(broker, topic):
    publish(broker, topic, {"image": np.zeros((2, 3, 3))})
    assert (
        "CSV cannot hold" in get(broker, f"topics/{topic}/table", format="csv", status=422)["error"]
    )
    publish(broker, late := f"{topic}-late", {"b": [b"fine"]}, {"b": [b"\xff"]})
    with pytest.raises((IncompleteRead, ConnectionError)):
        ask(broker, "GET", f"/api/v1/topics/{late}/table?format=csv")


@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_a_dense_block_becomes_text_a_little_at_a_time(format):
    block = pa.record_batch({"flag": np.ones(100_000, bool)})
    converter = Converter([block.schema.serialize().to_pybytes()], "t", [], format)
    stored = bytes(build_batch([encode_block(block).to_pybytes()], timestamp=0))
    counts = [chunk.count(b"true") for chunk in converter.add(stored, 0)]
    assert (sum(counts), max(counts) < 20_000) == (100_000, True)


def test_polars_strings_can_be_had_as_csv(broker, topic):
    publish(broker, topic, pl.DataFrame({"name": ["ada"]}))
    assert ask(broker, "GET", f"/api/v1/topics/{topic}/table?format=csv")[1] == b'"name"\n"ada"\n'
