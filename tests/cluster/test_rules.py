"""The rules of placement and assignment, which need no broker."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_broker.metadata.assignment import rebalanced, spread
from headrace_broker.metadata.partition_state import (
    NO_LEADER,
    IsrPolicy,
    ReplicaLogEnd,
    after_restart,
    initial_state,
    moving_to,
    preferred,
    reconciled,
    with_isr,
)

TWO = IsrPolicy(min_in_sync=2)


def settled(placement, *live, policy=TWO, stopping=()):
    return reconciled(placement, policy, live=live, stopping=stopping, now_ms=1)


def test_if_all_lost_their_hot_tiers_the_longest_log_of_the_last_epoch_leads():
    placement = settled(initial_state((0, 1, 2)))
    for log_end in (ReplicaLogEnd(3, 900, 0), ReplicaLogEnd(4, 500, 1)):
        placement = after_restart(placement, log_end.node_id, log_end)
    assert settled(placement, 0, 1).leader == NO_LEADER  # The third may still have everything.
    placement = settled(after_restart(placement, 2, ReplicaLogEnd(4, 400, 2)), 0, 1, 2)
    assert (placement.leader, placement.isr, placement.loss.end_offset) == (1, (1,), 500)
    assert placement.loss.leader_epoch == placement.leader_epoch


def test_a_replica_that_left_while_writes_went_on_is_not_elected_unless_that_is_allowed():
    placement = settled(settled(initial_state((0, 1, 2)), 0, 1))
    assert settled(placement, 2).leader == NO_LEADER
    unclean = settled(placement, 2, policy=IsrPolicy(2, unclean=True))
    assert (unclean.leader, bool(unclean.loss.elected_ms)) == (2, True)


@pytest.mark.parametrize("policy", [IsrPolicy(1), IsrPolicy(1, unclean=True)])
def test_a_replica_that_is_behind_is_elected_before_one_that_has_lost_its_disk(policy):
    placement = settled(initial_state((0, 1)), 0, policy=policy)
    placement = after_restart(placement, 0, ReplicaLogEnd(-1, 0, 0))
    assert settled(placement, 0, 1, policy=policy).leader == 1
    assert settled(placement, 0, policy=policy).leader == (0 if policy.unclean else NO_LEADER)


def test_a_replica_that_left_once_writes_had_stopped_is_elected_with_no_loss():
    placement = settled(settled(settled(initial_state((0, 1, 2)), 0, 1), 0), 1)
    assert (placement.leader, placement.loss.elected_ms) == (1, 0)


def test_the_last_replica_in_sync_leads_until_it_has_stopped():
    assert settled(initial_state((0, 1)), 0, 1, stopping=[0]).leader == 1
    assert settled(initial_state((0, 1)), 0, stopping=[0]).leader == 0


@pytest.mark.parametrize("seed", range(200))
def test_no_leader_lacks_a_committed_record_unless_a_loss_is_reported(seed):
    """A log is a count of records, which a follower copies before it is counted as in sync."""
    chance, nodes = random.Random(seed), range(4)
    policy = IsrPolicy(chance.choice([1, 2]))
    placement, live, ends, committed = initial_state((0, 1, 2)), set(nodes), Counter(), 0
    for _ in range(150):
        old, node, step = placement, chance.choice(nodes), chance.randrange(8)
        is_leader = old.leader in live
        if step == 0:
            live.discard(node)
        elif step == 1 and node not in live:
            has_lost = chance.random() < 0.3
            ends[node] = chance.randint(0, ends[node]) if has_lost else ends[node]
            placement = after_restart(
                old, node, ReplicaLogEnd(0, ends[node], node) if has_lost else None
            )
            live.add(node)
        elif step == 2 and is_leader and live >= set(old.isr):
            if len(old.isr) >= policy.effective_min_isr(old) and not old.elr:
                committed += 1
                ends.update({each: committed - ends[each] for each in old.isr})
        elif step == 3 and is_leader and node in live and node in old.all_replicas:
            ends[node] = ends[old.leader]
            placement = with_isr(old, {*old.isr, node}, policy)
        elif step == 4 and is_leader and node != old.leader:
            placement = with_isr(old, set(old.isr) - {node}, policy)
        elif step == 5:
            target = chance.choice([None, tuple(chance.sample(nodes, chance.randint(1, 3)))])
            placement = moving_to(old, target) or old
        else:
            placement = settled(old, *live, policy=policy)
            placement = preferred(placement) if step == 6 else placement
        if placement.loss != old.loss:
            assert not any(ends[each] >= committed for each in old.elr)
            committed = ends[placement.leader]
        assert all(ends[each] >= committed for each in placement.isr + placement.elr)
        assert placement.leader == NO_LEADER or placement.leader in placement.isr
        assert placement.leader == old.leader or placement.leader_epoch > old.leader_epoch
        assert set(placement.isr + placement.elr) <= set(placement.all_replicas)


racks_of = st.lists(st.sampled_from("abc"), min_size=3, max_size=9).map(
    lambda r: dict(enumerate(r))
)


def assert_spread_over_racks(replicas, racks):
    assert len(set(replicas)) == len(replicas)
    assert len({racks[each] for each in replicas}) == min(len(replicas), len(set(racks.values())))


@given(racks_of, st.integers(1, 3), st.integers(0, 50))
def test_new_partitions_take_turns_to_lead_and_use_every_rack(racks, factor, start):
    placed = spread(3 * len(racks), factor, racks, start=start)
    assert Counter(replicas[0] for replicas in placed) == dict.fromkeys(racks, 3)
    for replicas in placed:
        assert len(replicas) == factor
        assert_spread_over_racks(replicas, racks)


@given(racks_of, st.integers(1, 3), st.integers(1, 30))
def test_a_rebalance_empties_the_drained_mends_the_racks_and_then_rests(racks, factor, count):
    current = dict(enumerate(spread(count, factor, dict.fromkeys([0, 1, 99], "a"), start=0)))
    current |= rebalanced(current, racks)
    for replicas in current.values():
        assert len(replicas) == factor
        assert_spread_over_racks(replicas, racks)
    assert rebalanced(current, racks) == {}
    if len(set(racks.values())) == 1:
        held = Counter(each for replicas in current.values() for each in replicas)
        assert max(held.values()) - min(held[each] for each in racks) <= 1


def test_a_drain_moves_nothing_else():
    current = {"a": (0, 1), "b": (1, 2), "c": (1, 0)}
    assert rebalanced(current, dict.fromkeys([0, 1, 3], "rack"), even=False) == {"b": (1, 3)}
