"""`SegmentSummary`, which `.index` and `.remote` files store.

This module must not be compiled: msgspec decodes by the fields' annotations, which mypyc erases.
"""

from dataclasses import dataclass, field

from headrace_broker.log.aborts import Aborted
from headrace_broker.log.config import NEVER

NO_TIMESTAMP = -1


@dataclass(slots=True)
class SegmentSummary:
    """The facts about a segment that stay in memory even when its index does not."""

    end_offset: int
    size_bytes: int = 0
    max_timestamp: int = NO_TIMESTAMP
    plain_records: int = 0
    """How many records are neither table records nor transaction markers."""
    irregular: bool = False
    """Whether the segment has transactions or was compacted, so not every offset is a record."""
    clean_offset: int = 0
    """The offset below which compaction has removed superseded keys, or 0 if it has not run
    here."""
    horizon_ms: int = NEVER
    """The earliest delete horizon: when compaction may first remove one of the tombstones."""
    damaged: bool = False
    """Whether the summary comes from a scan that met damage, and so may have missed a marker."""
    aborted: list[Aborted] = field(default_factory=list)
    """The aborted transactions whose markers are in this segment."""
    epochs: list[tuple[int, int]] = field(default_factory=list)
    """Each leader epoch that has a batch in this segment, with the offset of its first."""
