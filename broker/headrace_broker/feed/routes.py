"""Where a trainer finds the replicas of a topic's partitions."""

from headrace.connection.feed import BrokerRoute, Routes
from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError, Code
from headrace_broker.metadata.topics import Topic
from headrace_broker.node import Node


def routes_of(node: Node, topic: Topic, caller: Caller) -> Routes | None:
    """Return the live brokers and each partition's leader. Raises `ApiError`.

    A single broker returns None.
    """
    if node.cluster.is_standalone:
        return None  # The trainer keeps its current address, which may be a proxy's.
    if node.cluster.is_cut_off:
        raise ApiError(Code.LEADER_NOT_AVAILABLE, "this broker is cut off from its cluster")
    brokers = {
        node_id: BrokerRoute(
            each.run_id,
            tuple((listener.host, listener.port) for listener in each.listeners),
            each.http_port,
            each.feed_socket,
            member.rack if (member := node.cluster.cache.members.get(node_id)) else "",
        )
        for node_id, each in node.cluster.cache.live.items()
    }
    leaders = [node.topics.partition_state(topic, each.index).leader for each in topic.partitions]
    followers = [node.cluster.follower_readers((topic.id, p.index)) for p in topic.partitions]
    return Routes(brokers, leaders, node.access.ticket(caller), followers)
