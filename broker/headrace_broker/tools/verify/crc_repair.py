"""Correcting single flipped bits, by the checksums that stored bytes carry.

Only `headrace verify --repair` corrects anything. A broker that meets a flipped bit reports it, and
either refuses that batch or refuses to start.

A flip in the journal, in a `.remote` file or in a hot block's header becomes a `Correction` of one
byte. A repair applies it in place and before recovery, which then reads the file as it was written.
A power cut leaves that byte either old or new. A damaged batch may have copies in its segment file,
the journal and the hot tier, so it is mended after recovery, by replacing its segment.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from headrace.records import batch as batches
from headrace.records.batch import CRC_COVERS_FROM, HEADER_BYTES, crc_matches
from headrace.units import KIB, MIB
from headrace_broker.log import remote_metadata
from headrace_broker.log.damage import Damage, SegmentBytes
from headrace_broker.tiers import block
from headrace_broker.tiers.crc import CRC_BYTES, find_flipped_bit
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.journal import Cause, Flaw, Journal

_MAX_BATCH_BYTES = 128 * MIB
_MAX_CORRECTED_BYTES = 16 * KIB
"""The largest batch in which a flipped bit is corrected. Up to this size, wider damage is mistaken
for one flip less than once in 30,000 times."""


class Correction(NamedTuple):
    """The original value of one byte of a file."""

    path: Path
    position: int
    value: int

    def apply(self, disk: Disk) -> None:
        disk.write(self.path, self.position, [memoryview(bytes([self.value]))])
        disk.sync(self.path)


def _undo_flip(disk: Disk, path: Path, bit: int) -> Correction:
    [stored] = disk.read(path, bit // 8, 1)
    correction = Correction(path, bit // 8, stored ^ 1 << bit % 8)
    correction.apply(disk)
    return correction


def correct_journal(disk: Disk, folder: Path) -> Iterator[Correction]:
    """Correct the journal's flips on `disk`, and yield each."""
    # A flipped size hides the entries after it, so each correction may bring more flaws to light.
    while flaws := list(filter(_is_flip, Journal(disk, folder).replay()[1])):
        for flaw in flaws:
            assert flaw.flipped_bit is not None
            yield _undo_flip(disk, flaw.path, 8 * flaw.position + flaw.flipped_bit)


def _is_flip(flaw: Flaw) -> bool:
    if flaw.flipped_bit is None:
        return False
    if flaw.cause is Cause.DAMAGE or flaw.entry is None:
        return True
    # A torn write can look like a flip. Once "corrected" it would override the hot tier's good
    # copy, so the correction counts only if the entry's batches then pass their own checksums.
    data = memoryview(bytearray(flaw.entry.parts[0]))
    data[flaw.flipped_bit // 8] ^= 1 << flaw.flipped_bit % 8
    intact = (batch for head, batch in batches.split_batches(data) if _is_intact(head, batch))
    return sum(map(len, intact)) == len(data)


def _is_intact(header: batches.Header, batch: memoryview) -> bool:
    return len(batch) >= HEADER_BYTES and crc_matches(header, batch)


def correct_remote_metadata(disk: Disk, path: Path) -> Iterator[Correction]:
    """Correct the flips in a `.remote` file's label and body on `disk`, and yield each."""
    data = disk.read(path, 0, disk.size(path))
    body_bytes = max(len(data) - remote_metadata.BODY_AT - CRC_BYTES, 0)
    for position, size_bytes in (
        (0, remote_metadata.LABEL_BYTES),
        (remote_metadata.BODY_AT, body_bytes),
    ):
        if (bit := find_flipped_bit(data[position:], size_bytes)) is not None:
            yield _undo_flip(disk, path, 8 * position + bit)


def correct_slab(path: Path, view: memoryview) -> tuple[memoryview, list[Correction]]:
    """Return a slab with its headers' flips corrected, and the corrections for its file."""
    bits = [bit for at in block.used_headers(path, view) for bit in _header_flips(view, at)]
    if not bits:
        return view, []
    copy = memoryview(bytearray(view))
    for bit in bits:
        copy[bit // 8] ^= 1 << bit % 8
    return copy, [Correction(path, bit // 8, copy[bit // 8]) for bit in bits]


def _header_flips(slab: memoryview, header_at: int) -> Iterator[int]:
    word = block.committed_word(slab, header_at)
    if block.decode_length(word) is None:
        for bit in range(8 * block.WORD_BYTES):
            if block.decode_length(word ^ 1 << bit) is not None:
                word ^= 1 << bit
                yield 8 * (header_at + block.COMMITTED_AT) + bit
                break
    # A free block's label is never read, and a crash may have left it half written.
    if word and (label_bit := find_flipped_bit(slab[header_at:], block.LABEL_BYTES)) is not None:
        yield 8 * header_at + label_bit


def mend_batch(source: SegmentBytes, damage: Damage, max_epoch: int) -> memoryview | None:
    """Return a damaged batch as it was written, or None if it cannot be restored.

    The base offset, leader epoch and magic byte, which the checksum does not cover, are set again;
    an impossible epoch becomes `max_epoch`. Within the checksum's reach, one flipped bit is
    corrected if the batch is small enough.
    """
    if not HEADER_BYTES <= damage.size_bytes <= _MAX_BATCH_BYTES:
        return None
    batch = memoryview(bytearray(source.read(damage.position, damage.size_bytes)))
    if len(batch) < damage.size_bytes:
        return None
    found = batches.read_header(batch)
    if ((found.base_offset ^ damage.base_offset) % 2**64).bit_count() > 1:
        return None  # The batch may be whole, but it belongs elsewhere.
    epoch = found.leader_epoch if 0 <= found.leader_epoch <= max_epoch else max_epoch
    batches.stamp(batch, base_offset=damage.base_offset, leader_epoch=epoch)
    batch[batches.MAGIC_AT] = batches.MAGIC
    if not crc_matches(found, batch):
        if len(batch) > _MAX_CORRECTED_BYTES:
            return None
        covered = batch[CRC_COVERS_FROM:]
        checked = memoryview(bytes(covered) + found.crc.to_bytes(CRC_BYTES, "little"))
        if (bit := find_flipped_bit(checked, len(covered))) is None:
            return None
        if bit < 8 * len(covered):  # Otherwise the flip is in the checksum, which is made again.
            covered[bit // 8] ^= 1 << bit % 8
        batches.rewrite_header(batch, batches.read_header(batch))
    return batch if batches.read_header(batch).end_offset == damage.end_offset else None
