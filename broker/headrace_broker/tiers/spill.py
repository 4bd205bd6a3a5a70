"""The disk I/O of spilling: the order of writes and syncs that makes bytes durable.

`migrator.py` decides when to spill. `journal.py` explains the journal and its checkpoints.

Invariants, on which recovery relies:
- If a channel has a file or a journal entry, every earlier channel of its partition is complete and
  synced in its own segment file.
- A journal file is deleted only when all it says is in synced segment files or a newer journal
  file.
- After a failed sync nothing more is written. Linux may have dropped the pages, and a second sync
  would then succeed, and let a checkpoint record bytes as durable that the disk does not have.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple
from uuid import UUID

from headrace_broker.errors import SyncFailed
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.channel import MixChannel
from headrace_broker.tiers.device import Disk, FileWrite
from headrace_broker.tiers.journal import COMPACTED, LOG_START, TRUNCATED, Journal, JournalEntry
from headrace_broker.tuning import Tuning


class Route(Enum):
    """Where a spill writes a channel's bytes."""

    JOURNAL = auto()
    """Make the bytes durable in the journal only."""
    COPY = auto()
    """Write bytes that are already durable in the journal to the segment file, without a sync."""
    FILE = auto()
    """Write the bytes to the segment file, and sync it."""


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
    """The writer of segment files and the journal, which also runs the journal's checkpoints.

    Methods block; call them from one thread at a time. A call may be repeated after an `OSError`.
    """

    def __init__(
        self, disk: Disk, journal: Journal, durable: Sequence[JournalEntry], tuning: Tuning
    ) -> None:
        self._tuning = tuning
        self._disk = disk
        self._journal = journal
        self._checkpoint_entries: dict[tuple[UUID, int, int], JournalEntry] = {}
        """What a checkpoint writes again: each partition's latest entry of each kind, less data."""
        self._unsynced_names: set[MixChannel] = set()
        """The channels whose files are new, and whose directory entries have not been synced."""
        self._unsynced: dict[MixChannel, int] = {}
        """By channel, the end of the bytes that only the current journal file makes durable."""
        self._owed: dict[MixChannel, int] | None = None
        """Like `_unsynced`, for older journal files. None unless a checkpoint is under way."""
        self._sync_failure: SyncFailed | None = None
        self._remember(durable)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Repeat a `SyncFailed` to the calls that were queued before the broker could stop."""
        if self._sync_failure:
            raise self._sync_failure
        try:
            yield
        except SyncFailed as failure:
            self._sync_failure = failure
            raise

    @property
    def journal_bytes(self) -> int:
        return self._journal.older_bytes + self._journal.size_bytes

    def write(self, pieces: Sequence[SpillPiece]) -> None:
        """Write each piece by its route, sync the `FILE` ones, and then commit to the journal."""
        # A `FILE` piece may end within a batch, which recovery would take for damage if that end
        # were recorded. The `JOURNAL` piece that then follows replaces its entry.
        entries: dict[MixChannel, JournalEntry] = {}
        # A segment's file must be complete and synced before the next one's is created. So a piece
        # waits for as many stages as its partition has earlier pieces that end a segment.
        stages: defaultdict[int, list[SpillPiece]] = defaultdict(list)
        ended: Counter[tuple[UUID, int]] = Counter()
        for piece in pieces:
            channel, route, position, parts, size_bytes, last = piece
            if channel.dropped:
                continue
            if route is Route.JOURNAL:
                self._unsynced[channel] = position + size_bytes
                entries[channel] = JournalEntry(channel.id, position, parts)
                continue
            stages[ended[channel.id[:2]] if ended else 0].append(piece)
            if route is Route.FILE:
                entries[channel] = JournalEntry(channel.id, position + size_bytes)
            if last:
                ended[channel.id[:2]] += 1
        with self._writing():
            for stage in stages.values():
                self._write_segments(stage)
            self._commit(list(entries.values()))
            self._advance_checkpoint(self._tuning.checkpoint_syncs_per_write)

    def _write_segments(self, pieces: Sequence[SpillPiece]) -> None:
        writes = []
        for channel, _, position, parts, size_bytes, _ in pieces:
            if position == 0:
                self._disk.make_folder(channel.path.parent)
                self._unsynced_names.add(channel)
            is_bulk = size_bytes >= self._tuning.bulk_bytes
            writes.append(FileWrite(channel.path, position, parts, is_bulk))
        self._disk.write_each(writes)
        self._sync({each.channel: each.end_position for each in pieces if each.route is Route.FILE})

    def record_log_starts(self, log_starts: Sequence[ChannelId]) -> None:
        """Record each partition's new first segment. Call this before deleting earlier files."""
        self._commit([JournalEntry(channel, LOG_START) for channel in log_starts])

    def record_compacted(self, successor: ChannelId) -> None:
        """Record `COMPACTED` below `successor`. Call this before replacing those segment files.

        The segments must be complete and synced, since recovery will ignore their journal entries.
        """
        known = self._checkpoint_entries.get((*successor[:2], COMPACTED))
        if known is None or known.channel.base_offset < successor.base_offset:
            self._commit([JournalEntry(successor, COMPACTED)])

    def record_truncation(self, log_start: ChannelId) -> None:
        """Record `TRUNCATED`, which cancels all of a partition's earlier journal entries.

        The partition must be complete in synced segment files.
        """
        with self._writing():
            self._journal.commit([JournalEntry(log_start, TRUNCATED)])
        for kind in (0, COMPACTED):
            self._checkpoint_entries.pop((*log_start[:2], kind), None)
        self._remember([JournalEntry(log_start, LOG_START)])

    def forget(self, topic_id: UUID) -> None:
        """Leave a deleted topic out of future checkpoints."""
        self._checkpoint_entries = {
            key: entry for key, entry in self._checkpoint_entries.items() if key[0] != topic_id
        }

    def checkpoint(self) -> None:
        """Run a checkpoint as far as it can go. If all is spilled, no data stays in the journal."""
        with self._writing():
            if self._owed is None or not self._journal.is_empty:
                self._begin_checkpoint()
            self._advance_checkpoint(None)

    def _begin_checkpoint(self) -> None:
        self._journal.rotate()
        self._owed, self._unsynced = (self._owed or {}) | self._unsynced, {}

    def _advance_checkpoint(self, max_syncs: int | None) -> None:
        """Begin a checkpoint if one is due, sync some of its files, and finish it if none remain.

        `max_syncs` limits each call, since syncing thousands of files at once would stall spilling.
        """
        if self._owed is None:
            if self._journal.size_bytes < self._tuning.journal_bytes:
                return
            self._begin_checkpoint()
            assert self._owed is not None
        copied = (c for c, end in self._owed.items() if c.spilled_bytes >= end or c.dropped)
        self._sync({channel: channel.spilled_bytes for channel in islice(copied, max_syncs)})
        if not self._owed:
            self._journal.commit(self._checkpoint_entries.values())
            self._journal.drop_older()
            self._owed = None

    def _sync(self, file_bytes: dict[MixChannel, int]) -> None:
        """Sync segment files, each of which has been written up to its position in `file_bytes`."""
        live = [channel for channel in file_bytes if not channel.dropped]
        folders = [channel.path.parent for channel in live if channel in self._unsynced_names]
        parents = [folder.parent for folder in folders]
        if paths := [*(channel.path for channel in live), *dict.fromkeys(folders + parents)]:
            self._disk.sync_each(paths)
        for channel, size_bytes in file_bytes.items():
            self._unsynced_names.discard(channel)
            for ends in (self._unsynced, self._owed or {}):
                if channel.dropped or ends.get(channel, 0) <= size_bytes:
                    ends.pop(channel, None)

    def _commit(self, entries: Sequence[JournalEntry]) -> None:
        with self._writing():
            self._journal.commit(entries)
        self._remember(entries)

    def _remember(self, entries: Sequence[JournalEntry]) -> None:
        for entry in entries:
            channel, position, parts = entry
            key = (channel.topic_id, channel.partition, entry.kind)
            self._checkpoint_entries[key] = JournalEntry(channel, position + sum(map(len, parts)))
