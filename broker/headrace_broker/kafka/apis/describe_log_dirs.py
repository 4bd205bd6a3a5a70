"""DescribeLogDirs 1-4.

A partition's size includes bytes that are still only in the hot tier, and excludes segments that
are only in object storage.
"""

import shutil
from functools import partial

from headrace_broker.access.acls import Op, Resource
from headrace_broker.errors import Code
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    if not request.caller.may(Op.DESCRIBE, Resource.CLUSTER):
        return request.respond(error_code=Code.CLUSTER_AUTHORIZATION_FAILED, results=[])
    root, asked = node.storage.layout.root, request.body.topics
    usage = await node.storage.threads.work(partial(shutil.disk_usage, root))
    wanted = None if asked is None else {(t.topic, index) for t in asked for index in t.partitions}
    topics = []
    for name, topic in node.topics.by_name.items():
        if partitions := [
            {
                "partition_index": each.index,
                "partition_size": sum(
                    s.summary.size_bytes for s in each.segments if not s.channel.is_evicted
                ),
                "offset_lag": 0,
                "is_future_key": False,
            }
            for each in topic.partitions
            if (wanted is None or (name, each.index) in wanted)
            and node.id in node.topics.partition_state(topic, each.index).all_replicas
        ]:
            topics.append({"name": name, "partitions": partitions})
    folder = {
        "error_code": Code.NONE,
        "log_dir": str(root),
        "topics": topics,
        "total_bytes": usage.total,
        "usable_bytes": usage.free,
    }
    return request.respond(error_code=Code.NONE, results=[folder])


API = Api(35, range(1, 5), handle)
