"""The calls between transaction coordinators and partition leaders, which may be on one broker.

A coordinator sends CLOSE to each leader, records its decision, and then sends MARK, the counterpart
of Kafka's WriteTxnMarkers. A leader sends INQUIRE to the coordinator when it gets a batch from a
producer that it has not admitted. It also inquires about any transaction that stays open, so that a
marker lost in a crash or a failover is written again.
"""

import msgspec

from headrace_broker.metadata.partition_state import TopicIdPartition
from headrace_broker.net.peer_rpc import PeerMethod
from headrace_broker.transactions.state import Transaction, TxnOffsetRange


class TxnMarkerRequest(msgspec.Struct, array_like=True):
    """The request of CLOSE and MARK: an id's state, and the partitions that the receiver leads."""

    state: Transaction
    parts: list[TopicIdPartition]
    commit: bool


class ProducerTxnState(msgspec.Struct, array_like=True):
    """The response to INQUIRE: a producer's transactional id and state, if coordinated there."""

    leader_epochs: dict[int, int]
    """The leader epoch of each `__transaction_state` partition that the broker had loaded, by
    index. The asker uses these to check that the response came from a current coordinator."""
    id: str | None = None
    state: Transaction | None = None


CLOSE = PeerMethod[TxnMarkerRequest, dict[TopicIdPartition, TxnOffsetRange] | None](
    "close", TxnMarkerRequest, dict[TopicIdPartition, TxnOffsetRange] | None
)
"""Stop a transaction's writes, and return its offset range in each partition where it has records.
The response is None if a partition may have lost some of those records."""
MARK = PeerMethod[TxnMarkerRequest, None]("mark", TxnMarkerRequest, None)
"""Write a decided transaction's markers, wherever they are missing."""
INQUIRE = PeerMethod[int, ProducerTxnState]("inquire", int, ProducerTxnState)
"""Return the state of a producer id."""
