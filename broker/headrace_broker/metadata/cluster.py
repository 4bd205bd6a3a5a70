"""A broker's handle on its cluster: the metadata cache, its lease, and RPC to other brokers.

A commit reaches other brokers asynchronously, through their watches. `Cluster.publish` waits for
them, so that a client that is told of a change can use it at any healthy broker.
"""

import asyncio
import hmac
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from math import inf

from msgspec.structs import replace

from headrace_broker.clock import monotonic, now_ms
from headrace_broker.errors import ApiError, Code
from headrace_broker.log.partition import Partition
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.lease import BrokerLease
from headrace_broker.metadata.partition_state import NO_LEADER, TopicIdPartition
from headrace_broker.metadata.records import NO_FOLDER, ClusterIdentity
from headrace_broker.metadata.saved_image import ImageSaver
from headrace_broker.metadata.stores.store import StoreUnavailable
from headrace_broker.net.peer_handshake import PeerAuthenticator
from headrace_broker.net.peer_rpc import PeerMethod, PeerRpc
from headrace_broker.settings import Settings

_REACH = PeerMethod[int, None]("reach", int, None)
_PUBLISH_S = 2.0
_ACT_S = 10.0
_PRODUCER_IDS_PER_MS = 1000


class Cluster:
    """The cluster as seen by one broker. A single broker has one too, as a cluster of one."""

    def __init__(self, cache: MetadataCache, identity: ClusterIdentity, settings: Settings) -> None:
        self.id, self.secret = identity.id, identity.secret
        self.node_id = settings.node_id
        self.cache = cache
        self.saver = ImageSaver()
        self.lease = BrokerLease(cache, self.node_id, lease_ms=settings.lease_time)
        self.peers = PeerRpc(
            PeerAuthenticator(self.node_id, self.secret_for("peers"), settings), self._address_of
        )
        self.is_cut_off = False
        """Whether this broker has stopped serving a partition that it leads, because it has lost
        contact with both the store and a follower, or because its cache has halted."""
        self.is_settled = asyncio.Event()
        """Set while the replica manager has applied every topic and partition state in the cache.
        """
        self.follower_read_at = -inf
        """When a client last asked to read one of this broker's follower replicas."""
        self._has_been_in_sync = False
        self.peers.register_handler(_REACH, self._confirm)
        cache.durable_observers.append(self.saver.note)
        cache.live.observers.append(self._disconnect_unregistered)

    @property
    def is_standalone(self) -> bool:
        """Whether this is a single broker, which no other can join while it runs."""
        return not self.cache.store.is_shared

    def secret_for(self, purpose: str) -> bytes:
        """Derive a key for one purpose from the cluster's secret."""
        return hmac.digest(self.secret, purpose.encode(), "sha256")

    def _address_of(self, node_id: int) -> tuple[str, int] | None:
        found = self.cache.live.get(node_id)
        return (found.peer_host, found.peer_port) if found else None

    def _disconnect_unregistered(self, changed: set[int]) -> None:
        for node_id in changed - self.cache.live.keys():
            self.peers.disconnect(node_id)

    def leader_of(self, part: TopicIdPartition) -> int:
        """Return the node id of a partition's leader. Raises `ApiError` if there is none."""
        if self.cache.is_recovering:
            raise ApiError(Code.LEADER_NOT_AVAILABLE, "the cluster is recovering its store")
        if (partition_state := self.cache.partition_state(part)) is None:
            raise ApiError(Code.UNKNOWN_TOPIC_ID, "the topic has been deleted, or never existed")
        if partition_state.leader == NO_LEADER:
            name = self.cache.names[part[0]]
            cause = f"partition {part[1]} of {name!r} has no leader; see `headrace cluster status`"
            raise ApiError(Code.LEADER_NOT_AVAILABLE, cause)
        return partition_state.leader

    def follower_readers(self, part: TopicIdPartition) -> list[int]:
        """Return the followers that clients may read a partition from (KIP-392)."""
        state, live = self.cache.partition_state(part), self.cache.live
        followers = (each for each in state.isr if each != state.leader) if state else ()
        return [
            each
            for each in followers
            if each in live and live[each].serves_as_follower and not live[each].is_stopping
        ]

    def check_follower_read(self, partition: Partition) -> None:
        """Raise `ApiError` unless a follower replica here is in sync, and note that it is read."""
        self.follower_read_at = monotonic()
        if self.node_id not in self.follower_readers((partition.topic_id, partition.index)):
            raise partition.not_leader_error()

    def count_lagging(self) -> int:
        """Count this broker's replicas that have a leader and are outside the ISR.

        This measures catching up after a start: once the count has reached 0, it stays 0.
        """
        if self._has_been_in_sync or self.cache.is_recovering:
            return 0
        partition_states = self.cache.all_partition_states().values()
        count = sum(
            each.leader != NO_LEADER and self.node_id in set(each.replicas).difference(each.isr)
            for each in partition_states
        )
        self._has_been_in_sync = not count
        return count

    async def catch_up(self) -> None:
        """Wait until this broker has applied every completed commit. Raises `ApiError`."""
        await self.cache.catch_up()
        await self._act_on(0)

    async def _act_on(self, revision: int) -> None:
        self.cache.require_writable()
        await self.cache.wait_for_revision(revision)
        await _in_time(self.is_settled.wait())

    async def _confirm(self, revision: int) -> None:
        """Answer another broker's RPC once this broker has applied and saved a revision."""
        if self.lease.has_lapsed:
            raise ApiError(Code.REQUEST_TIMED_OUT, "this broker cannot reach the cluster's store")
        await self._act_on(revision)
        await _in_time(self.saver.flush())

    async def publish(self) -> set[int]:
        """Wait until this broker has applied and saved the cached metadata, and briefly for others.

        A client that is then told of a change finds it at any healthy broker. Returns the brokers
        that are known to have the change.
        """
        others = await self.await_peer_confirmations()
        await self._act_on(0)
        await _in_time(self.saver.flush())
        return others | {self.node_id}

    async def until_saved(self) -> None:
        """Wait until the cached metadata is in this broker's data folder. Raises `ApiError`."""
        await _in_time(self.saver.flush())

    async def await_peer_confirmations(self, *, revision: int | None = None) -> set[int]:
        """Ask the other brokers to confirm a revision, by default the cache's current one.

        Returns the brokers that applied and saved it within `_PUBLISH_S`.
        """
        confirmed, wanted = set(), self.cache.revision if revision is None else revision

        async def tell(node_id: int) -> None:
            with suppress(ApiError):
                await self.peers.call(node_id, _REACH, wanted, timeout_s=_PUBLISH_S)
                confirmed.add(node_id)

        await asyncio.gather(*map(tell, self.cache.live.keys() - {self.node_id}))
        return confirmed

    def cluster_records(self, kind: str) -> dict[str, bytes]:
        return self.cache.cluster_records_of(kind)

    async def change_cluster_records(self, kind: str, changes: Mapping[str, bytes | None]) -> None:
        await change_users_and_acls(self.cache, kind, changes)
        await self.publish()

    async def store_records(self, kind: str, changes: Mapping[str, bytes | None]) -> None:
        """Write cluster records other than users and ACLs, and delete those whose value is None."""
        table = self.cache.cluster_records
        await self.cache.commit_all([table.change((kind, k), v) for k, v in changes.items()])
        await self.publish()

    async def reserve_producer_ids(self, count: int) -> range:
        """Reserve a block of producer ids, and save the reservation in the data folder.

        The block starts no lower than a value derived from the wall clock. That keeps ids unique
        even if the store and every folder have lost an earlier reservation.
        """
        cache, next_free = self.cache, self.cache.producer_ids
        while True:
            start = max(next_free.get(None, 0), now_ms() * _PRODUCER_IDS_PER_MS)
            if await cache.commit(
                next_free.if_unchanged(None), [next_free.change(None, start + count)]
            ):
                await _in_time(self.saver.flush())
                return range(start, start + count)


async def change_users_and_acls(
    cache: MetadataCache, kind: str, changes: Mapping[str, bytes | None]
) -> None:
    """Write users or ACLs by key, and delete those whose value is None."""
    cache.require_writable()
    # Forbid imports of users and ACLs first. Otherwise a folder that joins later could bring back a
    # user whom this change deletes.
    while (identity := cache.identity[None]).rules_from != NO_FOLDER:
        change = cache.identity.change(None, replace(identity, rules_from=NO_FOLDER))
        await cache.commit(cache.identity.if_unchanged(None), [change])
    await cache.commit_all([cache.cluster_records.change((kind, k), v) for k, v in changes.items()])


async def _in_time(wait: Awaitable[object]) -> None:
    try:
        async with asyncio.timeout(_ACT_S):
            await wait
    except TimeoutError:
        raise StoreUnavailable("this broker lags its cluster") from None
