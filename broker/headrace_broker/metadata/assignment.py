"""Which brokers hold which partitions. No two replicas share a rack while another has none."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import chain, zip_longest
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

Replicas = tuple[int, ...]
Racks = Mapping[int, str]
"""The brokers that may be used, and where each is."""


def spread(count: int, factor: int, racks: Racks, *, start: int) -> list[Replicas]:
    """Place new partitions. `start` is how many the cluster has, so that topics take turns.

    A leader's followers differ from round to round, so its failure is shared by all the others.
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
    """Choose `factor` of the replicas, in their order: those in `keep` first, on even racks."""
    chosen = widened((), factor, racks, [each for each in replicas if each in keep])
    chosen = widened(chosen, factor, racks, replicas)
    return tuple(each for each in replicas if each in chosen)


def _alternating(racks: Racks) -> list[int]:
    by_rack = defaultdict(list)
    for node_id in sorted(racks):
        by_rack[racks[node_id]].append(node_id)
    rounds = chain.from_iterable(zip_longest(*by_rack.values()))
    return [each for each in rounds if each is not None]


def rebalanced(
    current: Mapping[K, Replicas], racks: Racks, *, even: bool = True
) -> dict[K, Replicas]:
    """Return the partitions that should change, so that brokers outside `racks` hold nothing.

    With `even`, the rest also come to hold, and to lead, about as many each. No partition may have
    more replicas than there are brokers.
    """
    load = Counter(dict.fromkeys(racks, 0))
    load.update(each for replicas in current.values() for each in replicas)
    planned = {key: list(replicas) for key, replicas in current.items()}
    has_moved = True
    while has_moved:
        moves = [_move(replicas, racks, load, even) for replicas in planned.values()]
        has_moved = any(moves)
    if even:
        _share_leading(list(planned.values()))
    return {key: tuple(new) for key, new in planned.items() if tuple(new) != current[key]}


def _move(replicas: list[int], racks: Racks, load: Counter[int], even: bool) -> bool:
    """Replace one replica, if that is an improvement."""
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


def _share_leading(partitions: Sequence[list[int]]) -> None:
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
