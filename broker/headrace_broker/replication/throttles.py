"""Limits the rate at which replicas outside the ISR copy a log (KIP-73).

A replica that its topic lists as throttled gets the broker's throttled rate, as in Kafka. Any other
replica that a reassignment is adding gets `move_rate`. That rate is for the backlog alone: what
producers write meanwhile is free, so such a move always ends.

A leader throttles by reading less. A follower throttles by reporting its log end offset later,
since the leader sends no more of a partition until then.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

from headrace_broker.log.partition import Partition
from headrace_broker.metadata.broker_config import FOLLOWER_RATE, LEADER_RATE, DynamicConfig
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.topic_config import split_list
from headrace_broker.rate_limits import RateLimit

_BURST_S = {"leader": 0.02, "follower": 0.5}
"""A follower reports only between long polls, so it must save up for longer than one of those."""


class ReplicaThrottle(NamedTuple):
    """The limit on one replica's copying."""

    limit: RateLimit
    is_for_backlog: bool


class ReplicationThrottles:
    """This broker's limits in one role, each of which all of its throttled replicas share."""

    def __init__(
        self, cache: MetadataCache, config: DynamicConfig, role: Literal["leader", "follower"]
    ) -> None:
        self._cache, self._config, self._role = cache, config, role
        self._rate_name = LEADER_RATE if role == "leader" else FOLLOWER_RATE
        self._limits: dict[bool, RateLimit] = {}

    def of(self, partition: Partition, follower: int) -> ReplicaThrottle | None:
        """Return the throttle on a follower that is catching up, if it has one."""
        cache, config = self._cache, self._config
        state = cache.partition_state((partition.topic_id, partition.index))
        if state is None or follower in state.isr:
            return None
        if rate := config.values.get(self._rate_name):
            of_topic = cache.topics[cache.names[partition.topic_id]].config
            listed = _entries(of_topic.get(f"{self._role}.replication.throttled.replicas", ""))
            if "*" in listed or f"{partition.index}:{config.settings.node_id}" in listed:
                return self._throttle(int(rate), is_for_backlog=False)
        if (move_rate := config.settings.move_rate) and follower not in state.replicas:
            return self._throttle(move_rate, is_for_backlog=True)
        return None

    def _throttle(self, rate: int, *, is_for_backlog: bool) -> ReplicaThrottle:
        if (limit := self._limits.get(is_for_backlog)) is None or limit.rate != rate:
            limit = self._limits[is_for_backlog] = RateLimit(rate, burst_s=_BURST_S[self._role])
        return ReplicaThrottle(limit, is_for_backlog)


@lru_cache(maxsize=64)
def _entries(text: str) -> frozenset[str]:
    return frozenset(split_list(text))
