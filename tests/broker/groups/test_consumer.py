"""KIP-848's promises, under any order of heartbeats, lost answers, restarts and new topics."""

import random
from collections import Counter
from uuid import UUID

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_broker.errors import ApiError
from headrace_broker.groups.assignors import assign_range, assign_uniform
from headrace_broker.groups.consumer import HeartbeatRequest
from headrace_broker.groups.group_metadata import GroupMetadataManager, Limits

LIMITS = Limits(session_ms=45_000, retention_ms=10**9, max_groups=100, max_group_size=100)


def sees_all(user, host, topic):
    return True


TOPICS = [UUID(int=number) for number in range(4)]
SIZES = st.fixed_dictionaries(dict.fromkeys(TOPICS, st.integers(1, 9)))


def counts(assignment):
    return sorted(map(len, assignment.values()))


@given(SIZES, st.lists(st.sets(st.sampled_from(TOPICS)), min_size=1, max_size=6))
@pytest.mark.parametrize("assign", [assign_uniform, assign_range])
def test_each_partition_goes_to_one_of_its_subscribers(assign, sizes, topics):
    subscriptions, assignment = {}, {}
    for number, each in enumerate(topics):
        subscriptions[str(number)] = each
        assignment = assign(sizes, subscriptions, assignment)
    owners = Counter(part for parts in assignment.values() for part in parts)
    assert owners == {(t, n): 1 for t in set().union(*topics) for n in range(sizes[t])}
    assert all(t in subscriptions[member] for member, parts in assignment.items() for t, _ in parts)


@given(SIZES, st.integers(1, 7))
def test_a_new_member_takes_its_share_and_nothing_else_moves(sizes, members):
    before = assign_uniform(sizes, dict.fromkeys(map(str, range(members)), TOPICS), {})
    after = assign_uniform(sizes, dict.fromkeys([*before, "new"], TOPICS), before)
    assert counts(after)[-1] - counts(after)[0] <= 1
    assert all(after[member] <= before[member] for member in before)


class Client:
    def __init__(self, id):
        self.id, self.epoch, self.owned, self.told = id, 0, frozenset(), frozenset()

    def beat(self, coordinator, catalog, *, now_ms=0, lost=False):
        whole = {"rebalance_ms": 10_000, "topic_regex": "t.*", "owned": self.owned}
        try:
            answer = coordinator.heartbeat(
                "g", HeartbeatRequest(self.id, self.epoch, **whole), catalog, now_ms=now_ms
            )
        except ApiError:
            self.__init__(self.id)
            return
        if not lost:
            self.epoch, self.told = answer.epoch, frozenset(answer.assigned)
            self.owned |= self.told  # Giving up takes it longer.


@pytest.mark.parametrize("seed", range(30))
def test_no_partition_ever_has_two_owners_and_all_find_one(seed):
    rng, coordinator, clients = random.Random(seed), GroupMetadataManager(LIMITS, sees_all), []
    catalog = {"t0": (TOPICS[0], 5), "other": (UUID(int=9), 3)}
    for step in range(300):
        choice = rng.random()
        if choice < 0.05 or not clients:
            clients.append(Client(str(step)))
            clients[-1].beat(coordinator, catalog)
        elif choice < 0.08:
            leaver = clients.pop(rng.randrange(len(clients)))
            if leaver.id in coordinator.groups["g"].members:
                coordinator.heartbeat("g", HeartbeatRequest(leaver.id, -1), catalog, now_ms=0)
        elif choice < 0.11:
            name = f"t{(number := rng.randrange(4))}"
            catalog = catalog | {name: (TOPICS[number], catalog.get(name, (0, 0))[1] + 2)}
        elif choice < 0.14:
            stored = {
                k: msgspec.msgpack.encode(v) for k, v in coordinator.groups["g"].stored().items()
            }
            (coordinator := GroupMetadataManager(LIMITS, sees_all)).restore("g", stored, now_ms=0)
        elif choice < 0.4:
            client = rng.choice(clients)
            client.owned = client.told
        else:
            rng.choice(clients).beat(coordinator, catalog, lost=rng.random() < 0.1)
        assert max(Counter(p for each in clients for p in each.owned).values(), default=1) == 1
    for client in clients * 5:
        client.owned = client.told
        client.beat(coordinator, catalog)
    wanted = {
        (id, n) for name, (id, size) in catalog.items() for n in range(size) if name != "other"
    }
    assert not clients or {part for each in clients for part in each.owned} == wanted


def test_a_member_that_is_silent_or_will_not_let_go_is_removed():
    coordinator, catalog = GroupMetadataManager(LIMITS, sees_all), {"t": (TOPICS[0], 2)}
    stubborn, patient = Client("stubborn"), Client("patient")
    for client in (stubborn, patient, stubborn):
        client.beat(coordinator, catalog)
    group = coordinator.groups["g"]
    assert group.next_deadline_ms() == 10_000
    coordinator.tick("g", catalog, now_ms=10_000)
    patient.beat(coordinator, catalog, now_ms=10_000)
    assert (list(group.members), len(patient.owned)) == (["patient"], 2)
    coordinator.tick("g", catalog, now_ms=group.next_deadline_ms())
    assert (group.state, group.metadata.emptied_ms) == ("Empty", 55_000)
