"""The quotas on what one user's trainers keep: leased slabs, and data past its retention."""

from collections import defaultdict
from contextlib import suppress
from math import inf
from typing import NamedTuple
from uuid import UUID
from weakref import WeakSet

from headrace_broker.access.quotas import LEASE_BYTES, SNAPSHOT_BYTES, ClientQuotas
from headrace_broker.errors import ApiError
from headrace_broker.feed.footprints import Footprint, expired_bytes
from headrace_broker.feed.hold_table import HoldKey
from headrace_broker.feed.holds import NamedSnapshot, StreamHold, held_from
from headrace_broker.feed.snapshots import Snapshots
from headrace_broker.node import Node
from headrace_broker.tiers.pool import Pool
from headrace_broker.tiers.slab import Slab


class UserLeases:
    """The slabs that each user has been lent. One counts until all of its readers have let go."""

    def __init__(self, quotas: ClientQuotas, pool: Pool) -> None:
        self._quotas, self._pool = quotas, pool
        self._slabs = defaultdict[str, WeakSet[Slab]](WeakSet)

    def lease(self, user: str, slab: Slab) -> int | None:
        """As `Pool.lease`, but return None if the slab would pass the user's `lease_bytes`."""
        if (limit_bytes := self._quotas.limit(user, LEASE_BYTES)) == inf:
            return self._pool.lease(slab)
        slabs = self._slabs[user] = WeakSet(filter(self._pool.is_leased, self._slabs[user]))
        if sum(each.size_bytes for each in {*slabs, slab}) > limit_bytes:
            return None
        slabs.add(slab)
        return self._pool.lease(slab)


class _Keeper(NamedTuple):
    """A hold or a named snapshot, with the expired bytes that it keeps."""

    expired_bytes: int
    key: HoldKey
    record: StreamHold | NamedSnapshot


async def enforce_snapshot_bytes(node: Node, snapshots: Snapshots) -> None:
    """On the controller, evict each user's largest holds and unpinned names, down to its quota."""
    quotas, keepers = node.client_quotas, defaultdict[str, list[_Keeper]](list)
    if node.cluster.cache.controller_id != node.id or not quotas.by_entity:
        return
    for topic_id, records in snapshots.holding().items():
        footprints: list[Footprint] = []
        with suppress(ApiError):  # The topic has been deleted, or a leader is down.
            for key, record in records:
                is_pinned = isinstance(record, NamedSnapshot) and record.pinned
                if (
                    record.owner
                    and not is_pinned
                    and quotas.limit(record.owner, SNAPSHOT_BYTES) < inf
                ):
                    topic = node.topics.with_id(topic_id)
                    footprints = footprints or await snapshots.footprints.of(topic)
                    size_bytes = expired_bytes(footprints, held_from(record, len(footprints)))
                    keepers[record.owner].append(_Keeper(size_bytes, key, record))
    for user, kept in keepers.items():
        with suppress(ApiError):
            for each in _beyond(kept, quotas.limit(user, SNAPSHOT_BYTES)):
                await snapshots.evict(each.key, each.record)


def _beyond(keepers: list[_Keeper], limit_bytes: float) -> list[_Keeper]:
    """Return the largest keepers, without which the rest fit. A topic's keepers share its bytes."""
    by_topic, total_bytes = defaultdict[UUID, int](int), 0
    keepers.sort(key=lambda each: each.expired_bytes)
    for number, (size_bytes, (topic_id, _), _) in enumerate(keepers):
        total_bytes += size_bytes - by_topic[topic_id]
        by_topic[topic_id] = size_bytes
        if total_bytes > limit_bytes:
            return keepers[number:]
    return []
