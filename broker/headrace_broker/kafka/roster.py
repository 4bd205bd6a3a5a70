"""The brokers that a client is told of, by the same kind of listener as it came to."""

from typing import NamedTuple

from headrace_broker.errors import Code, Refused
from headrace_broker.kafka.messages import Peer
from headrace_broker.node import Node


class Broker(NamedTuple):
    node_id: int
    host: str
    port: int
    rack: str | None


class Roster(NamedTuple):
    brokers: tuple[Broker, ...]
    controller_id: int
    """Any broker takes what clients send to the controller, so this one stands in for none."""


def roster(node: Node, peer: Peer) -> Roster:
    brokers = {node.id: Broker(node.id, *peer.advertised, node.settings.rack)}
    if node.cluster is None:
        return Roster(tuple(brokers.values()), node.id)
    view = node.cluster.view
    for id, each in view.live.items():
        listener = each.listeners[min(peer.listener, len(each.listeners) - 1)]
        rack = view.members[id].rack if id in view.members else None
        brokers[id] = Broker(id, listener.host or peer.advertised[0], listener.port, rack)
    controller_id = view.controller_id if view.controller_id in brokers else node.id
    return Roster(tuple(sorted(brokers.values())), controller_id)


def require_informed(node: Node) -> None:
    """Close the connection rather than mislead. The client then asks another broker."""
    if node.cluster and node.cluster.is_cut_off:
        raise Refused(Code.LEADER_NOT_AVAILABLE, "this broker is cut off from its cluster")
