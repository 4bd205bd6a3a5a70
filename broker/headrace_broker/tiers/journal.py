"""The journal: one write-ahead log for all partitions, so that one sync makes them all durable.

Appends land in memory (the *hot tier*). Syncing each partition's segment file would cost thousands
of syncs for a few bytes each. So small appends are written here together and synced once, and are
copied to their segment files later. `spill.py` writes entries; `log/recovery.py` applies them.

A *channel* is the bytes of one segment, named by topic id, partition and base offset. A journal
file (`journal/N.journal`) is a header followed by entries, and zeros may follow the last. An entry
is a fixed-size *head* and optional data, each with its own CRC-32C. There are four kinds:

- Data: the channel is durable up to the end of this entry. The entry either carries the bytes, or
  is empty and only records a position, as it does for bytes synced in the segment file.
- `LOG_START`: the partition's segments below this base offset are deleted.
- `COMPACTED`: the segments below this base offset are complete in their files, which compaction may
  have rewritten. Data entries for those segments are ignored.
- `TRUNCATED`: a `LOG_START` that also cancels all earlier entries of the partition, because the
  replica is about to be truncated and its offsets will be used again.

The normal sequence:
1. Within about 50 ms of an append, or at once if something waits for durability, a *spill round*
   collects every channel's new bytes.
2. A channel with 256 KiB or more, or whose segment has been rolled, is written to its segment file.
   Such files are written and synced several at a time. Each gets an entry that is empty or, if the
   segment is still active, carries its last, partial page. Other channels' bytes go in entries.
3. `commit` appends the entries in one write, and syncs. The bytes are now durable. (A large round
   takes several commits.)
4. Later, the journalled bytes are copied from memory to their segment files, without a sync. Only
   then may their hot blocks be reused. A running broker never reads the journal.
5. When the journal file reaches 64 MiB, a *checkpoint* rotates to a new file. A few at a time, it
   syncs the segment files that rely on the older journal files. Then it writes each partition's log
   start, compaction point and durable end again, and deletes the older files, oldest first.
6. A start replays all files in order into the segment files, adds any later bytes that survive in
   the hot tier, syncs, and checkpoints. A clean stop checkpoints too, leaving no data to replay.

If the disk refuses a write, the write is retried at the same position, and appends are refused
meanwhile. If a sync fails, the broker stops.

A crash can *tear* the last write. Nothing in that write had been reported durable, so a start skips
its entries that fail their checksums. *Damage* is a change to bytes that were synced, and must not
be skipped: the start fails, and asks for `headrace verify --repair`. The format does not mark where
a write begins, so `replay` tells the two apart by these rules:

- A power cut leaves any of a write's sectors as zeros, and a kill leaves off the write's end. A
  checksum that fails by exactly one bit, with no such zeros to explain it, means damage.
- Two entries that carry successive bytes of one channel belong to different writes. The first was
  therefore synced, with all that precedes it in its file, and any flaw there is damage. Likewise a
  bad file header is damage if anything follows it.
- Any other flaw wider than one bit counts as a tear. Its bytes need not be zeros, since a refused
  write can leave some of its own behind. Such a flaw in a head ends the reading of that file.
- A one-bit flaw that zeros could explain is ambiguous. If it is in an entry's data and the hot tier
  has survived, it is a tear if the hot tier still has all those bytes, and otherwise damage.
  In other cases the start skips the entry, and notes a possible loss of records. (If the bit is in
  a head's own CRC, the entry is intact and is used.)

Invariants:
- A data entry ends where a batch ends.
- Applying an entry twice is harmless, and each entry of a write is true without the others.
- A write is synced before the next begins, and has at most one entry with bytes for each channel.
- A journal file is deleted only when all it says is in synced segments or a newer journal file.
- A broker never appends to a file that an earlier run wrote.
"""

import re
import struct
from collections.abc import Collection, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

from headrace.checksum import crc32c
from headrace_broker.errors import require_version
from headrace_broker.tiers.block import ChannelId
from headrace_broker.tiers.crc import CRC_BYTES, find_flipped_bit, verify_crc, with_crc
from headrace_broker.tiers.device import Disk, FileWrite
from headrace_broker.tuning import DEFAULT_TUNING, Tuning

VERSION = 2
_MAGIC = b"HRJL"
_SUFFIX = ".journal"
_NAME = re.compile(r"[0-9]{12}\.journal")
_FILE_HEADER = struct.Struct("<4sI")
_HEAD = struct.Struct("<16siqqII")
"""An entry's head: topic id, partition, base offset, position, data size and the data's CRC-32C.

Like the file header, the head is followed by its own CRC-32C.
"""
LOG_START, COMPACTED, TRUNCATED = -1, -2, -3
"""The kinds of entry that have no data. Each is stored in place of a position."""
_SECTOR_BYTES = 512
"""The smallest unit that a disk writes whole or not at all."""


