import pickle

import numpy as np
import pyarrow as pa
import pytest

import headrace
from headrace.stream.reader import BrokerTransports
from tests.support.tables import numbered, publish

IMAGES = np.random.default_rng(0).integers(256, size=(2000, 3, 4, 4), dtype=np.uint8)


@pytest.fixture(scope="module")
def open_data(broker):
    table = {"image": IMAGES, "id": np.arange(2000), "name": list(map(str, range(2000)))}
    publish(broker, "indexed", table, block_size="10KiB", partition=0)
    return lambda **options: headrace.dataset(broker.address, "indexed", **options)


@pytest.mark.parametrize("transport", ["local", "network"])
def test_rows_are_read_by_their_numbers(open_data, transport):
    with open_data(transport=transport) as data:
        assert (len(data), data.schema.names) == (2000, ["image", "id", "name"])
        row = data[np.int32(1234)]
        assert (row["id"], row["name"], data[-1]["id"]) == (1234, "1234", 1999)
        assert np.array_equal(row["image"], IMAGES[1234])
        assert data.take([1500, 3, 1500, -2])["id"].to_pylist() == [1500, 3, 1500, 1998]
        assert data[5:1000:400]["id"].to_pylist() == [5, 405, 805]
        assert data.head(3) == data[np.arange(3)]
        assert data.take([]) == data.schema.empty_table()
        assert [row["id"] for row in data] == list(range(2000))
        assert pickle.loads(pickle.dumps(data))[7]["id"] == 7
        with pytest.raises(IndexError, match="no row 2,000; this dataset has 2,000"):
            data[2000]
        for key in ("id", 1.5, np.ones(2000, bool)):
            with pytest.raises(TypeError, match="whole numbers"):
                data[key]
    with pytest.raises(headrace.Error, match="closed"):
        data[0]
    assert repr(data) == (
        "<headrace.Dataset 'indexed', 2,000 rows, closed; image: uint8[3, 4, 4], id: int64, "
        "name: string>"
    )


def test_only_the_blocks_that_are_needed_are_read_and_each_once(open_data, monkeypatch):
    asked, read = [], BrokerTransports.read
    monkeypatch.setattr(BrokerTransports, "read", lambda *a: asked.extend(a[2]) or read(*a))
    with open_data() as data:
        data.take([1999, 0, 1, 1998])
        assert (data[2]["id"], len(asked)) == (2, 2)


def test_it_has_the_rows_of_a_table_with_the_same_arguments(broker, open_data):
    options = {
        "columns": ["id"],
        "filters": [("id", ">", 700)],
        "split": ("name", 0, 0.5),
        "sample": 0.5,
    }
    with open_data(**options) as data:
        assert data[:] == headrace.read_table(broker.address, "indexed", **options)
        assert 250 < len(data) < 400


def test_it_is_a_snapshot_and_keeps_nulls(broker, topic):
    publish(
        broker,
        topic,
        pa.table({"x": pa.array([[1, 2], None], pa.list_(pa.int8(), 2)), "y": [None, [1]]}),
    )
    with headrace.dataset(broker.address, topic) as data:
        publish(broker, topic, data.head())
        first, second = data
    assert (first["x"].tolist(), first["y"], second) == ([1, 2], None, {"x": None, "y": [1]})


def test_an_empty_choice_has_no_rows(broker, topic):
    publish(broker, topic, numbered(3))
    with headrace.dataset(broker.address, topic, filters=[("id", ">", 5)]) as data:
        assert (len(data), len(data.head()), list(data)) == (0, 0, [])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_samples_it(open_data, torch, workers):
    with open_data() as data:
        data[0]
        sampler = torch.utils.data.WeightedRandomSampler(
            torch.arange(2000.0) % 2, 600, replacement=False
        )
        batches = list(torch.utils.data.DataLoader(data, 50, sampler=sampler, num_workers=workers))
    ids = torch.cat([batch["id"] for batch in batches]).numpy()
    assert (len(set(ids)), set(ids % 2)) == (600, {1})
    assert np.array_equal(torch.cat([batch["image"] for batch in batches]), IMAGES[ids])
