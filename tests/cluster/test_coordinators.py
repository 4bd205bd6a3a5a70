"""Groups and transactions, when their coordinator or a partition's leader changes."""

from contextlib import ExitStack

import pytest

from headrace_bench.harness.wire import WireConnection
from headrace_broker.errors import Code
from tests.support.apis import Api, Transactor, commit, committed, ms
from tests.support.clusters import (
    coordinator_of,
    create_on,
    placement,
    read,
    status,
    wait_until_whole,
    wipe_hot_tier,
    write,
)
from tests.support.commands import eventually
from tests.support.records import list_offset

AGAIN = (Code.COORDINATOR_LOAD_IN_PROGRESS, Code.COORDINATOR_NOT_AVAILABLE, Code.NOT_COORDINATOR)


@pytest.fixture
def connect(cluster):
    with ExitStack() as stack:
        yield lambda node_id: stack.enter_context(WireConnection(cluster.brokers[node_id].address))


def patiently(ask):
    """Return the first code that a client would not retry on."""
    return eventually(lambda: (code := ask()) not in AGAIN and [code])[0]


class Roaming(Transactor):
    """It sends each request where it belongs, by the word of a broker that stays up."""

    def __init__(self, cluster, connect, id, guide, **options):
        super().__init__(None, id, **options)
        self._connect, self._guide = connect, cluster.brokers[guide]

    @property
    def coordinator(self):
        return coordinator_of(self._guide, self.id, is_transaction=True)

    def ask(self, step, *arguments):
        def once():
            self.wire = self._connect(self.coordinator)
            return step(*arguments)

        return patiently(once)

    def put(self, topic, value, partition=0):
        assert not self.ask(self.add, topic, partition)
        return self.put_again(topic, value, partition)

    def put_again(self, topic, value, partition=0):
        def once():
            self.wire = self._connect(placement(self._guide, topic, partition).leader_id)
            code = self.send(topic, value, partition=partition)
            return code != Code.NOT_ENOUGH_REPLICAS and [code]

        return eventually(once)[0]


def transactor(cluster, connect, topic, **options):
    """Return a producer, its coordinator, and the two other brokers."""
    first = coordinator_of(cluster.brokers[0], topic, is_transaction=True)
    others = [id for id in cluster.brokers if id != first]
    producer = Roaming(cluster, connect, topic, others[1], **options)
    assert not producer.ask(producer.init)
    return producer, first, others


def is_stable(wire, topic):
    stable, end = (list_offset(wire, topic, -1, isolation_level=n) for n in (1, 0))
    return not end.error_code and stable.offset == end.offset


def test_a_group_keeps_its_offsets_and_its_members_when_it_moves(cluster, connect, topic):
    create_on(cluster.brokers[0], topic, (0, 1, 2))
    old = coordinator_of(cluster.brokers[0], topic)
    other = (old + 1) % 3
    assert commit(connect(other), topic, topic, 1) == Code.NOT_COORDINATOR
    assert not patiently(lambda: commit(connect(old), topic, topic, 7))
    protocols = {"protocol_type": "other", "protocols": [{"name": "p", "metadata": b""}]}
    joining = {"group_id": topic, "member_id": "", "session_timeout": ms(30_000), **protocols}
    joined = connect(old).call(Api.JoinGroup, 0, **joining)
    member = {"group_id": topic, "member_id": joined.member_id, "generation_id": 1}
    assert not connect(old).call(Api.SyncGroup, 0, assignments=[], **member).error_code
    assert cluster.brokers[old].stop() == 0
    wire = connect(coordinator_of(cluster.brokers[other], topic))
    assert not patiently(lambda: wire.call(Api.Heartbeat, 0, **member).error_code)
    assert committed(wire, topic, topic).committed_offset == 7


def test_whoever_waits_for_a_group_that_moves_is_sent_after_it(cluster, connect, topic):
    old = coordinator_of(cluster.brokers[0], topic)
    protocols = {"protocol_type": "other", "protocols": [{"name": "p", "metadata": b""}]}
    joining = {"group_id": topic, "member_id": "", "session_timeout": ms(30_000), **protocols}
    assert not patiently(lambda: connect(old).call(Api.JoinGroup, 0, **joining).error_code)
    answer, wire = connect(old).send(Api.JoinGroup, 0, **joining), connect(old)
    eventually(lambda: len(wire.call(Api.DescribeGroups, 0, groups=(topic,)).groups[0].members) > 1)
    cluster.brokers[old].process.terminate()
    assert answer().error_code == Code.NOT_COORDINATOR
    assert cluster.brokers[old].stop() == 0


