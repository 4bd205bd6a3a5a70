"""What coordinators and leaders say to each other in a cluster.

A coordinator first *closes* a transaction at each leader, then records its decision, then has the
leaders *mark* it. A leader that meets a write it has not admitted *inquires* of the coordinator.
It also inquires about whatever stays open, so a marker that a failover lost is written after all.
"""

import msgspec

from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.net.peer_rpc import PeerMethod
from headrace_broker.transactions.state import Transaction, TxnOffsetRange


class TxnMarkerRequest(msgspec.Struct, array_like=True):
    state: Transaction
    parts: list[TopicIdPartition]
    commit: bool


class ProducerTxnState(msgspec.Struct, array_like=True):
    """What one broker knows of a producer id."""

    leader_epochs: dict[int, int]
    """Of the internal partitions that it looked in."""
    id: str | None = None
    state: Transaction | None = None


CLOSE = PeerMethod[TxnMarkerRequest, dict[TopicIdPartition, TxnOffsetRange] | None](
    "close", TxnMarkerRequest, dict[TopicIdPartition, TxnOffsetRange] | None
)
"""The answer is None if a partition may have lost some of the transaction."""
MARK = PeerMethod[TxnMarkerRequest, None]("mark", TxnMarkerRequest, None)
INQUIRE = PeerMethod[int, ProducerTxnState]("inquire", int, ProducerTxnState)
