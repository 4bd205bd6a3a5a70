"""The disk's side of spilling: the order of writes and syncs that makes bytes durable.

Invariants, on which recovery relies:
- If a channel has a file or a journal entry, every earlier channel of its partition is whole and
  synced in its own file.
- Journal files are dropped only when all that they say is in synced files or has been said again.
"""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.channel import MixChannel
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.journal import COMPACTED, LOG_START, TRUNCATED, Journal, JournalEntry
from headrace_broker.tuning import Tuning


class Route(Enum):
    JOURNAL = auto()
    """Make them durable in the journal alone."""
    COPY = auto()
    """Put in the channel's file what the journal has made durable already."""
    FILE = auto()
    """Write and sync the channel's file."""


def route_of(channel: MixChannel, tuning: Tuning) -> Route:
    """Return the cheapest way to make a channel's newest bytes durable."""
    is_bulk = channel.size_bytes - channel.durable_bytes >= tuning.bulk_bytes
    return Route.FILE if is_bulk or channel.sealed else Route.JOURNAL


class SpillPiece(NamedTuple):
    """Consecutive bytes of one channel, on their way to disk."""

    channel: MixChannel
    route: Route
    position: int
    parts: Sequence[memoryview]
    size_bytes: int
    last: bool = False
    """Whether the channel is sealed and ends with this piece."""

    @property
    def end_position(self) -> int:
        return self.position + self.size_bytes


class Spill:
    """Its methods block, and one thread at a time may call them. Any may be repeated."""

    def __init__(
        self, disk: Disk, journal: Journal, durable: Sequence[JournalEntry], tuning: Tuning
    ) -> None:
        self._tuning = tuning
        self._disk = disk
        self._journal = journal
        self._facts: dict[tuple[UUID, int, int], JournalEntry] = {}
        """Per partition, its floor, seal and newest durable end: what a new journal repeats."""
        self._unnamed: set[Path] = set()
        """Files whose names a power cut could take."""
        self._unsynced: dict[MixChannel, int] = {}
        """By channel, the end of the bytes that only the current journal file makes durable."""
        self._owed: dict[MixChannel, int] | None = None
        """During a checkpoint, those that still rely on an older journal file."""
        self._remember(durable)

    @property
    def journal_bytes(self) -> int:
        return self._journal.older_bytes + self._journal.size_bytes

    def write(self, pieces: Sequence[SpillPiece]) -> None:
        """Take each piece by its route: copy, sync, record."""
        entries = []
        to_sync = []
        for channel, route, position, parts, size_bytes, last in pieces:
            if channel.dropped:
                continue
            end = position + size_bytes
            if route is Route.JOURNAL:
                self._unsynced[channel] = end
                entries.append(JournalEntry(channel.id, position, parts))
                continue
            if position == 0:
                self._disk.make_folder(channel.path.parent)
                self._unnamed.add(channel.path)
            bulk = size_bytes >= self._tuning.bulk_bytes
            (self._disk.write_bulk if bulk else self._disk.write)(channel.path, position, parts)
            if route is Route.FILE:
                entries.append(JournalEntry(channel.id, end))
                if last:
                    self._sync(channel, end)  # Now, since the next piece may create its successor.
                else:
                    to_sync.append((channel, end))
        for channel, end in to_sync:
            self._sync(channel, end)
        self._commit(entries)
        self._advance_checkpoint(self._tuning.checkpoint_syncs_per_write)

    def record_log_starts(self, floors: Sequence[ChannelId]) -> None:
        """Record that these partitions' earlier channels are deleted, before their files go."""
        self._commit([JournalEntry(channel, LOG_START) for channel in floors])

    def supersede(self, successor: ChannelId) -> None:
        """Record that the channels before this one are synced, before their files are replaced."""
        known = self._facts.get((*successor[:2], COMPACTED))
        if known is None or known.channel.base_offset < successor.base_offset:
            self._commit([JournalEntry(successor, COMPACTED)])

    def cut(self, floor: ChannelId) -> None:
        """Void all that is recorded of a partition. It must be whole in synced files."""
        self._journal.commit([JournalEntry(floor, TRUNCATED)])
        for kind in (0, COMPACTED):
            self._facts.pop((*floor[:2], kind), None)
        self._remember([JournalEntry(floor, LOG_START)])

    def forget(self, topic_id: UUID) -> None:
        self._facts = {key: fact for key, fact in self._facts.items() if key[0] != topic_id}

    def checkpoint(self) -> None:
        """Sync every file. If all is spilled, that leaves a journal with no data in it."""
        if self._owed is None or not self._journal.is_empty:
            self._begin_checkpoint()
        self._advance_checkpoint(None)

    def _begin_checkpoint(self) -> None:
        self._journal.rotate()
        self._owed, self._unsynced = (self._owed or {}) | self._unsynced, {}

    def _advance_checkpoint(self, max_syncs: int | None) -> None:
        """Take a few steps only: syncing thousands of files at once would stall spilling."""
        if self._owed is None:
            if self._journal.size_bytes < self._tuning.journal_bytes:
                return
            self._begin_checkpoint()
            assert self._owed is not None
        copied = (c for c, end in self._owed.items() if c.spilled_bytes >= end or c.dropped)
        for channel in list(islice(copied, max_syncs)):
            self._sync(channel, channel.spilled_bytes)
        if not self._owed:
            self._journal.commit(self._facts.values())
            self._journal.drop_older()
            self._owed = None

    def _sync(self, channel: MixChannel, file_bytes: int) -> None:
        path = channel.path
        if not channel.dropped:
            self._disk.sync(path)
            if path in self._unnamed:
                self._disk.sync(path.parent)
                self._disk.sync(path.parent.parent)
        self._unnamed.discard(path)
        for ends in (self._unsynced, self._owed or {}):
            if channel.dropped or ends.get(channel, 0) <= file_bytes:
                ends.pop(channel, None)

    def _commit(self, entries: Sequence[JournalEntry]) -> None:
        self._journal.commit(entries)
        self._remember(entries)

    def _remember(self, entries: Sequence[JournalEntry]) -> None:
        for entry in entries:
            channel, position, parts = entry
            key = (channel.topic_id, channel.partition, entry.kind)
            self._facts[key] = JournalEntry(channel, position + sum(map(len, parts)))
