import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from random import Random

import pytest

import headrace
from tests.support.tables import ids_of, numbered, publish


def follow(broker, topic, **options):
    usual = {"batch_size": 4, "follow": True, "shuffle": True}
    return headrace.Stream(broker.address, topic, **usual | options)


@pytest.mark.parametrize("world_size", [1, 3])
def test_ranks_stay_in_step_as_rows_arrive_and_a_resume_repeats_them(broker, topic, world_size):
    headrace.Admin(broker.address).create_topic(topic, partitions=2)
    options = {"world_size": world_size, "snapshot": "run", "idle_timeout": 1.5}
    streams = [follow(broker, topic, rank=rank, **options) for rank in range(world_size)]
    with ThreadPoolExecutor(world_size) as pool:
        running = [
            pool.submit(lambda s: [(b["id"].tolist(), s.state_dict()) for b in s], s)
            for s in streams
        ]
        total = 0
        for rows in (1, 1, 30, 2, 17, 50):
            publish(broker, topic, numbered(rows, total))
            total += rows
        ranks = [future.result() for future in running]
    assert sorted(id for steps in ranks for ids, _ in steps for id in ids) == list(range(total))
    assert all([state for _, state in steps] == [state for _, state in ranks[0]] for steps in ranks)

    state = ranks[0][1][1]
    resumed = follow(broker, topic, rank=0, **options)
    resumed.load_state_dict(state)
    assert ids_of(islice(resumed, len(ranks[0]) - 2)) == [ids for ids, _ in ranks[0][2:]]

    alone = follow(broker, topic, idle_timeout=0)
    alone.load_state_dict(state)
    done = [id for steps in ranks for ids, _ in steps[:2] for id in ids]
    assert sorted(chain(done, *ids_of(alone))) == list(range(total))


def test_a_loop_that_timed_out_goes_on_where_it_stopped(broker, topic):
    publish(broker, topic, numbered(2))
    with follow(broker, topic, idle_timeout=0.05, shuffle=False) as stream:
        assert [batch["id"].tolist() for batch in list(stream)] == [[0, 1]]
        publish(broker, topic, numbered(2, 2))
        assert ids_of(stream) == [[2, 3]]
        with pytest.raises(TypeError, match="no length"):
            len(stream)


def test_following_rides_out_a_restart_and_ends_when_closed(start):
    broker = start()
    publish(broker, "t", numbered(2))
    stream = follow(broker, "t", shuffle=False)
    batches = iter(stream)
    assert ids_of(islice(batches, 1)) == [[0, 1]]
    broker.kill()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, batches)
        publish(start(port=broker.port), "t", numbered(2, 2))
        assert waiting.result()["id"].tolist() == [2, 3]
    threading.Timer(0.1, stream.close).start()
    with pytest.raises(headrace.Error, match="closed"):
        next(batches)


def test_a_resume_keeps_the_columns_that_the_run_began_with(broker, topic):
    publish(broker, topic, {"id": [0]})
    first = follow(broker, topic, idle_timeout=0)
    publish(broker, topic, {"id": [1], "new": [1]})
    assert [list(batch) for batch in first] == [["id"]]
    publish(broker, topic, {"id": [2], "new": [2]})
    second = follow(broker, topic, idle_timeout=0, transport="network")
    second.load_state_dict(first.state_dict())
    assert [{name: v.tolist() for name, v in batch.items()} for batch in second] == [{"id": [2]}]


def test_a_column_that_gains_a_type_while_it_is_followed_is_named(broker, topic):
    publish(broker, topic, {"id": [0], "late": [None]})
    stream = follow(broker, topic, idle_timeout=0, format="arrow")
    publish(broker, topic, {"id": [1], "late": [5]})
    with pytest.raises(headrace.DataError, match="'late' was null when this stream began"):
        list(stream)


def send_rows(broker, topic, ids, decode, rng):
    """Spread rows over three partitions, as tables or one per record."""
    with headrace.Producer(broker.address) as producer:
        while ids:
            count, partition = rng.randint(1, 9), rng.randrange(3)
            some, ids = ids[:count], ids[count:]
            if not decode:
                producer.send_table(topic, {"id": some}, partition=partition)
            for id in some if decode else ():
                producer.send(topic, {"id": id}, partition=partition)


@pytest.mark.parametrize(("shuffle", "decode"), [(False, None), (True, None), (True, "msgpack")])
def test_rows_that_do_not_fill_a_step_are_carried_over_and_none_is_dropped(
    broker, topic, shuffle, decode
):
    """The job is resumed in each increment, on other ranks and with another batch size."""
    headrace.Admin(broker.address).create_topic(topic, partitions=3)
    rng, total, state, seen = Random(1), 0, None, []
    for world_size, batch_size in [(2, 8), (3, 5), (1, 16), (2, 3), (2, 8)]:
        added = rng.randint(30, 70)
        send_rows(broker, topic, list(range(total, total := total + added)), decode, rng)
        options = {"shuffle": shuffle, "decode": decode, "batch_size": batch_size}
        options |= {"world_size": world_size, "snapshot": "run", "drop_last": True}
        steps = (total - len(seen)) // (world_size * batch_size) - rng.randrange(2)
        states = []
        for rank in range(world_size):
            with follow(broker, topic, rank=rank, **options) as stream:
                if state:
                    stream.load_state_dict(state)
                batches = ids_of(islice(stream, steps))
                assert {len(ids) for ids in batches} == {batch_size}
                seen += chain(*batches)
                states.append(stream.state_dict())
        state = states[0]
        assert states == [state] * world_size
    with follow(broker, topic, shuffle=shuffle, decode=decode, idle_timeout=0) as last:
        last.load_state_dict(state)
        assert sorted(chain(seen, *ids_of(last))) == list(range(total))


def test_batches_are_full_until_the_topic_goes_quiet(broker, topic):
    publish(broker, topic, numbered(3))
    with follow(broker, topic, idle_timeout=0, drop_last=False) as stream:
        publish(broker, topic, numbered(3, 3), numbered(5, 6))
        assert [len(ids) for ids in ids_of(stream)] == [4, 4, 3]


def test_an_idle_partitions_carried_rows_go_into_the_next_batch(broker, topic):
    headrace.Admin(broker.address).create_topic(topic, partitions=2)
    publish(broker, topic, numbered(3), partition=1)
    with follow(broker, topic, idle_timeout=0, drop_last=True) as stream:
        assert ids_of(stream) == []
        publish(broker, topic, numbered(3, 3), partition=0)
        assert [sorted(ids) for ids in ids_of(stream)] == [[0, 1, 2, 3]]
