import random

import pytest

from headrace_bench.harness.wire import WireConnection
from headrace_broker.errors import Code
from headrace_broker.kafka.fetch_parser import Fetch
from headrace_broker.kafka.fetch_session import FetchSession, FetchSessionBudget
from tests.support.apis import Api, Transactor, create_topic, delete_records
from tests.support.records import batch_of, fetch_fields, produce, values_in


@pytest.fixture(autouse=True)
def _create(wire, topic):
    create_topic(wire, topic, 4)


def summary(response):
    return {
        each.partition_index: (
            *(each.error_code, each.high_watermark, each.last_stable_offset, each.log_start_offset),
            values_in(each.records or b""),
        )
        for of_topic in response.responses
        for each in of_topic.partitions
    }


class Consumer:
    """A client of fetch sessions, which sends only the offsets that it has changed."""

    def __init__(self, wire, topic, **fields):
        self.wire, self.topic, self.fields = wire, topic, fields
        self.id, self.epoch, self.sent = 0, 0, {}

    def ask(self, offsets, **fields):
        changed = {index: at for index, at in offsets.items() if self.sent.get(index) != at}
        forgotten = [{"topic": self.topic, "partitions": [*self.sent.keys() - offsets.keys()]}]
        session = {"session_id": self.id, "session_epoch": self.epoch}
        fields = session | {"forgotten_topics_data": forgotten} | self.fields | fields
        self.sent, self.epoch = dict(offsets), self.epoch + 1
        return self.wire.send(Api.Fetch, 12, **fetch_fields(self.topic, changed, **fields))

    def fetch(self, offsets, **fields):
        response = self.ask(offsets, **fields)()
        assert response.error_code == 0
        self.id = response.session_id
        return summary(response)


def test_a_session_is_told_only_of_the_partitions_that_have_changed(broker, wire, topic):
    consumer, offsets = Consumer(wire, topic), dict.fromkeys(range(4), 0)
    assert len(consumer.fetch(offsets)) == 4
    assert consumer.id
    assert consumer.fetch(offsets) == {}
    answer = consumer.ask(offsets, wait_s=60)
    with WireConnection(broker.address) as other:
        produce(other, topic, batch_of(b"a"), partition=2)
    assert summary(answer()) == {2: (0, 1, 1, 0, [b"a"])}
    assert consumer.fetch(offsets) == {2: (0, 1, 1, 0, [b"a"])}  # It has not moved on.
    assert consumer.fetch(offsets | {2: 1}) == {}


def test_a_session_needs_its_own_id_epoch_and_connection(broker, wire, topic):
    (consumer := Consumer(wire, topic)).fetch({0: 0})

    def code(wire, id, epoch):
        fields = fetch_fields(topic, {}, session_id=id, session_epoch=epoch)
        return wire.call(Api.Fetch, 12, **fields).error_code

    with WireConnection(broker.address) as other:
        assert code(other, consumer.id, 1) == Code.FETCH_SESSION_ID_NOT_FOUND
    assert code(wire, consumer.id - 1, 1) == Code.FETCH_SESSION_ID_NOT_FOUND
    assert code(wire, consumer.id, 2) == Code.INVALID_FETCH_SESSION_EPOCH
    assert [code(wire, consumer.id, epoch) for epoch in (1, -1)] == [0, 0]
    assert code(wire, consumer.id, 2) == Code.FETCH_SESSION_ID_NOT_FOUND


@pytest.mark.parametrize("isolation_level", [0, 1])
def test_what_a_connection_remembers_never_changes_an_answer(broker, wire, topic, isolation_level):
    """A session, and a connection that has none, are compared with a new connection each time."""
    rng, offsets, known = random.Random(isolation_level), {0: 0}, {}
    (transactor := Transactor(wire, topic)).init()

    def make_again():
        transactor.init()
        wire.delete_topic(topic)
        create_topic(wire, topic, rng.randint(3, 4))

    changes = {
        lambda: produce(wire, topic, batch_of(rng.randbytes(4)), partition=rng.randrange(3)): 5,
        lambda: transactor.add(topic, 1) or transactor.send(topic, b"open", partition=1): 2,
        lambda: transactor.end(rng.random() < 0.5): 2,
        lambda: delete_records(wire, topic, -1): 1,
        lambda: offsets.update({rng.randrange(1, 5): 0}): 2,
        lambda: offsets.pop(rng.randrange(1, 5), None): 2,
        lambda: offsets.update({i: max(known[i][1], 0) for i in offsets.keys() & known}): 6,
        make_again: 0.4,
    }
    with WireConnection(broker.address) as first, WireConnection(broker.address) as second:
        consumer = Consumer(first, topic, isolation_level=isolation_level)
        for _ in range(300):
            rng.choices([*changes], changes.values())[0]()
            fields = fetch_fields(topic, offsets, isolation_level=isolation_level)
            with WireConnection(broker.address) as new:
                expected = summary(new.call(Api.Fetch, 12, **fields))
            assert summary(second.call(Api.Fetch, 12, **fields)) == expected
            known = {index: (*known[index][:-1], []) for index in offsets.keys() & known}
            known |= consumer.fetch(offsets)
            assert known == expected


def test_a_topic_that_is_listed_twice_is_answered_once(wire, topic):
    produce(wire, topic, batch_of(b"a"), partition=1)
    fields = fetch_fields(topic, {2: 0, 1: 0})
    fields["topics"] += fetch_fields(topic, {0: 0, 1: 0})["topics"]
    for _ in range(2):
        [answer] = wire.call(Api.Fetch, 12, **fields).responses
        found = [(each.partition_index, values_in(each.records)) for each in answer.partitions]
        assert found == [(2, []), (1, [b"a"]), (0, [])]


def test_a_session_past_the_budget_is_declined_and_a_closed_one_returns_its_memory():
    budget = FetchSessionBudget(free_bytes=12_000)

    def stays(session, partitions):
        wanted = [(index, -1, 0, 1) for index in range(partitions)]
        session.begin(Fetch(0, 0, 0, False, 0, 0, [("t", wanted)], []), 12)
        session.end_request()
        return bool(session.id)

    first, second = FetchSession(budget), FetchSession(budget)
    assert (stays(first, 10), stays(second, 10), stays(first, 5)) == (True, False, True)
    assert stays(second, 10)
    first.close()
    second.close()
    assert budget.free_bytes == 12_000
