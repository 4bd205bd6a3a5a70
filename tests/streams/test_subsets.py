"""`split` and `sample`."""

import datetime as dt
import json

import numpy as np
import pyarrow as pa
import pytest

import headrace
from headrace.tables.hashing import fractions_of, words_of
from tests.support.events import produce_json
from tests.support.reference import stable_hash
from tests.support.tables import numbered, publish


def ids(broker, topic, **options):
    return headrace.read_table(broker.address, topic, **options)["id"].to_pylist()


def hashes(values, kind=None):
    return fractions_of(words_of(pa.array(values, kind))).tolist()


def test_the_hash_is_the_one_in_the_manual():
    assert hashes([0]) == [(0xE220A8397B1DCDAF >> 11) / 2**53]  # SplitMix64's first output.
    for values in ([1, -1, 2**63 - 1, None], ["ada", "", "żółć", None]):
        assert hashes(values) == list(map(stable_hash, values))


def test_a_value_has_one_hash_whatever_the_type_of_its_column():
    numbers, texts = [3, None, -7], ["a", None, "bc"]
    for kind in (pa.int8(), pa.int32(), pa.float32(), pa.float64()):
        assert hashes(numbers, kind) == hashes(numbers)
    for kind in (pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())):
        assert hashes(texts, kind) == hashes(texts)
    day = dt.datetime(2024, 5, 1)
    assert (
        hashes([day], pa.timestamp("s"))
        == hashes([day], pa.timestamp("ns"))
        == hashes([day.date()])
    )
    assert hashes([0.5, float("nan"), -0.0])[1:] == hashes([0, 0]) != hashes([0.5, 0.5])


def test_a_user_is_on_one_side_of_a_split_and_batches_stay_full(broker, topic):
    users = np.random.default_rng(0).integers(500, size=20_000)
    publish(broker, topic, pa.table({"id": range(20_000), "user": users}), block_size="16KiB")
    sides = []
    for bounds in ((0.0, 0.9), (0.9, 1.0)):
        options = {
            "batch_size": 100,
            "columns": ["id"],
            "split": ("user", *bounds),
            "seed": len(sides),
        }
        with headrace.Stream(broker.address, topic, shuffle=True, **options) as stream:
            batches = [batch["id"] for batch in stream]
        assert {len(batch) for batch in batches[:-1]} == {100}
        sides.append(np.concatenate(batches))
    assert sorted(np.concatenate(sides)) == list(range(20_000))
    assert not set(users[sides[0]]) & set(users[sides[1]])
    assert len(sides[1]) / 20_000 == pytest.approx(0.1, abs=0.04)


def test_a_sample_keeps_a_fraction_of_each_class_by_the_seed(broker, topic):
    kinds = pa.array(["view", "click", None, "buy"] * 5000).dictionary_encode()
    publish(broker, topic, pa.table({"id": range(20_000), "kind": kinds}), block_size="16KiB")
    sample = {"kind": {"view": 0.1, None: 0.5, "click": 0}}
    kept = ids(broker, topic, sample=sample, columns=["id"])
    assert np.bincount(np.array(kept) % 4) == pytest.approx([500, 0, 2500, 5000], rel=0.12)
    assert kept == ids(broker, topic, sample=sample) != ids(broker, topic, sample=sample, seed=1)
    assert len(tenth := ids(broker, topic, sample=0.1)) == pytest.approx(2000, rel=0.08)
    publish(broker, topic, pa.table({"id": range(20_000, 20_100), "kind": kinds[:100]}))
    assert [id for id in ids(broker, topic, sample=0.1) if id < 20_000] == tenth


def test_small_tables_are_sampled_alike_alone_and_in_runs(broker, topic):
    publish(broker, topic, *(numbered(5, at) for at in range(0, 35, 5)), partition=0)
    alone = ids(broker, topic, sample=0.5)
    publish(broker, topic, *(numbered(5, at) for at in range(35, 200, 5)), partition=0)
    assert [id for id in ids(broker, topic, sample=0.5) if id < 35] == alone


def test_events_are_split_by_a_key_or_a_nested_field_and_by_any_decoder(broker, topic):
    rows = [{"id": id, "ctx": {"user": f"u{id % 37}"}} for id in range(400)]
    produce_json(broker, topic, rows, key=lambda id: f"u{id % 37}", partition=lambda id: 0)
    wanted = [row["id"] for row in rows if stable_hash(row["ctx"]["user"]) < 0.5]
    sampled = []
    for decode in ("json", json.loads):
        assert (
            ids(broker, topic, decode=decode, split=("ctx.user", 0, 0.5), columns=["id"]) == wanted
        )
        assert ids(broker, topic, decode=decode, split=("_key", 0, 0.5), metadata=["key"]) == wanted
        sampled.append(ids(broker, topic, decode=decode, sample=0.3))
    assert sampled[0] == sampled[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": ("id", 0.9, 0.1)}, "rising range"),
        ({"split": ("id", 0, 90)}, "within 0 to 1"),
        ({"split": "id"}, "give a column"),
        ({"split": ("usr", 0, 0.5)}, "no column 'usr'"),
        ({"split": ("tags", 0, 0.5)}, "cannot split by 'tags'"),
        ({"sample": 10}, "fraction from 0 to 1"),
        ({"sample": float("nan")}, "fraction from 0 to 1"),
        ({"sample": {"id": 0.1}}, "some values of a column"),
        ({"sample": {"id": {"no": 0.1}}}, "string classes for 'id'"),
    ],
)
def test_a_bad_split_or_sample_is_named(broker, topic, options, message):
    publish(broker, topic, pa.table({"id": [1], "tags": [[1]]}))
    with pytest.raises(headrace.Error, match=message):
        ids(broker, topic, **options)


def test_a_state_is_refused_by_another_split_or_sample(broker, topic):
    publish(broker, topic, numbered(50))
    usual = {"batch_size": 5, "split": ("id", 0, 0.9), "sample": 0.5}
    state = headrace.Stream(broker.address, topic, **usual).state_dict()
    for change, message in (({"split": ("id", 0, 0.8)}, "split"), ({"seed": 1}, "sample or seed")):
        with pytest.raises(headrace.InvalidArgument, match=message):
            headrace.Stream(broker.address, topic, **usual | change).load_state_dict(state)