class JournalEntry(NamedTuple):
    """One journal entry. For data, `parts` are the channel's bytes from `position` on."""

    channel: ChannelId
    position: int
    parts: Sequence[memoryview] = ()

    @property
    def kind(self) -> int:
        """`LOG_START`, `COMPACTED`, `TRUNCATED`, or 0 for data."""
        return min(self.position, 0)


class Cause(Enum):
    """Why part of a journal file fails its checksum."""

    TEAR = auto()
    """A crash interrupted the write, so nothing that was reported durable is missing."""
    DAMAGE = auto()
    """The bytes changed after they were synced."""
    EITHER = auto()
    """Ambiguous: one bit is wrong, in an entry that may be part of a torn last write."""


class Flaw(NamedTuple):
    """A file's header, an entry's head or an entry's data that fails its checksum."""

    path: Path
    position: int
    cause: Cause
    flipped_bit: int | None
    """The wrong bit's number, counted from `position`, if the checksum fails by exactly one bit."""
    entry: JournalEntry | None = None
    """The entry as it is stored, if the flaw is in its data."""


class Journal:
    """The journal files of one data folder. Methods block; call them from one thread at a time."""

    def __init__(self, disk: Disk, folder: Path, tuning: Tuning = DEFAULT_TUNING) -> None:
        self._growth_bytes = tuning.journal_growth_bytes
        self._disk = disk
        self._folder = folder
        self._path: Path | None = None
        self.size_bytes = 0
        """Where the current file's entries end."""
        self.older_bytes = 0
        """The size of the files that this run has rotated away from and not yet dropped."""
        self._file_bytes = 0
        """How far the current file has been zero-filled."""

    @property
    def is_empty(self) -> bool:
        """Whether the current file has no entry."""
        return self.size_bytes <= _FILE_HEADER.size + CRC_BYTES

    def _files(self) -> list[Path]:
        names = self._disk.names(self._folder)
        return [self._folder / name for name in names if _NAME.fullmatch(name)]

    def replay(self) -> tuple[list[JournalEntry], list[Flaw]]:
        """Return the intact entries of all files, oldest first, and the flaws between them."""
        decoder = _Decoder()
        for path in self._files():
            decoder.decode(path, self._disk.read(path, 0, self._disk.size(path)))
        return decoder.entries, decoder.flaws

    def rotate(self) -> None:
        """Start a new journal file. Older files are still replayed until `drop_older`."""
        number = max((int(path.stem) for path in self._files()), default=0) + 1
        path = self._folder / f"{number:012d}{_SUFFIX}"
        header = with_crc(_FILE_HEADER.pack(_MAGIC, VERSION))
        self._disk.write(path, 0, [memoryview(header)])
        self._disk.sync(path)
        self._disk.sync(self._folder)
        self.older_bytes += self.size_bytes
        self._path, self.size_bytes, self._file_bytes = path, len(header), len(header)

    def commit(self, entries: Collection[JournalEntry]) -> None:
        """Append entries in one write, and sync them. After an `OSError` it may be repeated."""
        assert self._path is not None
        parts = [part for entry in entries for part in (_head_of(entry), *entry.parts)]
        if not parts:
            return
        end = self.size_bytes + (size_bytes := sum(map(len, parts)))
        if size_bytes < self._growth_bytes:
            self._disk.write(self._path, self.size_bytes, parts)
        else:
            self._disk.write_each([FileWrite(self._path, self.size_bytes, parts, is_bulk=True)])
        has_data = any(entry.parts for entry in entries)
        if has_data and end > self._file_bytes and size_bytes < self._growth_bytes // 8:
            # A sync takes half as long if the file has not grown, so zero-fill well ahead.
            with suppress(OSError):
                self._disk.write(self._path, end, [memoryview(bytes(self._growth_bytes))])
                self._file_bytes = end + self._growth_bytes
        self._disk.sync_bytes(self._path)
        self.size_bytes = end

    def drop_older(self) -> None:
        """Delete every journal file but the current one."""
        for path in self._files():
            if path != self._path:
                self._disk.remove(path)
                # Sync each removal, oldest first, so that no entry outlives the `TRUNCATED` entry
                # that cancels it.
                self._disk.sync(self._folder)
        self.older_bytes = 0


