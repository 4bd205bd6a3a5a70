"""Default replication factors, and each topic's minimum ISR and unclean election policy."""

from uuid import UUID

from headrace_broker.metadata.broker_config import MIN_ISR, UNCLEAN, stored_value
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.partition_state import IsrPolicy, PartitionState
from headrace_broker.metadata.topic_config import auto_min_in_sync
from headrace_broker.metadata.topics import fixed_min_in_sync
from headrace_broker.settings import Settings

_USUAL_FACTOR = 3


def default_factor(cache: MetadataCache, settings: Settings) -> int:
    """Return the replication factor of a new topic that does not specify one.

    Brokers that are down still count, so that an outage does not silently lower the factor.
    """
    members = sum(not member.is_draining for member in cache.members.values())
    return settings.replication_factor or (min(_USUAL_FACTOR, members) if settings.etcd else 1)


def full_default_factor(settings: Settings) -> int:
    """Return the factor that topics with the default factor grow to as brokers join."""
    return settings.replication_factor or (_USUAL_FACTOR if settings.etcd else 1)


def internal_factor(settings: Settings) -> int:
    """Return the factor that the internal topics grow to as brokers join."""
    return max(settings.replication_factor or 1, _USUAL_FACTOR if settings.etcd else 1)


class _AutoPolicy(IsrPolicy):
    """A policy whose minimum ISR follows the replica count, which a reassignment can change."""

    def effective_min_isr(self, partition_state: PartitionState) -> int:
        return auto_min_in_sync(len(partition_state.replicas))


def policy_of(cache: MetadataCache, topic_id: UUID, settings: Settings) -> IsrPolicy:
    name = cache.names[topic_id]
    config = cache.topics[name].config
    unclean = (config.get(UNCLEAN) or stored_value(cache, UNCLEAN)) == "true"
    usual = int(stored_value(cache, MIN_ISR) or 0) or settings.min_insync_replicas
    least = config.get(MIN_ISR) or fixed_min_in_sync(name, usual)
    return IsrPolicy(int(least), unclean) if least else _AutoPolicy(1, unclean)
