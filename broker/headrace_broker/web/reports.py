"""What the broker says about itself and its topics."""

from importlib.metadata import version
from typing import Any

from headrace_broker.cluster.topics import Topic
from headrace_broker.feed.snapshots import Named
from headrace_broker.log.partition import Partition
from headrace_broker.node import Node

_VERSION = version("headrace")


def broker_report(node: Node) -> dict[str, Any]:
    pool = node.storage.pool
    return {
        "version": _VERSION,
        "cluster_id": node.cluster_id,
        "durability": node.settings.durability,
        "promise": node.promise,
        "unsynced_bytes": node.storage.migrator.backlog.size_bytes,
        "unspilled_bytes": node.storage.migrator.unspilled_bytes,
        "hot_tier": {
            "kind": node.hot_kind,
            "size_bytes": pool.size_bytes,
            "allocated_bytes": pool.allocated_bytes,
            "leased_bytes": pool.leased_bytes,
        },
    }


def topic_report(topic: Topic) -> dict[str, Any]:
    return {
        "name": topic.name,
        "id": str(topic.id),
        "config": dict(sorted(topic.config.items())),
        "partitions": list(map(_partition_report, topic.partitions)),
    }


def snapshot_report(name: str, named: Named) -> dict[str, Any]:
    bounds = {"start_offsets": named.snapshot.starts, "end_offsets": named.snapshot.ends}
    facts = ("leader_epochs", "created_ms", "used_ms", "pinned", "expired")
    return {"name": name, **bounds} | {fact: getattr(named, fact) for fact in facts}


def _partition_report(partition: Partition) -> dict[str, int]:
    channels = [segment.channel for segment in partition.segments]
    return {
        "index": partition.index,
        "start_offset": partition.start_offset,
        "end_offset": partition.high_watermark,
        "size_bytes": sum(channel.size_bytes for channel in channels),
        "hot_bytes": sum(channel.hot_bytes for channel in channels),
        "disk_bytes": sum(channel.disk_bytes for channel in channels),
        "object_bytes": sum(channel.object_bytes for channel in channels),
    }
