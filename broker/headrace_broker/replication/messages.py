"""What a follower and a leader say to each other.

A session lasts as long as its line. A follower names each partition once and gives it a slot, and
from then on only what has changed is mentioned, so an idle partition costs nothing.
"""

from enum import IntEnum
from uuid import UUID

import msgspec

REPLICATION_STREAM = "replicate"
MAX_WAIT_S = 0.25
"""A leader answers at least this often."""
SILENCE_S = 10.0
"""After this long without a word, either side begins a new session."""


class FetchPartition(msgspec.Struct, array_like=True):
    slot: int
    topic_id: UUID
    index: int
    leader_epoch: int
    end_offset: int
    last_epoch: int
    rewrites: int
    """As this leader gave it when it last told the follower to restart, or else -1."""


class ReplicaFetchRequest(msgspec.Struct, array_like=True):
    broker_epoch: int
    follows: list[FetchPartition]
    stored: list[tuple[int, int]]
    """A slot, and the end of what it now has as durably as its topic asks."""
    dropped: list[int]


class PartitionData(msgspec.Struct, array_like=True):
    """Some batches, which may be none. Their bytes are in the answer's body, in order."""

    slot: int
    size_bytes: int
    high_watermark: int
    start_offset: int
    may_have_tables: bool


class FetchError(IntEnum):
    RETRY = 0
    DIVERGING_EPOCH = 1
    """The logs differ. The leader's records of `epoch`, its last in common, end at `offset`."""
    OFFSET_OUT_OF_RANGE = 2
    """What comes next has been deleted or compacted. Drop everything, and go on at `offset`."""


class PartitionError(msgspec.Struct, array_like=True):
    """It ends a slot."""

    slot: int
    code: FetchError
    offset: int = -1
    epoch: int = -1
    rewrites: int = -1


class ReplicaFetchResponse(msgspec.Struct, array_like=True):
    runs: list[PartitionData]
    errors: list[PartitionError]
