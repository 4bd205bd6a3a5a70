"""Mixes, packed rows, list columns and uneven ranks. `test_combinations.py` combines them."""

import numpy as np
import pyarrow as pa
import pytest

import headrace
from tests.support.reference import packed
from tests.support.tables import ids_of, numbered, publish


def read(broker, topic, **options):
    with headrace.Stream(broker.address, topic, **{"batch_size": 1000} | options) as stream:
        return list(stream)


@pytest.fixture
def pair(broker, topic):
    publish(broker, f"{topic}-a", numbered(1000), block_size="9KiB")
    publish(
        broker, f"{topic}-b", numbered(30, 5000).cast(pa.schema({"id": "int32", "half": "float32"}))
    )
    return f"{topic}-a", f"{topic}-b"


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_batch_of_a_mix_has_each_topics_share(broker, pair, shuffle):
    weights = dict(zip(pair, (4, 1), strict=True))
    with headrace.Stream(broker.address, weights, batch_size=10, shuffle=shuffle) as stream:
        assert (stream.num_rows, len(stream), stream.schema.types[0]) == (1030, 103, pa.int64())
        batches = ids_of(stream) + ids_of(stream)
    assert {sum(id >= 5000 for id in batch) for batch in batches} == {2}
    for first, count in ((0, 1000), (5000, 30)):
        ids = [id for batch in batches for id in batch if first <= id < first + count]
        passes = [ids[at : at + count] for at in range(0, len(ids), count)]
        assert all(len(set(each)) == len(each) for each in passes)
        assert (passes[0][:9] != passes[1][:9]) == shuffle


def test_one_name_fixes_every_topic_of_a_mix(broker, pair):
    weights = dict.fromkeys(pair, 1)
    first = ids_of(read(broker, weights, snapshot="run"))
    for topic in pair:
        publish(broker, topic, headrace.read_table(broker.address, topic))
    assert ids_of(read(broker, dict(reversed(weights.items())), snapshot="run")) == first


def test_topics_that_cannot_be_mixed_are_named(broker, pair, topic):
    publish(broker, topic, pa.table({"id": [1]}))
    with pytest.raises(headrace.DataError, match=f"column 'half', which '{topic}' lacks"):
        read(broker, {pair[0]: 1, topic: 1})
    with pytest.raises(headrace.DataError, match=f"'{topic}' has no rows"):
        read(broker, {pair[0]: 1, topic: 1}, columns=["id"], filters=[("id", ">", 1)])
    with pytest.raises(headrace.InvalidArgument, match="over 10,000 times"):
        read(broker, {topic: 1}, epoch_rows=10**9)
    state = headrace.Stream(broker.address, dict.fromkeys(pair, 1), batch_size=1).state_dict()
    with pytest.raises(headrace.InvalidArgument, match="other weights"):
        headrace.Stream(broker.address, {pair[0]: 2, pair[1]: 1}, batch_size=1).load_state_dict(
            state
        )


@pytest.mark.parametrize("eos", [None, 70_000])
@pytest.mark.parametrize("kind", [pa.list_(pa.uint16()), pa.large_list(pa.int64())])
def test_packed_rows_are_the_documents_end_to_end(broker, topic, kind, eos):
    random = np.random.default_rng(0)
    documents = [
        random.integers(9, 999, size).tolist() for size in random.choice([0, 1, 7, 40, 900], 300)
    ]
    documents[5] = None
    table = pa.table({"text": pa.array(documents, kind), "other": range(300)})
    publish(broker, topic, table, block_size="12KiB", partition=0)
    batches = read(broker, topic, batch_size=16, pack=headrace.Pack("text", length=64, eos=eos))
    assert {(name, str(each.dtype)) for name, each in batches[0].items()} == {
        ("text", "int64"),
        ("position_ids", "int64"),
    }
    found = tuple(np.concatenate([b[name] for b in batches]).tolist() for name in batches[0])
    assert found == packed(documents, 64, eos)


def test_a_column_that_cannot_be_packed_is_named(broker, topic):
    publish(broker, topic, pa.table({"text": ["a"], "holes": [[1, None]]}))
    with pytest.raises(headrace.InvalidArgument, match="whole numbers, and 'text' is string"):
        read(broker, topic, pack=headrace.Pack("text", 2))
    with pytest.raises(headrace.DataError, match="null token"):
        read(broker, topic, pack=headrace.Pack("holes", 2))


def test_lists_come_as_offsets_or_padded(broker, topic):
    publish(broker, topic, pa.table({"ids": [[9], [1, 2], [], None, [3]], "y": range(5)})[1:])
    with pytest.raises(headrace.DataError, match="null lists"):
        read(broker, topic, lists="offsets")
    [batch] = read(broker, topic, lists="offsets", fill_null=0)
    assert [each.tolist() for each in batch["ids"]] == [[1, 2, 3], [0, 2, 2, 2, 3]]
    [batch] = read(broker, topic, lists="padded", fill_null=0)
    assert [each.tolist() for each in batch["ids"]] == [
        [[1, 2], [0, 0], [0, 0], [3, 0]],
        [2, 0, 0, 1],
    ]


