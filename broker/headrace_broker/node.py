"""`Node`: the parts of a running broker, as its request handlers see them."""

from dataclasses import dataclass
from pathlib import Path

from headrace_broker.access.service import Access
from headrace_broker.groups.coordinator import GroupCoordinator
from headrace_broker.log.logs import LogManager
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.folder_metadata import FolderMetadata
from headrace_broker.metadata.producer_ids import ProducerIds
from headrace_broker.metadata.topic_admin import TopicAdmin
from headrace_broker.metadata.topics import TopicCatalog
from headrace_broker.meters import Meters
from headrace_broker.net.connection_quotas import ConnectionQuotas
from headrace_broker.schemas.service import SchemaRegistry
from headrace_broker.settings import Settings
from headrace_broker.tiers.storage import Storage
from headrace_broker.transactions.coordinator import TransactionCoordinator


@dataclass(frozen=True, kw_only=True)
class Node:
    """One broker's components. `app/assembly.py` builds it."""

    id: int
    cluster: Cluster
    settings: Settings
    """The settings in effect, with the ports that were really bound."""
    metadata: FolderMetadata
    storage: Storage
    logs: LogManager
    topics: TopicCatalog
    topic_admin: TopicAdmin
    producer_ids: ProducerIds
    groups: GroupCoordinator
    transactions: TransactionCoordinator
    schemas: SchemaRegistry
    access: Access
    quotas: ConnectionQuotas
    meters: Meters
    hot_kind: str
    """The kind of memory that the hot tier is on, in words: DAX or emulated."""
    promise: str
    """What an acknowledged write survives, in words."""
    feed_socket: Path
    """The Unix socket on which trainers on this host are given leases on hot blocks."""
