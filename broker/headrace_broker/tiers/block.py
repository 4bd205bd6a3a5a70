"""The format of a hot block: a memory-mapped file with consecutive bytes of one channel.

    0    label       magic, version, channel, position in the channel, CRC-32C of these
    64   committed   the data's length times a prime, in one aligned 8-byte word
    ...  data        starts at a file position equal to its channel position modulo the page
                     size, so that whole pages can go to the segment file by direct I/O

The committed word is stored last and cleared first. A reused block still holds its old batches,
whose checksums are good, so recovery must read nothing past the committed length. The word is
stored atomically, and the label changes only while the word is zero. So no crash leaves a header
that fails its checks, and a header that does fail them is damaged.
"""

import struct
from typing import NamedTuple
from uuid import UUID

from headrace_broker.errors import require_version
from headrace_broker.tiers.crc import verify_crc, with_crc
from headrace_broker.tiers.device import PAGE_BYTES, Region

VERSION = 1
_MAGIC = b"HRBK"
_LABEL = struct.Struct("<4sI16siqq")
LABEL_BYTES = _LABEL.size
COMMITTED = slice(64, 72)
_HEADER_BYTES = 128
_PRIME = 2_654_435_761
"""The committed word's check: every single-bit flip leaves a different, non-zero remainder."""

OVERHEAD_BYTES = _HEADER_BYTES + PAGE_BYTES
"""The most that a block spends on its header and on alignment."""


class ChannelId(NamedTuple):
    """The identity of a log segment, and so of the channel that holds its bytes."""

    topic_id: UUID
    partition: int
    base_offset: int


ReaderScope = tuple[UUID, int]
"""A topic id and an ACL generation: a topic's readers between two changes to users or ACLs."""


class HotBlock:
    """One block of the hot tier. It holds `length` bytes of a channel, from `position` on."""

    def __init__(self, region: Region) -> None:
        self.name = region.name
        self.view = region.view
        self.size_bytes = len(region.view)
        self._flush = region.flush
        self._committed = region.view[COMMITTED].cast("Q")
        self.position = 0
        self.length = 0
        self.data_start = 0
        """Where in the block's file the data begins."""
        self.reader_scope: ReaderScope | None = None
        """The scope of the block's first lease. Those readers may see all that it ever holds."""

    @property
    def end_position(self) -> int:
        return self.position + self.length

    def assign(self, channel: ChannelId, position: int) -> None:
        """Label an empty block as holding a channel's bytes from `position` on."""
        assert self.length == 0, self.length
        self.position = position
        self.data_start = _data_start(position)
        fields = _LABEL.pack(_MAGIC, VERSION, channel.topic_id.bytes, *channel[1:], position)
        label = with_crc(fields)
        self.view[: len(label)] = label
        if self._flush:
            self._flush(0, len(label))

    def append(self, data: memoryview) -> bool:
        """Append and commit `data`, or return False if there is no room for all of it."""
        start = self.data_start + self.length
        end = start + len(data)
        if end > self.size_bytes:
            return False
        self.view[start:end] = data
        if self._flush:
            self._flush(start, len(data))
        self._commit(end - self.data_start)
        return True

    def fill(self, position: int, data: memoryview) -> None:
        """Cache bytes read from disk. They are not committed, so recovery sees a free block."""
        assert self.length == 0, self.length
        self.position, self.data_start, self.length = position, _data_start(position), len(data)
        self.view[self.data_start : self.data_start + len(data)] = data

    @property
    def is_copy(self) -> bool:
        """Whether the block was filled from disk (promoted) rather than appended to."""
        return self.length > 0 and not self._committed[0]

    def clear(self) -> None:
        self._commit(0)

    def _commit(self, length: int) -> None:
        self.length = length
        self._committed[0] = length * _PRIME
        if self._flush:
            self._flush(COMMITTED.start, self._committed.nbytes)

    def read(self, position: int, end_position: int) -> memoryview:
        """Return as much of a range of the channel as this block holds from `position` on."""
        shift = self.data_start - self.position
        return self.view[position + shift : min(end_position, self.end_position) + shift]

    def show_to(self, scope: ReaderScope) -> None:
        """Before the first lease, bind the block to a scope and erase what earlier uses left."""
        if self.reader_scope is None:
            self.reader_scope = scope
            data_end = self.data_start + self.length
            self.view[_HEADER_BYTES : self.data_start] = bytes(self.data_start - _HEADER_BYTES)
            self.view[data_end:] = bytes(self.size_bytes - data_end)


class RecoveredBlock(NamedTuple):
    """What a block held when its broker stopped."""

    channel: ChannelId
    position: int
    data: memoryview


def read_recovered_block(view: memoryview) -> RecoveredBlock | None:
    """Return a block's committed bytes, or None if it is free. Raises `ValueError` on damage."""
    if (length := decode_length(int.from_bytes(view[COMMITTED], "little"))) is None:
        raise ValueError("its committed length is damaged")
    if not length:
        return None
    if (label := verify_crc(view, LABEL_BYTES)) is None:
        raise ValueError("its label is damaged")
    _, version, topic_id, partition, base_offset, position = _LABEL.unpack(label)
    require_version(version, VERSION, of="a hot block")
    if (start := _data_start(position)) + length > len(view):
        raise ValueError("it is cut short")
    channel = ChannelId(UUID(bytes=topic_id), partition, base_offset)
    return RecoveredBlock(channel, position, view[start : start + length])


def decode_length(word: int) -> int | None:
    """Return the length that a committed word stands for, or None if the word is damaged."""
    return None if word % _PRIME else word // _PRIME


def _data_start(position: int) -> int:
    return _HEADER_BYTES + (position - _HEADER_BYTES) % PAGE_BYTES
