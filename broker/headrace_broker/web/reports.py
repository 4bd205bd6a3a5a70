"""What the broker says about itself and its topics."""

from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from headrace_broker.cluster.placement import NOBODY, Part, Placement
from headrace_broker.cluster.topics import Topic
from headrace_broker.feed.leaders import Leaders, Led, Question, parts_of
from headrace_broker.feed.service import Feed
from headrace_broker.feed.snapshots import Named
from headrace_broker.log.partition import Partition
from headrace_broker.node import Node

_VERSION = version("headrace")


class Extent(msgspec.Struct, array_like=True):
    """What a partition's leader has of it."""

    start_offset: int
    end_offset: int
    size_bytes: int
    hot_bytes: int
    disk_bytes: int
    object_bytes: int


_MEASURE = Question[None, Extent]("measure", None, Extent)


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


async def topic_reports(feed: Feed, topics: Sequence[Topic]) -> list[dict[str, Any]]:
    """Raises `Refused`."""
    found = await extents(feed, [part for topic in topics for part in parts_of(topic)])
    return [
        {
            "name": topic.name,
            "id": str(topic.id),
            "config": dict(sorted(topic.config.items())),
            "partitions": [
                _partition_report(
                    index, feed.node.topics.placement(topic, index), found.get((id, index))
                )
                for id, index in parts_of(topic)
            ],
        }
        for topic in topics
    ]


async def extents(feed: Feed, parts: Iterable[Part]) -> dict[Part, Extent]:
    """Leave out the partitions that have no leader. Raises `Refused`."""
    led = list(dict.fromkeys(parts))
    if cluster := feed.node.cluster:
        placements = {part: cluster.view.placement(part) for part in led}
        led = [part for part, each in placements.items() if each and each.leader != NOBODY]
    return dict(zip(led, await feed.leaders.ask(_MEASURE, led, None), strict=True))


def snapshot_report(name: str, named: Named) -> dict[str, Any]:
    bounds = {"start_offsets": named.snapshot.starts, "end_offsets": named.snapshot.ends}
    facts = ("leader_epochs", "created_ms", "used_ms", "pinned", "expired")
    return {"name": name, **bounds} | {fact: getattr(named, fact) for fact in facts}


def _partition_report(index: int, placement: Placement, extent: Extent | None) -> dict[str, Any]:
    unknown = dict.fromkeys(Extent.__struct_fields__, 0) | {
        "start_offset": None,
        "end_offset": None,
    }
    return {
        "index": index,
        "leader": placement.leader if extent and placement.leader != NOBODY else None,
        "replicas": placement.replicas,
        "in_sync": placement.in_sync,
        **(msgspec.structs.asdict(extent) if extent else unknown),
    }


def offer(leaders: Leaders) -> None:
    leaders.offer(_MEASURE, _measure)


async def _measure(led: Led, _: None) -> list[Extent]:
    return [_extent(partition) for _, partition in led]


def _extent(partition: Partition) -> Extent:
    partition.require_caught_up()
    channels = [segment.channel for segment in partition.segments]
    return Extent(
        start_offset=partition.start_offset,
        end_offset=partition.high_watermark,
        size_bytes=sum(channel.size_bytes for channel in channels),
        hot_bytes=sum(channel.hot_bytes for channel in channels),
        disk_bytes=sum(channel.disk_bytes for channel in channels),
        object_bytes=sum(channel.object_bytes for channel in channels),
    )
