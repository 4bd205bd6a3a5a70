"""What clients asked of one run of the broker, and when each was answered."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf

from headrace.records.batch import Header


@dataclass(eq=False)
class Transaction:
    id: str
    serial: int
    producer: tuple[int, int]
    ready: float = inf
    """When its producer, told of every write, resolved to commit."""
    committed: float = inf
    over: float = inf
    """When its producer had an answer, good or bad, and went on."""
    records: list = field(default_factory=list)
    """Each one's partition and offset."""


@dataclass
class Record:
    key: bytes
    value: bytes
    acked: float = inf
    transaction: Transaction | None = None
    header: Header | None = None
    """Of its batch, if it is the first record of an idempotent one."""


@dataclass
class Commit:
    serial: int
    offset: int
    acked: float = inf


@dataclass
class Life:
    """A topic's, or a group member's."""

    began: float = inf
    doomed: float = inf
    ended: float = inf


@dataclass
class History:
    records: dict = field(default_factory=lambda: defaultdict(dict))
    """By topic and partition, and then by offset."""
    transactions: list[Transaction] = field(default_factory=list)
    commits: dict = field(default_factory=lambda: defaultdict(list))
    topics: dict[str, Life] = field(default_factory=dict)
    members: dict[str, Life] = field(default_factory=dict)
    trims: list = field(default_factory=list)
    """Of DeleteRecords, each partition and offset, with a `Life` for when it was asked."""
    producers: list = field(default_factory=list)
    """Each id and epoch that was handed out, with when."""
    safe: float = 0
    """All that was acknowledged by this time has been synced."""
    last_write: float = 0
    leader_epochs: dict = field(default_factory=dict)
