import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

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
    assert [list(batch) for batch in first] == [["id"], ["id"]]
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
