"""From training on a snapshot to following the topic."""

import json
import time

import pyarrow as pa
import pytest

import headrace
from tests.support.commands import eventually, succeeds
from tests.support.events import metric, produce, produce_json
from tests.support.tables import ids_of, numbered, publish

LIVE = {"decode": "json", "follow": True, "idle_timeout": 0.2}


def numbers(start, end):
    return [{"id": number} for number in range(start, end)]


def all_ids(stream):
    return [id for batch in ids_of(stream) for id in batch]


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("decode", ["json", None])
def test_a_follower_goes_on_with_the_first_row_after_a_finished_stream(
    broker, topic, sets_epoch, decode
):
    def write(start, end):
        if decode:
            return produce_json(broker, topic, numbers(start, end))
        return publish(broker, topic, numbered(end - start, start))

    write(0, 10)
    with headrace.Stream(broker.address, topic, batch_size=4, decode=decode, shuffle=True) as past:
        if sets_epoch:
            past.set_epoch(0)
        *unfinished, _ = [past.state_dict() for _ in past]
        finished = json.loads(json.dumps(past.state_dict()))
    write(10, 15)
    with headrace.Stream(broker.address, topic, batch_size=2, **LIVE | {"decode": decode}) as live:
        with pytest.raises(headrace.InvalidArgument, match="middle of an epoch"):
            live.load_state_dict(unfinished[-1])
        live.load_state_dict(finished)
        write(15, 18)
        assert all_ids(live) == [*range(10, 18)]


def test_a_follower_gets_the_rows_that_until_left_out_and_later_ones_however_late(broker, topic):
    now_ms, hours_ago = int(time.time() * 1000), [5, 1, 4, 0, 9]
    when = {"timestamp": lambda n: now_ms - hours_ago[n] * 3_600_000}
    produce_json(broker, topic, numbers(0, 4), **when)
    with headrace.Stream(broker.address, topic, batch_size=9, decode="json", until="2h") as past:
        assert all_ids(past) == [0, 2]
        state = past.state_dict()
    produce_json(broker, topic, numbers(4, 5), timestamp=lambda _: now_ms - 9 * 3_600_000)
    with headrace.Stream(broker.address, topic, batch_size=3, **LIVE) as live:
        live.load_state_dict(state)
        assert all_ids(live) == [1, 3, 4]


def test_since_now_starts_at_the_end_with_the_latest_records_columns(broker, topic):
    produce_json(broker, topic, [{"id": 0, "label": 0.5}])
    with headrace.Stream(
        broker.address, topic, batch_size=1, since="now", format="arrow", **LIVE
    ) as live:
        produce_json(broker, topic, numbers(1, 2), timestamp=lambda _: int(time.time() - 60) * 1000)
        assert [batch.to_pylist() for batch in live] == [[{"id": 1, "label": None}]]


def test_a_new_field_is_reported_once_and_wider_values_do_not_end_the_job(broker, topic, caplog):
    produce_json(broker, topic, [{"price": 10, "label": None}])
    with headrace.Stream(broker.address, topic, batch_size=1, format="arrow", **LIVE) as live:
        rows = list(live)
        for _ in range(2):
            produce_json(broker, topic, [{"price": 9.99, "label": "a", "new": 1}])
            rows += live
        state = live.state_dict()
    assert [row.to_pylist()[0] for row in rows] == [
        {"price": 10, "label": None},
        *[{"price": 9.99, "label": "a"}] * 2,
    ]
    assert ["new field 'new'" in message for message in caplog.messages] == [True]
    with headrace.Stream(broker.address, topic, batch_size=1, format="arrow", **LIVE) as resumed:
        resumed.load_state_dict(state)
        assert resumed.schema == pa.schema({"price": "float64", "label": "string"})


def test_a_follower_counts_each_skipped_record_once(broker, topic):
    produce(broker, topic, ['{"id": 0}', "oops"])
    options = LIVE | {"on_error": "skip", "drop_last": True}
    with headrace.Stream(broker.address, topic, batch_size=2, **options) as live:
        ids = all_ids(live)
        for number in (1, 2, 3):
            produce(broker, topic, [json.dumps({"id": number}), '{"id": "x"}'])
            ids += all_ids(live)
        assert ids == [0, 1, 2, 3]
        assert live.skipped_by_cause == {"not JSON": 1, "field 'id' is not int64": 3}


def test_lag_is_the_undelivered_rows_and_the_age_of_the_oldest(broker, topic):
    now_ms = int(time.time() * 1000)
    produce_json(broker, topic, numbers(0, 10), timestamp=lambda n: now_ms - (10 - n) * 1_000_000)
    with headrace.Stream(broker.address, topic, batch_size=4, **LIVE) as live:
        assert (live.lag.rows, live.lag.seconds) == (10, pytest.approx(10_000, abs=100))
        next(batches := iter(live))
        produce_json(broker, topic, numbers(10, 15))
        assert (live.lag.rows, live.lag.seconds) == (11, pytest.approx(6000, abs=100))
        eventually(lambda: 11 in metric(broker, "trainer_lag_rows"))
        assert "11 rows, 6,0" in succeeds("top", "--once", "--broker", broker.address)
        next(batches)
        assert (live.lag.rows, live.lag.seconds) == (7, pytest.approx(2000, abs=100))
        list(batches)
        assert (live.lag.rows, live.lag.seconds) == (0, 0)


def test_the_lag_of_a_table_topic_is_in_rows(broker, topic):
    publish(broker, topic, numbered(10))
    with headrace.Stream(broker.address, topic, batch_size=4, follow=True) as live:
        publish(broker, topic, numbered(500))
        assert live.lag.rows == 510


def test_a_follower_takes_the_finished_streams_columns_and_widens_them(broker, topic):
    old_ms = int(time.time() - 9000) * 1000
    produce(broker, topic, ["junk"], timestamp=lambda _: old_ms - 10**8)
    produce_json(broker, topic, [{"id": 0, "x": 1}], timestamp=lambda _: old_ms)
    produce_json(broker, topic, [{"id": 1, "x": 1.5, "new": 1}])
    options = {"batch_size": 1, "format": "arrow", "decode": "json"}
    with headrace.Stream(broker.address, topic, since="1d", until="1h", **options) as past:
        list(past)
        state = past.state_dict()
    with headrace.Stream(broker.address, topic, **options | LIVE) as live:
        live.load_state_dict(state)
        assert [batch.to_pylist() for batch in live] == [[{"id": 1, "x": 1.5}]]


def test_a_widening_never_renumbers_the_rows_that_await_a_batch(broker, topic):
    options, ids = LIVE | {"on_error": "skip", "drop_last": True, "format": "arrow"}, []
    labels = [None] * 4 + ["a", 1] + [None] * 5 + ["a"] * 10
    rows = [{"id": id, "label": label} for id, label in enumerate(labels)]
    produce_json(broker, topic, rows[:4])
    with headrace.Stream(broker.address, topic, batch_size=4, **options) as live:
        for later in (rows[4:11], rows[11:], []):
            ids += [id for batch in live for id in batch["id"].to_pylist()]
            produce_json(broker, topic, later)
        assert live.skipped == 1
    assert sorted(ids) == [id for id in range(21) if id != 5]
