"""The broker addresses in Metadata, DescribeCluster and FindCoordinator responses.

A client gets each broker's address on the listener that corresponds to the one it connected to.
"""

from typing import NamedTuple

from headrace_broker.controller.departures import departed
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import ClientSession
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.records import Listener
from headrace_broker.node import Node


class BrokerEndpoint(NamedTuple):
    """A broker's advertised address on one listener."""

    node_id: int
    host: str
    port: int
    rack: str | None


class BrokerList(NamedTuple):
    """The running brokers, and the one that clients should treat as the controller."""

    brokers: tuple[BrokerEndpoint, ...]
    controller_id: int
    """This broker's id if there is no controller, since any broker serves controller requests."""


def running_brokers(node: Node, peer: ClientSession) -> BrokerList:
    brokers = {node.id: BrokerEndpoint(node.id, *peer.advertised, node.settings.rack)}
    cache = node.cluster.cache
    for id, each in cache.live.items():
        brokers[id] = _broker(cache, peer, id, each.listeners)
    controller_id = cache.controller_id if cache.controller_id in brokers else node.id
    return BrokerList(tuple(sorted(brokers.values())), controller_id)


def departed_brokers(
    node: Node, peer: ClientSession, running: BrokerList
) -> tuple[BrokerEndpoint, ...]:
    """Return the brokers that went down recently, for a librdkafka client not to forget yet.

    Other clients are told only of running brokers, as in Kafka, since they ask each listed broker
    for its groups and transactions. A broker whose address another has taken over is left out.
    """
    if not peer.is_librdkafka:
        return ()
    cache, taken = node.cluster.cache, {(each.host, each.port) for each in running.brokers}
    found = (
        _broker(cache, peer, id, each) for id, each in departed(cache).items() if id != node.id
    )
    return tuple(each for each in found if (each.host, each.port) not in taken)


def _broker(
    cache: MetadataCache, peer: ClientSession, node_id: int, listeners: tuple[Listener, ...]
) -> BrokerEndpoint:
    listener = listeners[min(peer.listener, len(listeners) - 1)]
    rack = (cache.members[node_id].rack or None) if node_id in cache.members else None
    return BrokerEndpoint(node_id, listener.host or peer.advertised[0], listener.port, rack)


def require_informed(node: Node) -> None:
    """Raise `ApiError` if this broker is cut off from its cluster, and so has stale metadata.

    Handlers let the error close the connection, which makes the client ask another broker.
    """
    if node.cluster.is_cut_off:
        raise ApiError(Code.LEADER_NOT_AVAILABLE, "this broker is cut off from its cluster")
