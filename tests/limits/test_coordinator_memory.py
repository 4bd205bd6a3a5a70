"""What groups and transactional ids make the broker keep is bounded in bytes."""

from itertools import count

import pytest

import headrace
from headrace.units import KIB, MIB
from headrace_bench.harness.wire import WireConnection
from headrace_broker.errors import Code
from tests.support.apis import Api, Transactor, commit, committed, create_topic, ms
from tests.support.commands import eventually

FULL, TOO_LARGE = Code.GROUP_MAX_SIZE_REACHED, Code.INVALID_COMMIT_OFFSET_SIZE
SMALL = {"max_group_memory": "4MiB", "max_transaction_memory": "1MiB"}
NOTE = "n" * 4000


def join(wire, group, metadata=b"", member_id=""):
    return wire.call(
        Api.JoinGroup,
        3,
        group_id=group,
        member_id=member_id,
        session_timeout=ms(600_000),
        rebalance_timeout=ms(600_000),
        protocol_type="consumer",
        protocols=[{"name": "range", "metadata": metadata}],
    )


def sync(wire, group, joined, assignment=b""):
    assignments = [{"member_id": joined.member_id, "assignment": assignment}]
    member = {"member_id": joined.member_id, "generation_id": joined.generation_id}
    return wire.call(Api.SyncGroup, 2, group_id=group, assignments=assignments, **member).error_code


def leave(wire, group, joined):
    return wire.call(Api.LeaveGroup, 2, group_id=group, member_id=joined.member_id).error_code


def beat(wire, group, *topics, **fields):
    fields = {"member_id": "m", "member_epoch": 0, "topic_partitions": []} | fields
    fields |= {"rebalance_timeout": ms(60_000), "subscribed_topic_names": topics}
    return wire.call(Api.ConsumerGroupHeartbeat, 1, group_id=group, **fields)


def commit_notes(wire, group):
    return max(commit(wire, group, "t", 1, partition=n, metadata=NOTE) for n in range(25))


def commit_notes_in_transaction(wire, group):
    producer = Transactor(wire, group)
    assert producer.init() == producer.add_offsets(group) == 0
    notes = [
        {"partition_index": n, "committed_offset": 1, "committed_metadata": NOTE} for n in range(25)
    ]
    return producer.send_offset(group, "t", 1, topics=[{"name": "t", "partitions": notes}])


def assign_much(wire, group):
    return (joined := join(wire, group)).error_code or sync(wire, group, joined, bytes(100 * KIB))


LONG_NAMES = [f"{n}{'x' * 200}" for n in range(500)]
WAYS = {
    "metadata": (lambda wire, group: join(wire, group, bytes(100 * KIB)).error_code, FULL),
    "assignments": (assign_much, FULL),
    "subscriptions": (lambda wire, group: beat(wire, group, *LONG_NAMES).error_code, FULL),
    "assigned partitions": (lambda wire, group: beat(wire, group, "t").error_code, FULL),
    "offsets": (commit_notes, TOO_LARGE),
    "pending offsets": (commit_notes_in_transaction, TOO_LARGE),
    "group ids": (lambda wire, group: commit(wire, group * 8000, "t", 1), TOO_LARGE),
}


def first_refusal(attempt, *, within):
    """Return how many attempts worked, and the code of the next."""
    return next(((n, code) for n in range(within) if (code := attempt(n))), (within, None))


@pytest.mark.parametrize("way", WAYS)
def test_full_memory_refuses_new_groups_and_lets_the_others_commit_and_rebalance(start, way):
    fill, expected = WAYS[way]
    with WireConnection((broker := start(**SMALL)).address) as wire:
        create_topic(wire, "t", 200)
        assert not commit(wire, "old", "t", 1)
        taken, code = first_refusal(lambda n: fill(wire, f"g{n:03}"), within=100)
        assert (taken > 5, code) == (True, expected)
        assert not commit(wire, "old", "t", 2, metadata="longer than before")
        assert not sync(wire, "old", join(wire, "old", bytes(KIB)), bytes(KIB))
    assert "has reached its max_group_memory" in broker.log


def test_one_group_cannot_take_all_with_the_default_limit(wire, topic):
    assert join(wire, topic, bytes(40 * MIB)).error_code == FULL
    joined = join(wire, topic, b"small")
    assert join(wire, topic, bytes(40 * MIB), joined.member_id).error_code == FULL
    assert sync(wire, topic, joined, bytes(40 * MIB)) == FULL
    assert not sync(wire, topic, joined := join(wire, topic, b"small", joined.member_id))
    assert not leave(wire, topic, joined)


def test_memory_comes_back_when_members_leave_and_groups_are_deleted(start):
    with WireConnection((broker := start(**SMALL)).address) as wire:
        create_topic(wire, "t", 25)
        for n in range(40):  # Each kind comes to more than the limit in all.
            joined = join(wire, f"classic{n}", bytes(50 * KIB))
            assert not sync(wire, f"classic{n}", joined, bytes(50 * KIB))
            assert not leave(wire, f"classic{n}", joined)
            assert not beat(wire, f"modern{n}", *LONG_NAMES).error_code
            assert not beat(wire, f"modern{n}", member_epoch=-1).error_code
            assert not commit_notes_in_transaction(wire, "aborted")  # The next init aborts it.
            assert not commit_notes(wire, "deleted")
            headrace.Admin(broker.address).delete_group("deleted")


def test_what_is_stored_loads_and_commits_under_a_limit_that_it_exceeds(start):
    with WireConnection((broker := start()).address) as wire:
        create_topic(wire, "t", 200)
        assert not commit_notes(wire, "offsets")
        assert not sync(wire, "classic", joined := join(wire, "classic", bytes(MIB)))
        epoch = beat(wire, "modern", "t", *LONG_NAMES).member_epoch
        producer = Transactor(wire, "x" * 30_000)
        assert producer.init() == producer.add("t") == producer.add_offsets("offsets") == 0
    broker.stop()
    broker = start(max_group_memory="64KiB", max_transaction_memory="64KiB")
    with WireConnection(broker.address) as wire:
        assert committed(wire, "offsets", "t", 24).metadata == NOTE
        assert not commit_notes(wire, "offsets")
        assert not sync(wire, "classic", join(wire, "classic", bytes(MIB), joined.member_id))
        assert not beat(wire, "modern", "t", *LONG_NAMES, member_epoch=epoch).error_code
        producer.wire = wire
        assert producer.send_offset("offsets", "t", 7) == producer.end(True) == 0
        eventually(lambda: committed(wire, "offsets", "t").committed_offset == 7)
        assert commit(wire, "new", "t", 1) == TOO_LARGE


def test_transactional_ids_and_their_partitions_are_bounded_and_transactions_still_end(start):
    with WireConnection((broker := start(**SMALL)).address) as wire:
        create_topic(wire, "t", 400)
        (old := Transactor(wire, "old")).write("t", b"a", commit=None)
        assert old.add("t", *range(400)) == Code.POLICY_VIOLATION
        ids = (f"{n}{'x' * 30_000}" for n in count())
        taken, code = first_refusal(lambda _: Transactor(wire, next(ids)).init(), within=40)
        assert (taken > 5, code) == (True, Code.POLICY_VIOLATION)
        assert old.add("t", 1) == old.end(True) == old.init() == 0
        old.write("t", b"b")
    assert "max_transaction_memory" in broker.log
