"""One broker, as its doors see it."""

from dataclasses import dataclass
from pathlib import Path

from headrace_broker.cluster.producer_ids import ProducerIds
from headrace_broker.cluster.topics import Topics
from headrace_broker.settings import Settings
from headrace_broker.tiers.storage import Storage


@dataclass(frozen=True, kw_only=True)
class Node:
    id: int = 0
    cluster_id: str
    settings: Settings
    """With the ports that were really bound."""
    storage: Storage
    topics: Topics
    producer_ids: ProducerIds
    hot_kind: str
    promise: str
    """What an acknowledged write survives, in words."""
    feed_socket: Path

    def advertised_host(self, local_host: str) -> str:
        """Return the name for a client to use, given the address on which it arrived."""
        bound = local_host if self.settings.host in ("0.0.0.0", "::") else self.settings.host
        return self.settings.advertised_host or bound
