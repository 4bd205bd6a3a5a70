"""Frees space on a full disk before producers are refused.

When free space falls to `min_free_disk`, producers wait while the broker applies retention. If that
frees too little, it evicts holds and unpinned named snapshots that keep data past retention on this
disk, the largest first and no more than are needed. Producers are refused when nothing is left to
evict, or after `_MAX_WAIT_S`.

The other brokers are asked to apply retention too, for two reasons. A follower deletes only what
its leader has deleted. And shards share one disk, so the expired data may be another shard's.
"""

import asyncio
from contextlib import suppress
from functools import cache, partial
from math import inf
from typing import NamedTuple

from headrace_broker.clock import monotonic, now_ms
from headrace_broker.errors import ApiError
from headrace_broker.feed.footprints import Footprint, expired_bytes
from headrace_broker.feed.hold_table import HoldKey
from headrace_broker.feed.holds import NamedSnapshot, StreamHold, held_from
from headrace_broker.feed.snapshots import Snapshots
from headrace_broker.net.peer_rpc import PeerMethod
from headrace_broker.node import Node

_MAKE_ROOM = PeerMethod[int, float]("make-room", int, float)
"""Asks a broker to catch up to a revision of the metadata store, and then apply retention.

If its own disk is full too, the broker returns the bytes that its next eviction would free, or
infinity while an eviction is taking effect. Otherwise it returns 0."""
_POLL_S = 0.1
_ASK_S = 2.0
_LEADER_WAIT_S = 1.5
"""How long to wait, before evicting, for leaders to delete expired segments that nothing holds."""
_MAX_WAIT_S = 10.0
"""How long producers wait for room before they are refused."""
_RETRY_S = 2.0


class _Victim(NamedTuple):
    """A hold or named snapshot that could be evicted, with the expired bytes that it keeps."""

    expired_bytes: int
    key: HoldKey
    record: StreamHold | NamedSnapshot


class Reclaimer:
    """The background task that frees space whenever this broker's disk is full."""

    def __init__(self, node: Node, snapshots: Snapshots) -> None:
        self._node = node
        self._snapshots = snapshots
        self._migrator = node.storage.migrator
        self._evicted_at = -inf
        """When the last eviction was stored, or infinity while one is being stored."""
        node.cluster.peers.register_handler(_MAKE_ROOM, self._handle_make_room)

    async def run(self) -> None:
        migrator, loop = self._migrator, asyncio.get_running_loop()
        with migrator.reclaiming():
            while True:
                await migrator.is_disk_short.wait()
                timer = loop.call_later(_MAX_WAIT_S, migrator.refuse_producers)
                with suppress(ApiError):  # Without the metadata store, no hold can be evicted.
                    await self._make_room()
                timer.cancel()
                migrator.refuse_producers()
                retry_at = monotonic() + _RETRY_S
                while migrator.backlog.is_full and monotonic() < retry_at:
                    await asyncio.sleep(_POLL_S)
                await asyncio.sleep(_POLL_S)

    async def _make_room(self) -> None:
        """Return once the disk has room, or nothing is left to evict."""
        began_at = -inf if self._migrator.backlog.is_full else monotonic()
        while True:
            others_bytes = await self._ask_the_others()
            await self._apply_retention()
            if not self._migrator.is_disk_short.is_set():
                return
            may_wait = monotonic() < max(began_at, self._evicted_at) + _LEADER_WAIT_S
            if may_wait and self._awaits_a_leader():
                await asyncio.sleep(_POLL_S)
            elif (victims := await self._choose()) and victims[0].expired_bytes >= others_bytes:
                await self._evict(victims)
            elif others_bytes:
                await asyncio.sleep(_POLL_S)
            else:
                return

    async def _evict(self, victims: list[_Victim]) -> None:
        self._evicted_at = inf
        try:
            for victim in victims:
                await self._snapshots.evict(victim.key, victim.record)
        finally:
            self._evicted_at = monotonic()

    async def _apply_retention(self) -> None:
        if self._migrator.may_be_short:
            # Spill first: until then, neither the journal nor retention frees any space.
            with suppress(ApiError):
                await self._node.storage.spill_all()
        with suppress(OSError):  # The periodic retention pass logs the same error.
            await self._node.logs.tidy(now_ms=now_ms())
        await self._migrator.measure()

    async def _ask_the_others(self) -> float:
        """Send `_MAKE_ROOM` to the other live brokers, and return the largest reply."""
        cluster = self._node.cluster

        async def ask(node_id: int) -> float:
            try:
                revision = cluster.cache.revision
                return await cluster.peers.call(node_id, _MAKE_ROOM, revision, timeout_s=_ASK_S)
            except ApiError:
                return 0

        others = cluster.cache.live.keys() - {cluster.node_id}
        return max(await asyncio.gather(*map(ask, others)), default=0)

    async def _handle_make_room(self, revision: int) -> float:
        began_at = monotonic()
        await self._node.cluster.cache.wait_for_revision(revision)
        await self._apply_retention()
        if not self._migrator.is_disk_short.is_set():
            return 0
        victims = await self._choose()
        is_recent = monotonic() < self._evicted_at + _LEADER_WAIT_S
        if self._evicted_at >= began_at or (is_recent and self._awaits_a_leader()):
            return inf
        return victims[0].expired_bytes if victims else 0

    def _awaits_a_leader(self) -> bool:
        """Say whether a follower replica here has expired segments that nothing holds."""
        for partition in self._node.logs.partitions:
            if not partition.is_leader and len(partition.segments) > 1:
                footprint, held_offset = Footprint.of(partition, local=True), partition.held_offset
                if footprint.position(partition.end_offset if held_offset is None else held_offset):
                    return True
        return False

    async def _choose(self) -> list[_Victim]:
        """Return the holds and named snapshots that tie for the most expired bytes on this disk."""
        topics, work = self._node.topics, self._node.storage.threads.work
        victims: list[_Victim] = []
        for topic_id, records in self._snapshots.holding().items():
            with suppress(ApiError):  # The topic has been deleted.
                footprints = [
                    Footprint.of(p, local=True) for p in topics.with_id(topic_id).partitions
                ]
                if any(each.positions[-1] for each in footprints):
                    victims += await work(partial(_victims, footprints, records))
        most_bytes = max((each.expired_bytes for each in victims), default=0)
        return [each for each in victims if each.expired_bytes == most_bytes > 0]


def _victims(
    footprints: list[Footprint], records: list[tuple[HoldKey, StreamHold | NamedSnapshot]]
) -> list[_Victim]:
    """Return one topic's unpinned records, each with the expired bytes that no pinned one keeps."""
    unpinned = []
    for key, record in records:
        starts = held_from(record, len(footprints))
        if isinstance(record, NamedSnapshot) and record.pinned:
            for footprint, start in zip(footprints, starts, strict=False):
                footprint.retained_offset = min(footprint.retained_offset, start)
        else:
            unpinned.append((starts, key, record))
    count = cache(partial(expired_bytes, footprints))
    return [_Victim(count(starts), key, record) for starts, key, record in unpinned]
