"""Rack-aware replica assignment, as pure functions.

No two replicas of a partition are put in one rack while another rack has none.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import chain, zip_longest
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

Replicas = tuple[int, ...]
Racks = Mapping[int, str]
"""The rack of each broker that may be given replicas."""


def spread(count: int, factor: int, racks: Racks, *, start: int) -> list[Replicas]:
    """Assign replicas to `count` new partitions, with leaders in round-robin order.

    `start` is the cluster's partition count, so that each topic continues where the last left off.
    A leader's followers differ from round to round, so that its failure spreads its load over all
    the other brokers.
    """
    ring = _alternating(racks)
    placed = []
    for number in range(start, start + count):
        turn, first = divmod(number, len(ring))
        others = ring[first + 1 :] + ring[:first]
        shift = turn * (factor - 1) % max(len(others), 1)
        placed.append(widened((ring[first],), factor, racks, others[shift:] + others[:shift]))
    return placed


def widened(replicas: Replicas, factor: int, racks: Racks, candidates: Sequence[int]) -> Replicas:
    """Add the first candidates that keep the racks even, up to `factor` replicas."""
    chosen, used = list(replicas), Counter(racks.get(each) for each in replicas)
    for most in range(1, factor + 1):
        for each in candidates:
            if len(chosen) >= factor:
                return tuple(chosen)
            if each not in chosen and used[racks[each]] < most:
                chosen.append(each)
                used[racks[each]] += 1
    return tuple(chosen)


def narrowed(replicas: Replicas, factor: int, racks: Racks, *, keep: Collection[int]) -> Replicas:
    """Reduce the replicas to `factor`, in order, preferring `keep` and then even racks."""
    chosen = widened((), factor, racks, [each for each in replicas if each in keep])
    chosen = widened(chosen, factor, racks, replicas)
    return tuple(each for each in replicas if each in chosen)


def _alternating(racks: Racks) -> list[int]:
    """Order the brokers by taking one from each rack in turn."""
    by_rack = defaultdict(list)
    for node_id in sorted(racks):
        by_rack[racks[node_id]].append(node_id)
    rounds = chain.from_iterable(zip_longest(*by_rack.values()))
    return [each for each in rounds if each is not None]


def rebalanced(
    current: Mapping[K, Replicas], racks: Racks, *, even: bool = True
) -> dict[K, Replicas]:
    """Return new replicas for the partitions that must move to empty the brokers not in `racks`.

    With `even`, replicas and preferred leaders are also balanced over the remaining brokers. No
    partition may have more replicas than there are brokers.
    """
    load = Counter(dict.fromkeys(racks, 0))
    load.update(each for replicas in current.values() for each in replicas)
    planned = {key: list(replicas) for key, replicas in current.items()}
    has_moved = True
    while has_moved:
        moves = [_move(replicas, racks, load, even) for replicas in planned.values()]
        has_moved = any(moves)
    if even:
        _balance_preferred_leaders(list(planned.values()))
    return {key: tuple(new) for key, new in planned.items() if tuple(new) != current[key]}


def _move(replicas: list[int], racks: Racks, load: Counter[int], even: bool) -> bool:
    """Replace one replica if its broker is leaving or the balance improves, and say if it did."""
    if not (spare := [each for each in racks if each not in replicas]):
        return False
    for place, old in enumerate(replicas):
        if old in racks and not even:
            continue
        used = Counter(racks.get(each) for each in replicas if each != old)
        shared, held, new = min((used[racks[each]], load[each], each) for each in spare)
        if old not in racks or (shared, held + 1) < (used[racks[old]], load[old]):
            replicas[place] = new
            load[old] -= 1
            load[new] += 1
            return True
    return False


def _balance_preferred_leaders(partitions: Sequence[list[int]]) -> None:
    """Reorder replicas in place, so that each broker is first in about as many partitions."""
    leads = Counter(replicas[0] for replicas in partitions)
    has_moved = True
    while has_moved:
        has_moved = False
        for replicas in partitions:
            old, new = replicas[0], min(replicas, key=leads.__getitem__)
            if leads[new] + 1 < leads[old]:
                replicas[replicas.index(new)], replicas[0] = old, new
                leads[old] -= 1
                leads[new] += 1
                has_moved = True
