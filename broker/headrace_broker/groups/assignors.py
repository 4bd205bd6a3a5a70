"""The server-side partition assignors, for groups that use the consumer protocol (KIP-848)."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from uuid import UUID

from headrace_broker.metadata.partition_state import TopicIdPartition

Assignment = dict[str, set[TopicIdPartition]]
Assignor = Callable[[Mapping[UUID, int], Mapping[str, Collection[UUID]], Assignment], Assignment]
"""A function from each topic's partition count, each member's topics and the previous assignment to
the new assignment."""
_Held = dict[str, dict[UUID, list[int]]]
"""The partition indexes assigned so far, by member and topic."""


def _subscribers(subscriptions: Mapping[str, Collection[UUID]]) -> dict[UUID, list[str]]:
    found = defaultdict(list)
    for member, topics in subscriptions.items():
        for topic in topics:
            found[topic].append(member)
    return found


def assign_range(
    sizes: Mapping[UUID, int], subscriptions: Mapping[str, Collection[UUID]], last: Assignment
) -> Assignment:
    """Give each subscriber a contiguous range of each topic's partitions.

    Topics with the same partition count and subscribers are split alike, as joins require.
    """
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
    """Balance the members' partition counts, moving as few partitions as that takes."""
    subscribers = _subscribers(subscriptions)
    held: _Held = {member: defaultdict(list) for member in subscriptions}
    free = {topic: set(range(sizes[topic])) for topic in subscribers}
    for member, topics in subscriptions.items():
        for topic, index in sorted(last.get(member, ())):
            if topic in topics and index in free[topic]:
                held[member][topic].append(index)
                free[topic].remove(index)
    load = {member: sum(map(len, topics.values())) for member, topics in held.items()}
    # Assign topics with few subscribers first, so that the other topics can restore the balance.
    for topic in sorted(filter(free.get, free), key=lambda topic: len(subscribers[topic])):
        lightest = sorted((load[member], member) for member in subscribers[topic])
        for index in sorted(free[topic]):
            member = lightest[0][1]
            held[member][topic].append(index)
            load[member] += 1
            heapq.heapreplace(lightest, (load[member], member))
    while _even_out(subscribers, held, load):
        pass
    return {
        member: {(topic, index) for topic, indexes in topics.items() for index in indexes}
        for member, topics in held.items()
    }


def _even_out(subscribers: Mapping[UUID, list[str]], held: _Held, load: dict[str, int]) -> bool:
    """Move partitions singly from the most loaded members to the least. Say whether any moved."""
    givers, moved = dict.fromkeys(load), False
    while givers:
        giver = max(givers, key=load.__getitem__)
        if load[giver] < min(load.values()) + 2:
            break
        for topic in reversed(held[giver]):
            taker = min(subscribers[topic], key=load.__getitem__)
            if load[taker] + 2 <= load[giver]:
                held[taker][topic].append(held[giver][topic].pop())
                load[giver], load[taker], moved = load[giver] - 1, load[taker] + 1, True
                if not held[giver][topic]:
                    del held[giver][topic]
                break
        else:
            del givers[giver]
    return moved


ASSIGNORS: dict[str, Assignor] = {"uniform": assign_uniform, "range": assign_range}
"""The assignors by name. The first is the default."""
