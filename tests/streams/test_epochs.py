"""Shuffling, sharding and resuming, through a real broker."""

import json
import pickle
from functools import partial
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
import headrace.stream.reader
from headrace_bench.datasets import read_mnist
from tests.support.commands import eventually
from tests.support.tables import ids_of, numbered, publish

ROWS = 3000


@pytest.fixture(scope="module")
def open_stream(broker):
    headrace.Admin(broker.address).create_topic("epochs", partitions=3)
    publish(broker, "epochs", numbered(ROWS), block_size="3KiB")
    usual = {"batch_size": 64, "shuffle": True, "shuffle_memory": "12KiB", "snapshot": "all"}
    return lambda **options: headrace.Stream(broker.address, "epochs", **usual | options)


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(1, 4), st.integers(2, 300), st.integers(0, 2)), min_size=1, max_size=3
    ),
    st.booleans(),
    st.sampled_from([None, [("id", ">=", 1234)]]),
)
def test_every_row_comes_once_through_restarts_on_other_world_sizes(
    open_stream, runs, shuffle, filters
):
    state, seen = None, []
    for world_size, batch_size, steps in [
        *((w, min(b, 60), s) for w, b, s in runs),
        (*runs[0][:2], None),
    ]:
        states, lengths = [], set()
        for rank in range(world_size):
            options = {"rank": rank, "world_size": world_size, "batch_size": batch_size}
            with open_stream(**options, shuffle=shuffle, filters=filters) as stream:
                if state:
                    stream.load_state_dict(state)
                batches = ids_of(islice(stream, steps))
                states.append(json.dumps(stream.state_dict()))
            seen += [id for batch in batches for id in batch]
            lengths.add(len(batches))
        assert len(lengths) == len(set(states)) == 1
        assert len(states[0]) < 1000
        state = json.loads(states[0])
    assert sorted(seen) == list(range(1234 if filters else 0, ROWS))


def test_the_order_depends_on_seed_and_epoch_alone(open_stream):
    def order(epoch=0, **options):
        with open_stream(**options) as stream:
            stream.set_epoch(epoch)
            return [ids_of(stream) for _ in range(3)]

    first, *again = order()
    assert again == [first, first]
    assert order(transport="network", format="arrow", columns=["id"])[0] == first
    assert first not in (order(seed=1)[0], order(epoch=1)[0])
    assert len({id // 150 for id in first[0]}) >= 3  # One batch draws on several blocks.


def test_the_documented_loop_resumes_to_the_same_sequence(open_stream):
    def train(state=None):
        with open_stream() as stream:
            if state:
                stream.load_state_dict(state)
            for epoch in range(stream.epoch, 3):
                stream.set_epoch(epoch)
                for batch in stream:
                    yield batch["id"].tolist(), stream.state_dict()

    whole = list(train())
    for step in (0, 20, 46, 47, 60, len(whole) - 1):
        assert list(train(whole[step][1])) == whole[step + 1 :]


def test_a_stream_that_has_been_read_can_be_pickled(open_stream):
    with open_stream() as stream:
        next(iter(stream))
        with pickle.loads(pickle.dumps(stream)) as copy:
            assert copy.state_dict() == stream.state_dict()


def test_resuming_does_not_read_what_was_done(broker, topic, monkeypatch):
    publish(broker, topic, numbered(20_000), block_size="12KiB")
    options = {"batch_size": 64, "shuffle": True, "shuffle_memory": "48KiB"}
    open_stream = partial(headrace.Stream, broker.address, topic, **options)
    with open_stream() as stream:
        blocks_read = []
        rows = headrace.stream.reader.BlockReader._rows
        monkeypatch.setattr(
            headrace.stream.reader.BlockReader,
            "_rows",
            lambda *a: blocks_read.append(a[1]) or rows(*a),
        )
        states = [stream.state_dict() for _ in stream]
        total = len(blocks_read)
        blocks_read.clear()
    with open_stream() as stream:
        stream.load_state_dict(states[-3])
        assert len(list(stream)) == 2
    assert 0 < len(blocks_read) <= 5 < total / 3  # The last window, of about four blocks.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filters": [("id", "<", 9)]}, "other filters"),
        ({"seed": 3}, "seed 0, not 3"),
        ({"shuffle": False}, "shuffle"),
    ],
)
def test_a_state_from_another_kind_of_stream_raises(open_stream, options, message):
    with pytest.raises(headrace.InvalidArgument, match=message):
        open_stream(**options).load_state_dict(open_stream().state_dict())


def test_a_state_from_another_topic_or_from_nowhere_raises(broker, open_stream, topic):
    publish(broker, topic, numbered(5))
    stream = headrace.Stream(broker.address, topic, batch_size=1)
    with pytest.raises(headrace.InvalidArgument, match="topic 'epochs'"):
        stream.load_state_dict(open_stream().state_dict())
    with pytest.raises(headrace.InvalidArgument, match="not a stream's state"):
        stream.load_state_dict({"epoch": 1})


