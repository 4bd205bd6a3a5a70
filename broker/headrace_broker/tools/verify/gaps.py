"""Planning the batches that replace those that cannot be mended.

As after compaction, empty batches keep the offsets of the lost ones. But a lost batch may have been
a transaction marker, and without it the transaction would take the outcome of its producer's next
one. Where that outcome would be wrong, the gap ends with a new marker.

The index file tells how the transaction really ended, unless it was built after the damage. In that
case the transaction is aborted, since aborted records must never be served.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.records import batch as batches
from headrace.records.batch import CONTROL_BIT, TRANSACTIONAL_BIT, Header
from headrace_broker.log.aborts import Aborts
from headrace_broker.log.damage import MARKER_BYTES, Damage
from headrace_broker.log.producers import ProducerStates
from headrace_broker.log.recovery import FoundPartition
from headrace_broker.log.summary import NO_TIMESTAMP, SegmentSummary

_MAX_SPAN = 2**31 - 1
_EMPTY = batches.read_header(batches.build_batch([], timestamp=NO_TIMESTAMP))


class Mended(NamedTuple):
    """A damaged range, and the original batch that was recovered from it."""

    damage: Damage
    batch: memoryview


@dataclass
class Gap:
    """A damaged range whose records are lost, and the markers to write in its place."""

    damage: Damage
    leader_epoch: int
    is_recorded: bool
    """Whether the index file predates the damage, and so knows of any aborts that were here."""
    interrupts: bool
    """Whether a transaction that was open may have ended here."""
    endings: list[tuple[bool, Header]] = field(default_factory=list)
    """The markers to write: whether each commits, and the last batch of its transaction."""
    doubtful: int = 0
    """How many of the markers abort only because the real outcome is unknown."""

    def batches(self) -> Iterator[memoryview]:
        """Yield the replacement: empty batches and then markers, which cover the lost offsets."""
        start, end = self.damage.base_offset, self.damage.end_offset
        # Each marker needs an offset. If there are too few, the aborts get them.
        endings = sorted(self.endings)[: end - start]
        end -= len(endings)
        for offset in range(start, end, _MAX_SPAN):
            delta = min(end - offset, _MAX_SPAN) - 1
            yield self._at(offset, batches.assemble(_EMPTY._replace(last_offset_delta=delta), b""))
        for offset, (commit, last) in enumerate(endings, end):
            producer, timestamp = (last.producer_id, last.producer_epoch), last.max_timestamp
            yield self._at(
                offset, batches.build_marker(*producer, commit=commit, timestamp=timestamp)
            )

    def _at(self, offset: int, batch: memoryview) -> memoryview:
        batches.stamp(batch, base_offset=offset, leader_epoch=self.leader_epoch)
        return batch


def _may_hide_marker(damage: Damage, first: Header | None) -> bool:
    if first and (first.base_offset, first.size_bytes) == (damage.base_offset, damage.size_bytes):
        return damage.size_bytes == MARKER_BYTES  # The damage is one batch.
    return damage.base_offset < damage.end_offset


class Gaps:
    """The planner of one partition's gaps, which tracks open transactions along the log.

    Call `see`, `skip` and `lose` in offset order. The gaps' markers are complete only after
    `finish`, since they depend on each producer's next marker.
    """

    def __init__(self, found: FoundPartition) -> None:
        self._aborts = Aborts(each for s in found.segments for each in s.summary.aborted)
        self._open_at_end = found.producers.open
        self._leader_epoch = 0
        self._open: dict[int, Header] = {}
        self._waiting: defaultdict[int, list[tuple[Gap, Header]]] = defaultdict(list)

    def see(self, header: Header, batch: memoryview) -> None:
        """Account for an intact batch."""
        self._leader_epoch = header.leader_epoch
        if header.attributes & CONTROL_BIT:
            self._open.pop(header.producer_id, None)
            if header.producer_id in self._waiting:
                self._settle(header.producer_id, batches.marker_commits(header, batch))
        elif header.attributes & TRANSACTIONAL_BIT:
            self._open[header.producer_id] = header

    def skip(self, unseen: SegmentSummary, after: ProducerStates) -> None:
        """Account for a segment that only object storage has, from its summary and producer
        state."""
        self._leader_epoch = unseen.epochs[-1][0] if unseen.epochs else self._leader_epoch
        for id, last in list(self._open.items()):
            if after.open.get(id, unseen.end_offset) > last.base_offset:
                del self._open[id]
                if id in self._waiting:
                    self._settle(id, all(each.producer_id != id for each in unseen.aborted))
        for id, first_offset in after.open.items():
            first = _EMPTY._replace(base_offset=first_offset, producer_id=id)
            self._open.setdefault(id, first._replace(producer_epoch=after.epoch(id)))

    def lose(self, damage: Damage, first: Header | None, *, is_recorded: bool) -> Gap:
        """Return the gap for a lost range. `first` is the header that its bytes begin with."""
        interrupts = bool(self._open) and _may_hide_marker(damage, first)
        gap = Gap(damage, self._leader_epoch, is_recorded, interrupts)
        for producer_id, last in self._open.items() if interrupts else ():
            self._waiting[producer_id].append((gap, last))
        return gap

    def finish(self) -> None:
        for producer_id in list(self._waiting):
            self._settle(producer_id, None)

    def _settle(self, producer_id: int, next_commits: bool | None) -> None:
        """Add markers to the gaps that interrupt a producer's transaction, where they are needed.

        `next_commits` is the outcome of the producer's next marker, or None if the log has none.
        """
        waiting = self._waiting.pop(producer_id)
        is_recorded = all(gap.is_recorded for gap, _ in waiting)
        for gap, last in waiting:
            if not is_recorded:
                if next_commits:
                    gap.doubtful += 1
                    gap.endings.append((False, last))
            elif last.base_offset < self._open_at_end.get(producer_id, last.end_offset):
                commit = not self._aborts.cover(producer_id, last.base_offset)
                if commit != next_commits:
                    gap.endings.append((commit, last))
