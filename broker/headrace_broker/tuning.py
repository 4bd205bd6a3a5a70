"""Internal sizes and intervals that users cannot set. A real broker runs with these defaults.

The simulator passes smaller values, so that a short run reuses blocks, rolls segments and
checkpoints the journal.
"""

from dataclasses import dataclass

from headrace.units import KIB, MIB


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The storage constants that tests and the simulator may override."""

    slab_bytes: int = 0
    """The size of every slab of the hot tier. If it is 0, the tier's size decides."""
    bulk_bytes: int = 256 * KIB
    """From this size up, syncing a segment's own file is cheaper than writing its bytes twice."""
    copies_per_slice: int = 256
    """The most segments that one job of the spill thread copies journaled bytes into."""
    spill_retry_s: float = 0.5
    """The pause after the disk refuses a write, and between measurements of a full disk."""
    writer_poll_s: float = 0.25
    """How often a writer that waits for the disk checks whether the disk has failed."""
    journal_bytes: int = 64 * MIB
    """The size of a journal file at which a checkpoint begins."""
    journal_growth_bytes: int = MIB
    """How far a journal file is zero-filled ahead of its entries."""
    checkpoint_syncs_per_write: int = 64
    """The most segment files that a checkpoint syncs after each spill write."""
    unindexed_bytes: int = 64 * MIB
    """How far a segment may outgrow its index file, and so the most of it that a start scans."""
    disk_reserve_bytes: int = 4 * MIB
    """The size of the reserve file, which is deleted to make room when the disk is full."""
    deletion_reserve_bytes: int = MIB
    """The part of the disk reserve that spilling leaves, so that a topic can still be deleted."""
    object_part_bytes: int = 8 * MIB
    """The size of each object that an uploaded segment is split into."""
    object_chunk_bytes: int = MIB
    """The unit in which objects are read and cached."""
    internal_partitions: int = 8
    """Partitions per internal topic. Keys are hashed by this count, so it can never change."""
    internal_segment_bytes: int = 2 * MIB


DEFAULT_TUNING = Tuning()
