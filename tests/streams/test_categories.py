"""Blocks whose dictionaries differ are joined wherever rows of several blocks meet."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import headrace
from tests.support.commands import succeeds
from tests.support.tables import publish

WORDS = [[f"{part}-{n:03}" for n in range(size)] for part, size in enumerate([64, 64, 100, 300])]
ALL = [word for words in WORDS for word in words]


def frame(words):
    return pd.DataFrame({"word": pd.Categorical(words)})


@pytest.fixture(scope="module")
def categories(broker):
    publish(broker, "categories", *map(frame, WORDS))
    return "categories"


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("format", ["arrow", "numpy", "torch"])
def test_a_stream_joins_them(broker, categories, format, shuffle):
    if format == "torch":
        pytest.importorskip("torch")
    options = {"batch_size": 250, "format": format, "shuffle": shuffle}
    with headrace.Stream(broker.address, categories, **options) as stream:
        columns = [batch["word"] for batch in stream]
    words = [word for c in columns for word in (c.to_pylist() if format == "arrow" else c)]
    assert (sorted(words) if shuffle else words) == ALL


def test_read_table_and_export_join_them(broker, categories, tmp_path):
    assert list(headrace.read_table(broker.address, categories).to_pandas()["word"]) == ALL
    chosen = headrace.read_table(broker.address, categories, filters=[("word", "in", ALL[::100])])
    assert chosen.combine_chunks()["word"].to_pylist() == ALL[::100]
    for name, read in (("out.parquet", pq.read_table), ("out.csv", pyarrow.csv.read_csv)):
        succeeds("export", categories, tmp_path / name, "--broker", broker.address)
        assert read(tmp_path / name)["word"].to_pylist() == ALL


@pytest.mark.parametrize("with_plain", [False, True])
def test_load_joins_them(broker, topic, tmp_path, with_plain):
    for number, words in enumerate(WORDS[:3]):
        frame(words).to_parquet(tmp_path / f"{number}.parquet")
    kind = pl.String if with_plain else pl.Categorical
    pl.DataFrame({"word": WORDS[3]}, {"word": kind}).write_ipc(tmp_path / "3.arrow")
    succeeds("load", topic, tmp_path, "--broker", broker.address)
    assert headrace.read_table(broker.address, topic)["word"].to_pylist() == ALL


def test_chunks_nested_dictionaries_and_null_categories_are_joined(broker, topic):
    def table(words):
        narrow = pa.array(words).dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string()))
        lists = pa.ListArray.from_arrays(range(len(words) + 1), narrow)
        with_null = pa.array([None, *words[1:]]).dictionary_encode(null_encoding="encode")
        return pa.table({"lists": lists, "with_null": with_null})

    tables = list(map(table, WORDS[:3]))
    publish(broker, topic, pa.concat_tables(tables), *tables)
    with headrace.Stream(broker.address, topic, batch_size=1000, format="arrow") as stream:
        [batch] = stream
    assert batch.to_pylist() == pa.concat_tables(tables * 2).to_pylist()