def test_ranks_come_from_the_environment_and_need_a_shared_snapshot(open_stream, monkeypatch):
    expected = ids_of(open_stream(rank=1, world_size=2))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids_of(open_stream()) == expected
    with pytest.raises(headrace.InvalidArgument, match="one snapshot name"):
        open_stream(snapshot=None)


def test_fewer_rows_than_ranks_raises_on_every_rank(open_stream):
    for rank in range(3):
        options = {"rank": rank, "world_size": 3, "filters": [("id", "<", 2)]}
        with pytest.raises(headrace.InvalidArgument, match="drop_last"):
            next(iter(open_stream(**options)))
        assert list(open_stream(**options, drop_last=True)) == []


def test_a_transform_runs_ahead_but_keeps_order_and_state(open_stream):
    plain = ids_of(open_stream())
    with open_stream(transform=lambda batch: batch["id"].tolist(), transform_threads=4) as stream:
        assert list(islice(stream, 5)) == plain[:5]
        stream.load_state_dict(stream.state_dict())
        assert list(stream) == plain[5:]
    with pytest.raises(ZeroDivisionError):
        list(open_stream(transform=lambda batch: 1 / 0))


@pytest.mark.parametrize("transport", ["local", "network"])
def test_a_stream_rides_out_a_restart_and_a_change_of_tier(start, transport):
    broker = start(hot_size="64MiB")
    publish(broker, "t", numbered(3_000_000))
    options = {
        "batch_size": 100_000,
        "shuffle": True,
        "shuffle_memory": "2MiB",
        "transport": transport,
    }
    expected = [batch["id"].sum() for batch in headrace.Stream(broker.address, "t", **options)]
    sums = []
    for batch in headrace.Stream(broker.address, "t", **options):
        sums.append(batch["id"].sum())
        if len(sums) == 2:
            broker.kill()
            start(port=broker.port)
    assert sums == expected


def test_the_default_shuffle_trains_on_sorted_mnist_as_a_full_one_does(broker, topic):
    data = read_mnist()
    test, train = data[::5], np.delete(data, np.s_[::5], axis=0)
    publish(broker, topic, {"x": train[:, :-1], "y": train[:, -1]}, block_size="32KiB")

    def accuracy(batches):
        weights = np.zeros((784, 10))
        for x, y in batches:
            odds = np.exp(x / 255 @ weights)
            weights -= (
                0.2 / len(y) * (x / 255).T @ (odds / odds.sum(1, keepdims=True) - np.eye(10)[y])
            )
        return np.mean((test[:, :-1] @ weights).argmax(1) == test[:, -1])

    def streamed(**options):
        return accuracy(
            (b["x"], b["y"])
            for b in headrace.Stream(broker.address, topic, batch_size=32, **options)
        )

    shuffles = [np.random.default_rng(seed).permutation(train) for seed in range(5)]
    full = np.mean(
        [accuracy((b[:, :-1], b[:, -1]) for b in np.split(rows, 125)) for rows in shuffles]
    )
    ours = np.mean([streamed(shuffle=True, seed=seed) for seed in range(5)])
    print(f"full {full:.3f}, default {ours:.3f}, in order {streamed():.3f}")
    assert ours > full - 0.02
    assert streamed() < full - 0.3


def test_epochs_move_on_by_themselves_until_one_is_chosen(broker, topic):
    publish(broker, topic, numbered(100))
    automatic, chosen = (
        headrace.Stream(broker.address, topic, batch_size=10, shuffle=True) for _ in "12"
    )
    for epoch in range(3):
        chosen.set_epoch(epoch)
        assert automatic.epoch == epoch
        assert ids_of(islice(automatic, 9)) == ids_of(chosen)[:9]  # It is not finished.
        assert ids_of(automatic) == ids_of(chosen)
    automatic.set_epoch(2)
    assert ids_of(automatic) == ids_of(automatic) == ids_of(chosen)


@pytest.mark.parametrize("is_chosen", [False, True], ids=["automatic", "set_epoch"])
def test_a_state_from_after_a_loop_does_not_repeat_its_epoch(broker, topic, is_chosen):
    publish(broker, topic, numbered(4))
    first, second = (headrace.Stream(broker.address, topic, batch_size=2) for _ in "12")
    if is_chosen:
        first.set_epoch(0)
    list(first)
    second.load_state_dict(first.state_dict())
    steps = 0
    for epoch in range(second.epoch, 2):
        second.set_epoch(epoch)
        steps += len(ids_of(second))
    assert steps == 2


def test_a_stream_whose_rows_have_all_expired_says_so(broker, topic):
    admin = headrace.Admin(broker.address)
    admin.create_topic(topic, config={"retention.ms": -1})
    assert list(headrace.Stream(broker.address, topic, batch_size=1)) == []
    publish(broker, topic, numbered(3))
    admin.alter_topic(topic, config={"retention.ms": 1})
    eventually(lambda: admin.describe_topic(topic).partitions[0].start_offset)
    stream = headrace.Stream(broker.address, topic, batch_size=1)
    for use in (len, lambda stream: next(iter(stream))):
        with pytest.raises(headrace.SnapshotUnavailable, match="have expired"):
            use(stream)
