"""Tables from Polars, whose text and bytes are views, can be filtered, shuffled and exported."""

import polars as pl
import pyarrow as pa
import pytest

import headrace
from headrace.tables.blocks import encode_block
from tests.support.commands import succeeds
from tests.support.tables import publish

WORDS = ["a", "more than twelve bytes", None, "a"]
FRAME = pl.DataFrame(
    {
        "id": range(4),
        "text": WORDS,
        "category": pl.Series(WORDS, dtype=pl.Categorical),
        "enum": pl.Series(WORDS, dtype=pl.Enum(WORDS[:2])),
        "bytes": pl.Series(WORDS).cast(pl.Binary),
        "list": [[word] for word in WORDS],
        "struct": [{"word": word} for word in WORDS],
    }
)
ROWS = FRAME.to_dicts()


@pytest.fixture(scope="module", params=["stored", "sent", "loaded"])
def views(request, broker, tmp_path_factory):
    topic = f"views-{request.param}"
    if request.param == "stored":
        with headrace.Producer(broker.address) as producer:
            producer.send(topic, encode_block(pa.table(FRAME).to_batches()[0]).to_pybytes())
    elif request.param == "sent":
        publish(broker, topic, FRAME)
    else:
        FRAME.write_ipc(path := tmp_path_factory.mktemp("views") / "in.arrow")
        succeeds("load", topic, path, "--broker", broker.address)
    return topic


@pytest.mark.parametrize("transport", ["local", "network"])
def test_views_are_filtered_and_shuffled(broker, views, transport):
    filters = [("text", "==", "a"), ("category", "in", ["a"]), ("bytes", "is not", None)]
    options = {"filters": filters, "shuffle": True, "transport": transport, "format": "arrow"}
    with headrace.Stream(broker.address, views, batch_size=4, **options) as stream:
        [batch] = stream
    assert sorted(batch.to_pylist(), key=lambda row: row["id"]) == ROWS[::3]


def test_views_become_numpy_arrays(broker, views):
    columns = ["text", "category", "enum"]
    with headrace.Stream(
        broker.address, views, batch_size=4, columns=columns, fill_null=""
    ) as stream:
        [batch] = stream
    assert [list(batch[name]) for name in columns] == [[word or "" for word in WORDS]] * 3


def test_views_are_exported(broker, views, tmp_path):
    succeeds("export", views, tmp_path / "out.parquet", "--broker", broker.address)
    assert pl.read_parquet(tmp_path / "out.parquet").to_dicts() == ROWS
    flat = ["id", "text", "category", "enum"]
    columns = [f"--column={name}" for name in flat]
    succeeds("export", views, tmp_path / "out.csv", *columns, "--broker", broker.address)
    assert pl.read_csv(tmp_path / "out.csv").to_dicts() == FRAME[flat].to_dicts()