def test_offsets_suit_embedding_bag_through_a_data_loader(broker, topic, torch):
    publish(broker, topic, pa.table({"ids": [[1, 2], [], [3]]}))
    bag = torch.nn.EmbeddingBag.from_pretrained(
        torch.arange(4.0)[:, None], mode="sum", include_last_offset=True
    )
    for format in ("numpy", "torch"):
        with headrace.Stream(
            broker.address, topic, batch_size=3, lists="offsets", format=format
        ) as stream:
            [batch] = torch.utils.data.DataLoader(stream, batch_size=None)
        assert bag(*batch["ids"]).flatten().tolist() == [3, 0, 3]


@pytest.mark.parametrize("rows", [3000, 5])
def test_uneven_ranks_evaluate_every_row_once(broker, topic, rows):
    publish(broker, topic, numbered(rows))
    options = {"batch_size": 1, "world_size": 7, "snapshot": "test"}
    with pytest.raises(headrace.InvalidArgument, match="uneven=True"):
        read(broker, topic, rank=0, **options)
    found = []
    for rank in range(7):
        with headrace.Stream(broker.address, topic, rank=rank, uneven=True, **options) as stream:
            batches = ids_of(stream)
            assert len(stream) == len(batches)
        found += batches
    assert found == [[id] for id in range(rows)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topic": {"a": 1, "b": 1}, "follow": True}, "a mix does not go with follow"),
        ({"epoch_rows": 5, "follow": True}, "epoch_rows does not go with follow"),
        ({"uneven": True, "follow": True}, "uneven does not go with follow"),
        ({"uneven": True, "drop_last": True}, "uneven .* drop_last"),
        ({"pack": headrace.Pack("t", 4), "lists": "padded"}, "lists does not go with pack"),
        (
            {"pack": headrace.Pack("t", 4), "columns": ["t", "y"]},
            "pack does not go with the column 'y'",
        ),
        ({"lists": "offsets", "format": "arrow"}, "lists does not go with format"),
        ({"lists": "ragged"}, "offsets or padded"),
        ({"pack": ("t", 4)}, "give headrace.Pack"),
        ({"topic": {"a": -1}}, "weight of 'a'"),
        ({"topic": {"a": 0}}, "weight above 0"),
        ({"epoch_rows": 0}, "epoch_rows is 0"),
    ],
)
def test_options_that_have_no_meaning_together_are_refused_by_name(broker, options, message):
    with pytest.raises(headrace.InvalidArgument, match=message):
        headrace.Stream(broker.address, **{"topic": "t", "batch_size": 1} | options)


def test_a_stream_describes_itself(broker, topic):
    publish(broker, topic, pa.table({"<b>": range(2500)}))
    with headrace.Stream(broker.address, topic, batch_size=1000, shuffle=True) as stream:
        next(iter(stream))
    assert repr(stream) == (
        f"<headrace.Stream '{topic}', 2,500 rows, epoch 0, step 1 of 3, batches of 1,000, "
        "rank 0 of 1, shuffled, closed; <b>: int64>"
    )
    assert "<td>&lt;b&gt;</td><td>int64</td>" in stream._repr_html_()


@pytest.mark.parametrize("transport", ["local", "network"])
def test_short_epochs_of_sorted_rows_are_well_mixed_and_repeat_nothing(broker, topic, transport):
    publish(broker, topic, numbered(20_000), block_size="64KiB")
    options = {"batch_size": 200, "shuffle": True, "epoch_rows": 2000, "transport": transport}
    with headrace.Stream(broker.address, topic, **options) as stream:
        batches = [batch for _ in range(10) for batch in ids_of(stream)]
    assert all(len({id // 2000 for id in batch}) == 10 for batch in batches)
    assert sorted(id for batch in batches for id in batch) == list(range(20_000))


def test_a_following_stream_does_not_skip_what_a_short_epoch_left(broker, topic):
    publish(broker, topic, numbered(100))
    with (
        headrace.Stream(broker.address, topic, batch_size=10, epoch_rows=30) as short,
        headrace.Stream(broker.address, topic, batch_size=10, follow=True) as live,
    ):
        assert len(list(short)) == 3
        with pytest.raises(headrace.InvalidArgument, match="epoch_rows"):
            live.load_state_dict(short.state_dict())


def test_categories_mix_with_text(broker, topic):
    publish(broker, f"{topic}-a", {"x": pa.array(["a"]).dictionary_encode()})
    publish(broker, f"{topic}-b", {"x": ["b"]})
    [batch] = read(broker, {f"{topic}-a": 1, f"{topic}-b": 1})
    assert batch["x"].tolist() == ["a", "b"]


def test_an_empty_list_fills_null_lists(broker, topic):
    publish(broker, topic, {"x": [[1, 2], None]})
    [batch] = read(broker, topic, lists="offsets", fill_null={"x": []})
    assert batch["x"].offsets.tolist() == [0, 2, 2]


def test_a_choice_that_cannot_be_meant_is_named(broker, topic, caplog):
    publish(broker, topic, {"label": ["neg", "pos"], "user": pa.nulls(2, pa.int64())})
    with pytest.raises(headrace.InvalidArgument, match="int64 classes for 'label'"):
        read(broker, topic, sample={"label": {0: 0.1}})
    with pytest.raises(headrace.ColumnNotFound, match=r"metadata=\['key'\]"):
        read(broker, topic, split=("_key", 0, 0.5))
    assert read(broker, topic, split=("user", 0, 0.5)) == []
    assert "has no rows" in caplog.text
