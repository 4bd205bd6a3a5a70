"""The brokers that a client is told of, by the same kind of listener as it came to."""

from typing import NamedTuple

from headrace_broker.controller.departures import departed
from headrace_broker.errors import Code, Refused
from headrace_broker.kafka.messages import Peer
from headrace_broker.metadata.cache import View
from headrace_broker.metadata.records import Listener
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
    view = node.cluster.view
    for id, each in view.live.items():
        brokers[id] = _broker(view, peer, id, each.listeners)
    controller_id = view.controller_id if view.controller_id in brokers else node.id
    return Roster(tuple(sorted(brokers.values())), controller_id)


def departed_brokers(node: Node, peer: Peer, running: Roster) -> tuple[Broker, ...]:
    """Return the brokers that are down and that this client must not forget yet.

    Other clients are told only of running brokers, as by Kafka, since they ask each listed broker
    for its groups and transactions. A broker whose address another has taken over is left out.
    """
    if not peer.is_librdkafka:
        return ()
    view, taken = node.cluster.view, {(each.host, each.port) for each in running.brokers}
    found = (_broker(view, peer, id, each) for id, each in departed(view).items() if id != node.id)
    return tuple(each for each in found if (each.host, each.port) not in taken)


def _broker(view: View, peer: Peer, node_id: int, listeners: tuple[Listener, ...]) -> Broker:
    listener = listeners[min(peer.listener, len(listeners) - 1)]
    rack = (view.members[node_id].rack or None) if node_id in view.members else None
    return Broker(node_id, listener.host or peer.advertised[0], listener.port, rack)


def require_informed(node: Node) -> None:
    """Close the connection rather than mislead. The client then asks another broker."""
    if node.cluster.is_cut_off:
        raise Refused(Code.LEADER_NOT_AVAILABLE, "this broker is cut off from its cluster")