def test_a_transaction_goes_on_under_new_leaders_and_a_new_coordinator(cluster, connect, topic):
    producer, old, others = transactor(cluster, connect, topic)
    create_on(cluster.brokers[0], topic, (old, *others), (*others, old))
    assert not producer.put(topic, b"aborted")
    assert not producer.ask(producer.end, False)
    assert not producer.put(topic, b"before")
    assert not producer.ask(producer.add_offsets, topic)
    group_wire = lambda: connect(coordinator_of(cluster.brokers[others[0]], topic))  # noqa: E731
    producer.wire = group_wire()
    assert not patiently(lambda: producer.send_offset(topic, topic, 5))
    assert cluster.brokers[old].stop() == 0
    assert not producer.put_again(topic, b"after")
    assert not producer.put(topic, b"elsewhere", 1)
    assert read(cluster.address, topic) == []
    assert not producer.ask(producer.end, True)
    assert [read(cluster.address, topic, n) for n in (0, 1)] == [
        [b"before", b"after"],
        [b"elsewhere"],
    ]
    assert committed(group_wire(), topic, topic).committed_offset == 5


def test_a_leader_takes_no_write_that_the_coordinator_does_not_know_of(cluster, connect, topic):
    producer, _, others = transactor(cluster, connect, topic)
    create_on(cluster.brokers[0], topic, tuple(others))
    assert producer.put_again(topic, b"never added") == Code.INVALID_TXN_STATE
    assert not producer.put(topic, b"kept")
    assert not producer.ask(producer.end, True)
    assert producer.put_again(topic, b"late") == Code.INVALID_TXN_STATE
    assert not producer.put(topic, b"of a zombie")
    successor = Roaming(cluster, connect, topic, others[0])
    assert not successor.ask(successor.init)
    assert producer.put_again(topic, b"fenced") == Code.INVALID_PRODUCER_EPOCH
    assert is_stable(connect(others[0]), topic)
    assert read(cluster.address, topic) == [b"kept"]


def test_an_abort_reaches_a_partition_that_was_down_with_its_coordinator_gone(
    cluster, connect, topic
):
    producer, old, (away, stays) = transactor(cluster, connect, topic, timeout_ms=1500)
    create_on(cluster.brokers[0], topic, (stays,), (away,))
    for partition in (0, 1):
        assert not producer.put(topic, b"timed out", partition)
    assert cluster.brokers[away].stop() == 0
    wire = connect(stays)
    eventually(lambda: is_stable(wire, topic))  # The partition that is down does not delay it.
    assert cluster.brokers[old].stop() == 0
    cluster.start(away)
    write(cluster.address, topic, [b"plain"], 1)
    eventually(lambda: read(cluster.address, topic, 1) == [b"plain"])


def test_a_transaction_that_may_have_lost_records_cannot_commit(cluster, connect, topic):
    producer, old, (loser, stays) = transactor(cluster, connect, topic)
    create_on(cluster.brokers[0], topic, (stays,), (loser,))
    for partition in (0, 1):
        assert not producer.put(topic, b"half", partition)
    cluster.brokers[loser].kill()
    wipe_hot_tier(cluster.brokers[loser])
    cluster.start(loser)
    wait_until_whole(cluster)
    [lost] = [each for each in status(cluster.brokers[old])["partitions"] if each["topic"] == topic]
    assert (lost["partition"], lost["leader"]) == (1, loser)
    assert producer.ask(producer.end, True) == Code.PRODUCER_FENCED
    assert is_stable(connect(stays), topic)
    assert [read(cluster.address, topic, n) for n in (0, 1)] == [[], []]


def test_offsets_beyond_a_loss_do_not_make_a_group_skip(cluster, connect, topic):
    keeper = coordinator_of(cluster.brokers[0], topic)
    create_on(cluster.brokers[0], topic, (loser := (keeper + 1) % 3,))
    write(cluster.address, topic, [b"spilled"])
    cluster.brokers[loser].wait_until_spilled()
    assert not patiently(lambda: commit(connect(keeper), topic, topic, 40))
    cluster.brokers[loser].kill()
    wipe_hot_tier(cluster.brokers[loser])
    cluster.start(loser)
    wait_until_whole(cluster)
    assert committed(connect(keeper), topic, topic).committed_offset == 1
    assert not commit(connect(keeper), topic, topic, 40)
    assert committed(connect(keeper), topic, topic).committed_offset == 40


def test_brokers_never_hand_out_the_same_producer_id(cluster, connect):
    ids = [connect(n % 3).new_producer()["producer_id"] for n in range(9)]
    assert len(set(ids)) == len(ids)
