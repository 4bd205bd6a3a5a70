"""DescribeLogDirs 1-4.

A partition's size includes bytes that are still only in the hot tier, and excludes segments that
are only in object storage.
"""

import shutil
from functools import partial

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import Code
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.log.partition import Partition
from headrace_broker.node import Node
from headrace_broker.tiers.layout import FolderLayout


async def handle(node: Node, request: Request) -> Body:
    if code := request.caller.refusal(Op.DESCRIBE, Resource.CLUSTER):
        return request.respond(error_code=code, results=[])
    layout, asked = node.storage.layout, request.body.topics
    wanted = None if asked is None else {(t.topic, index) for t in asked for index in t.partitions}
    held: dict[FolderLayout, dict[str, list[Partition]]] = {each: {} for each in layout.folders}
    for name, topic in node.topics.by_name.items():
        for each in topic.partitions:
            is_replica = node.id in node.topics.partition_state(topic, each.index).all_replicas
            if is_replica and (wanted is None or (name, each.index) in wanted):
                held[layout.folder_of(topic.id, each.index)].setdefault(name, []).append(each)
    results = [await _describe_folder(node, *each) for each in held.items()]
    return request.respond(error_code=Code.NONE, results=results)


async def _describe_folder(
    node: Node, folder: FolderLayout, topics: dict[str, list[Partition]]
) -> dict[str, object]:
    usage = await node.storage.threads.work(partial(shutil.disk_usage, folder.root))
    return {
        "error_code": Code.NONE,
        "log_dir": str(folder.root),
        "topics": [
            {"name": name, "partitions": list(map(_describe_partition, partitions))}
            for name, partitions in topics.items()
        ],
        "total_bytes": usage.total,
        "usable_bytes": usage.free,
    }


def _describe_partition(partition: Partition) -> dict[str, object]:
    local = (each for each in partition.segments if not each.channel.is_evicted)
    return {
        "partition_index": partition.index,
        "partition_size": sum(each.summary.size_bytes for each in local),
        "offset_lag": 0,
        "is_future_key": False,
    }


API = Api(35, range(1, 5), handle)