def _head_of(entry: JournalEntry) -> memoryview:
    (topic_id, partition, base_offset), position, parts = entry
    size_bytes = crc = 0
    for part in parts:
        size_bytes, crc = size_bytes + len(part), crc32c(part, crc)
    head = _HEAD.pack(topic_id.bytes, partition, base_offset, position, size_bytes, crc)
    return memoryview(with_crc(head))


class _Decoder:
    """A parser of journal files, given oldest first, that classifies each flaw that it finds."""

    def __init__(self) -> None:
        self.entries: list[JournalEntry] = []
        self.flaws: list[Flaw] = []
        self._latest: dict[ChannelId, tuple[int, range]] = {}
        """By channel, its latest data entry's position, and its file's flaws up to that entry."""
        self._earlier_flaws = 0
        """How many of the flaws are in the files before the one being decoded."""

    def decode(self, path: Path, file: memoryview) -> None:
        self._earlier_flaws = len(self.flaws)
        written_bytes = len(bytes(file).rstrip(b"\0"))
        at = _FILE_HEADER.size + CRC_BYTES
        if (header := verify_crc(file, _FILE_HEADER.size)) is None:
            # A file's header is synced before its first entry is written.
            cause = Cause.DAMAGE if written_bytes > at else Cause.TEAR
            self.flaws.append(Flaw(path, 0, cause, find_flipped_bit(file, _FILE_HEADER.size)))
            return
        require_version(_FILE_HEADER.unpack(header)[1], VERSION, of=path)
        while at < written_bytes:
            at = self._decode_entry(path, file, at, written_bytes)

    def _decode_entry(self, path: Path, file: memoryview, at: int, written_bytes: int) -> int:
        """Return the position of the next entry, or the file's end if that cannot be known."""

        def may_be_unwritten(position: int) -> bool:
            sector = position - position % _SECTOR_BYTES
            # The write may have begun with this entry, in a sector that earlier ones share.
            is_blank = not any(file[max(sector, at) : sector + _SECTOR_BYTES])
            return is_blank or position >= written_bytes

        data_at, are_fields_intact = at + _HEAD.size + CRC_BYTES, True
        if verify_crc(file[at:], _HEAD.size) is None:
            if (bit := find_flipped_bit(file[at:], _HEAD.size)) is None:
                self.flaws.append(Flaw(path, at, Cause.TEAR, None))
                return len(file)
            are_fields_intact = bit >= 8 * _HEAD.size
            cause = Cause.TEAR if are_fields_intact else Cause.EITHER
            self.flaws.append(
                Flaw(path, at, cause if may_be_unwritten(at + bit // 8) else Cause.DAMAGE, bit)
            )
        topic_id, partition, base_offset, position, size_bytes, crc = _HEAD.unpack_from(file, at)
        end: int = data_at + size_bytes
        data = file[data_at:end]
        if not are_fields_intact:
            return end
        entry = JournalEntry(
            ChannelId(UUID(bytes=topic_id), partition, base_offset), position, [data]
        )
        if len(data) == size_bytes and crc32c(data) == crc:
            self.entries.append(entry)
        else:
            checked = memoryview(bytes(data) + crc.to_bytes(CRC_BYTES, "little"))
            if (bit := find_flipped_bit(checked, size_bytes)) is None or bit >= 8 * size_bytes:
                self.flaws.append(Flaw(path, data_at, Cause.TEAR, None, entry))
            else:
                # Any blank sector counts, since in large data a tear can pass for a flip elsewhere.
                sectors = range(data_at - data_at % _SECTOR_BYTES, end, _SECTOR_BYTES)
                may_be_torn = any(map(may_be_unwritten, [*sectors, data_at + bit // 8]))
                cause = Cause.EITHER if may_be_torn else Cause.DAMAGE
                self.flaws.append(Flaw(path, data_at, cause, bit, entry))
        if size_bytes:
            self._note_write_boundary(entry)
        return end

    def _note_write_boundary(self, entry: JournalEntry) -> None:
        """Reclassify as damage the flaws that precede this channel's last entry in its file.

        An older file's flaws stay as they are: a refused write can leave a tear at a file's end.
        """
        position, flaws = self._latest.get(entry.channel, (entry.position, range(0)))
        # Leftovers of a refused write never have a later position, so they prove no sync.
        if entry.position > position:
            for number in flaws:
                self.flaws[number] = self.flaws[number]._replace(cause=Cause.DAMAGE)
        self._latest[entry.channel] = entry.position, range(self._earlier_flaws, len(self.flaws))
