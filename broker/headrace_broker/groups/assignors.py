"""The broker's own assignors, for groups under KIP-848."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from uuid import UUID

Part = tuple[UUID, int]
"""A topic's id and one of its partitions."""
Assignment = dict[str, set[Part]]
Assignor = Callable[[Mapping[UUID, int], Mapping[str, Collection[UUID]], Assignment], Assignment]
"""From the topics' sizes, the members' topics and the last assignment, to the next."""


def _subscribers(subscriptions: Mapping[str, Collection[UUID]]) -> dict[UUID, list[str]]:
    found = defaultdict(list)
    for member, topics in subscriptions.items():
        for topic in topics:
            found[topic].append(member)
    return found


def assign_range(
    sizes: Mapping[UUID, int], subscriptions: Mapping[str, Collection[UUID]], last: Assignment
) -> Assignment:
    """Cut each topic into runs, so that a member has the same numbers in topics of one size."""
    assignment: Assignment = {member: set() for member in subscriptions}
    for topic, members in _subscribers(subscriptions).items():
        each, extra = divmod(sizes[topic], len(members))
        for place, member in enumerate(members):
            first = place * each + min(place, extra)
            assignment[member] |= {(topic, first + n) for n in range(each + (place < extra))}
    return assignment


def assign_uniform(
    sizes: Mapping[UUID, int], subscriptions: Mapping[str, Collection[UUID]], last: Assignment
) -> Assignment:
    """Even out the members' counts, and move as few partitions as that takes."""
    subscribers = _subscribers(subscriptions)
    held: dict[UUID, dict[str, list[int]]] = {topic: defaultdict(list) for topic in subscribers}
    load = dict.fromkeys(subscriptions, 0)
    for member, topics in subscriptions.items():
        for topic, index in sorted(last.get(member, ())):
            if topic in topics and index < sizes[topic]:
                held[topic][member].append(index)
                load[member] += 1
    # Topics with few subscribers first: the others can then make up the difference.
    for topic in sorted(subscribers, key=lambda topic: len(subscribers[topic])):
        lightest = sorted((load[member], member) for member in subscribers[topic])
        for index in sorted(set(range(sizes[topic])).difference(*held[topic].values())):
            member = lightest[0][1]
            held[topic][member].append(index)
            load[member] += 1
            heapq.heapreplace(lightest, (load[member], member))
    while _even_out(subscribers, held, load):
        pass
    assignment: Assignment = {member: set() for member in subscriptions}
    for topic, by_member in held.items():
        for member, indexes in by_member.items():
            assignment[member].update((topic, index) for index in indexes)
    return assignment


def _even_out(
    subscribers: Mapping[UUID, list[str]],
    held: Mapping[UUID, dict[str, list[int]]],
    load: dict[str, int],
) -> bool:
    """Move one partition from each of the heaviest members that can spare one, if any can."""
    for level in sorted(set(load.values()), reverse=True):
        if level < min(load.values()) + 2:
            break
        givers, moved = {member for member in load if load[member] == level}, False
        for topic, members in subscribers.items():
            for giver in [m for m, indexes in held[topic].items() if indexes and m in givers]:
                taker = min(members, key=load.__getitem__)
                if load[taker] + 2 > level:
                    break
                held[topic][taker].append(held[topic][giver].pop())
                load[giver], load[taker], moved = level - 1, load[taker] + 1, True
                givers.remove(giver)
        if moved:
            return True
    return False


ASSIGNORS: dict[str, Assignor] = {"uniform": assign_uniform, "range": assign_range}
"""The first is the default."""
