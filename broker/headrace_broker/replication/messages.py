"""What a follower and a leader say to each other.

A session lasts as long as its line. A follower names each partition once and gives it a slot, and
from then on only what has changed is mentioned, so an idle partition costs nothing.
"""

from enum import IntEnum
from uuid import UUID

import msgspec

CONVERSATION = "replicate"
MAX_WAIT_S = 0.25
"""A leader answers at least this often."""
SILENCE_S = 10.0
"""After this long without a word, either side begins a new session."""


class Follow(msgspec.Struct, array_like=True):
    slot: int
    topic_id: UUID
    index: int
    leader_epoch: int
    end_offset: int
    last_epoch: int
    rewrites: int
    """As this leader gave it when it last told the follower to restart, or else -1."""


class Pull(msgspec.Struct, array_like=True):
    broker_epoch: int
    follows: list[Follow]
    stored: list[tuple[int, int]]
    """A slot, and the end of what it now has as durably as its topic asks."""
    dropped: list[int]


class Run(msgspec.Struct, array_like=True):
    """Some batches, which may be none. Their bytes are in the answer's body, in order."""

    slot: int
    size_bytes: int
    high_watermark: int
    start_offset: int
    may_have_tables: bool


class Remedy(IntEnum):
    RETRY = 0
    CUT = 1
    """The logs differ. The leader's records of `epoch`, its last in common, end at `offset`."""
    RESTART = 2
    """What comes next has been deleted or compacted. Drop everything, and go on at `offset`."""


class Verdict(msgspec.Struct, array_like=True):
    """It ends a slot."""

    slot: int
    remedy: Remedy
    offset: int = -1
    epoch: int = -1
    rewrites: int = -1


class Answer(msgspec.Struct, array_like=True):
    runs: list[Run]
    verdicts: list[Verdict]
