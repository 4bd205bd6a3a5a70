"""The leader's side of replication for the whole broker: fetch sessions and ISR changes.

A leader that cannot reach the metadata store keeps serving a partition for as long as every
follower in the ISR still fetches from it. That is safe because a new leader would be one of those
followers, and it keeps the cluster available while etcd is down.
"""

import asyncio
import logging
from collections.abc import Callable

from headrace_broker.clock import monotonic
from headrace_broker.errors import warn_seldom
from headrace_broker.log.partition import Partition
from headrace_broker.metadata.broker_config import DynamicConfig
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.partition_state import PartitionState, TopicIdPartition
from headrace_broker.metadata.stores.store import StoreUnavailable
from headrace_broker.net.peer_connection import PeerConnection
from headrace_broker.replication.fetch_sessions import ReplicaFetchSession
from headrace_broker.replication.isr_tracker import IsrTracker
from headrace_broker.replication.messages import REPLICATION_STREAM
from headrace_broker.replication.throttles import ReplicationThrottles

log = logging.getLogger(__name__)

_TICK_S = 0.2
_MAX_JOINERS = 64
"""Once one round of ISR changes adds this many brokers, the remaining partitions wait for the next.
Each such broker adds a condition to the store's transaction."""


class LeaderReplicas:
    """The ISR trackers of the partitions that this broker leads, and its followers' sessions."""

    def __init__(
        self, cluster: Cluster, config: DynamicConfig, serve: Callable[[Partition, bool], None]
    ) -> None:
        """`serve(partition, is_leader)` starts or stops serving a partition to clients."""
        self.led: dict[TopicIdPartition, IsrTracker] = {}
        """The trackers of the partitions that are led here, other than those that need none because
        they have a single replica."""
        self._cluster = cluster
        self._cache = cluster.cache
        self._max_lag_s = config.settings.replica_lag_time / 1000
        self._throttles = ReplicationThrottles(cluster.cache, config, "leader")
        self._serve = serve
        self._sessions: set[ReplicaFetchSession] = set()
        self._has_followers = asyncio.Event()
        cluster.peers.register_stream(REPLICATION_STREAM, self._serve_stream)

    def add(self, followers: IsrTracker) -> None:
        self.led[followers.partition.topic_id, followers.partition.index] = followers
        self._has_followers.set()
        for session in self._sessions:
            session.expect_follows()

    def remove(self, part: TopicIdPartition) -> None:
        if followers := self.led.pop(part, None):
            followers.is_over = True

    async def _serve_stream(self, connection: PeerConnection) -> None:
        session = ReplicaFetchSession(connection, self.led.get, self._is_live, self._throttles)
        self._sessions.add(session)
        try:
            await session.run()
        finally:
            self._sessions.remove(session)

    def _is_live(self, node_id: int, broker_epoch: int) -> bool:
        """Say whether a broker is registered with this broker epoch, and is not shutting down."""
        live = self._cache.live
        is_same = node_id in live and live.revision(node_id) == broker_epoch
        return is_same and not live[node_id].is_stopping

    async def run(self) -> None:
        """Propose ISR changes and watch this broker's lease, until cancelled."""
        await self._has_followers.wait()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_lease())
            while True:
                await asyncio.sleep(_TICK_S)
                try:
                    await self._propose_isr_changes()
                except StoreUnavailable as error:
                    warn_seldom(f"cannot record which replicas are in sync: {error}")

    async def _watch_lease(self) -> None:
        """While the lease has lapsed, serve only the partitions whose ISR followers still fetch."""
        cluster, lease = self._cluster, self._cluster.lease
        while True:
            await asyncio.sleep(_TICK_S)
            # Once the metadata cache has failed, the ISR cannot shrink, so a write could wait for a
            # follower for ever.
            has_halted = self._cache.failure is not None
            if not ((has_lapsed := lease.has_lapsed) or cluster.is_cut_off or has_halted):
                continue
            since = monotonic() - lease.ttl_s
            for followers in self.led.values():
                is_leader = not has_halted and (
                    not has_lapsed or followers.is_followed(since=since)
                )
                if is_leader != followers.partition.is_leader:
                    self._serve(followers.partition, is_leader)
            if cluster.is_cut_off == all(each.partition.is_leader for each in self.led.values()):
                cluster.is_cut_off = not cluster.is_cut_off
                log.warning(
                    "this broker is %s its cluster",
                    "cut off from" if cluster.is_cut_off else "back in",
                )

    async def _propose_isr_changes(self) -> None:
        """Write the ISR changes that the trackers propose to the metadata store."""
        cache, now = self._cache, monotonic()
        if not self._cluster.is_settled.is_set():
            # Trackers may hold stale states, and a proposal must be based on the very partition
            # state that it replaces.
            return
        changes: dict[TopicIdPartition, PartitionState] = {}
        joiners: dict[str, int] = {}
        for part, followers in self.led.items():
            if len(followers.partition_state.all_replicas) == 1 or len(joiners) >= _MAX_JOINERS:
                continue
            if found := followers.review(now=now, max_lag_s=self._max_lag_s):
                changes[part], added = found
                # Add a follower only if its broker's registration is unchanged. After a restart it
                # may have fewer records than it reported.
                for node_id in added:
                    joiners |= cache.live.if_unchanged(node_id)
                if late := set(followers.partition_state.isr).difference(changes[part].isr):
                    warn_seldom(f"broker {min(late)} lags, and writes will not wait for it")
        await cache.commit_partition_states(changes, joiners)
