"""Producers that commit, abort and fence each other. Each `yield` is a restart."""

from copy import copy

from tests.support.apis import Api, Transactor, commit, committed, create_topic, ms
from tests.support.records import list_offset

TIME_MS = 1_700_000_000_000


def _await_markers(side, producer):
    side.until(lambda: not producer.state().startswith("Prepare"))


def transactions(side):
    rng, topic = side.rng, side.name
    create_topic(side, topic, 2, version=4)
    side.settle()
    # The longest timeout, since a transaction stays open while all the other scripts run.
    first, second = (Transactor(side, f"{side.name}-{name}", 900_000) for name in "ab")
    producers = [first, copy(first), second]  # Two share an id.
    first.init()
    second.init()
    for _ in range(2):
        for _ in range(120):
            _step(side, rng.choices(producers, [5, 1, 3])[0], topic)
        yield


def _step(side, producer, topic):
    rng, group = side.rng, side.name
    action = rng.choices(
        ["init", "add", "send", "offsets", "end", "read", "describe"], [1, 5, 7, 2, 3, 4, 1]
    )[0]
    if action == "init" or producer.epoch < 0:
        producer.init(bump=producer.epoch >= 0 and rng.random() < 0.4, version=rng.choice([3, 4]))
    elif action == "add":
        producer.add(topic, *rng.choice([(0,), (0,), (0, 1), (0, 5)]), version=rng.randrange(4))
    elif action == "send":
        with side.quietly():
            code = producer.send(
                topic, rng.randbytes(2), partition=rng.choice([0, 0, 0, 1]), timestamp=TIME_MS
            )
        side.note(f"send by {producer.id} in epoch {producer.epoch}", code)
    elif action == "offsets":
        if rng.random() < 0.8:
            producer.add_offsets(group, version=rng.randrange(4))
        producer.send_offset(group, topic, rng.randrange(100))
    elif action == "end":
        producer.end(rng.random() < 0.6, version=rng.randrange(4))
    elif action == "read":
        isolation = {"isolation_level": rng.randrange(2)}
        end = list_offset(side, topic, -1, **isolation).offset
        side.read(topic, rng.randint(0, end), **isolation)
        committed(side, group, topic, require_stable=rng.random() < 0.5)
    elif side.until(producer.state) != "Empty":
        with side.quietly():
            state = producer.describe()
        parts = [(t.topic, t.partitions) for t in state.topics if t.topic == topic]
        side.note("describe", (state.transaction_state, state.producer_epoch, parts))
    _await_markers(side, producer)


def bad_transactions(side):
    for id, timeout_ms in [("", 1000), (side.name, 0), (side.name, 10**9)]:
        Transactor(side, id, timeout_ms).init()
    stranger = Transactor(side, side.name)
    stranger.producer_id, stranger.epoch = 10**9, 0
    stranger.end(True)
    stranger.add_offsets("group")
    stranger.describe()
    stranger.init()
    stranger.producer_id += 1
    stranger.end(True)
    stranger.init(bump=True)
    side.call(
        Api.InitProducerId, 4, transactional_id=None, transaction_timeout=ms(0), producer_epoch=0
    )
    side.call(
        Api.ListTransactions, 1, state_filters=("Ongoing", "Odd"), producer_id_filters=(10**9,)
    )
    yield


def expiry(side):
    """It starts after the last restart, which makes both brokers look for expired things often."""
    yield
    yield
    topic = side.name
    create_topic(side, topic, version=4)
    side.settle()
    slow = Transactor(side, side.name, timeout_ms=2000)
    with side.quietly():
        slow.write(topic, b"late", commit=None, timestamp=TIME_MS)
        commit(side, side.name, topic, 1, version=2, retention_time=ms(1))
    side.until(lambda: slow.state() == "CompleteAbort")
    slow.end(True)
    slow.add(topic)
    slow.init(bump=True)
    side.read(topic, 0, isolation_level=1)
    side.until(lambda: committed(side, side.name, topic).committed_offset == -1)
    side.until(lambda: side.name not in [g.group_id for g in side.call(Api.ListGroups, 4).groups])
    commit(side, side.name, topic, 1, generation_id_or_member_epoch=1)
