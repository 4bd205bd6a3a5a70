"""What takes the place of damaged batches.

As after compaction, empty batches hold the offsets of those that are lost. But one may have been a
marker, and without it a transaction would share the fate of its producer's next. So where that fate
would be wrong, the gap ends with a marker. The sidecar tells how the transaction really ended,
unless it was made after the damage. Then it is aborted, since aborted records must never be served.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.records import batch as batches
from headrace.records.batch import CONTROL_BIT, TRANSACTIONAL_BIT, Header
from headrace_broker.log.aborts import Aborts
from headrace_broker.log.damage import MARKER_BYTES, Damage
from headrace_broker.log.index import NO_TIMESTAMP, SegmentSummary
from headrace_broker.log.producers import ProducerStates
from headrace_broker.log.recovery import FoundPartition

_MAX_SPAN = 2**31 - 1
_EMPTY = batches.read_header(batches.build_batch([], timestamp=NO_TIMESTAMP))


class Mended(NamedTuple):
    damage: Damage
    batch: memoryview


@dataclass
class Gap:
    damage: Damage
    leader_epoch: int
    is_recorded: bool
    """Whether the sidecar knows the markers that were here."""
    interrupts: bool
    """Whether a transaction that was open may have ended here."""
    endings: list[tuple[bool, Header]] = field(default_factory=list)
    """Whether each marker commits, and the last batch of its transaction."""
    doubtful: int = 0
    """How many of them abort for want of knowing."""

    def batches(self) -> Iterator[memoryview]:
        start, end = self.damage.base_offset, self.damage.end_offset
        endings = sorted(self.endings)[: end - start]  # Aborts first, should room run out.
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
    """It is told of a partition's batches in order. Its gaps are complete after `finish`."""

    def __init__(self, found: FoundPartition) -> None:
        self._aborts = Aborts(each for s in found.segments for each in s.summary.aborted)
        self._open_at_end = found.producers.open
        self._leader_epoch = 0
        self._open: dict[int, Header] = {}
        self._waiting: defaultdict[int, list[tuple[Gap, Header]]] = defaultdict(list)

    def see(self, header: Header, batch: memoryview) -> None:
        self._leader_epoch = header.leader_epoch
        if header.attributes & CONTROL_BIT:
            self._open.pop(header.producer_id, None)
            if header.producer_id in self._waiting:
                self._settle(header.producer_id, batches.marker_commits(header, batch))
        elif header.attributes & TRANSACTIONAL_BIT:
            self._open[header.producer_id] = header

    def skip(self, unseen: SegmentSummary, after: ProducerStates) -> None:
        """Go on past a segment whose batches are not at hand, by what is recorded of it."""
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
        """`first` is the header that the damaged bytes begin with."""
        interrupts = bool(self._open) and _may_hide_marker(damage, first)
        gap = Gap(damage, self._leader_epoch, is_recorded, interrupts)
        for producer_id, last in self._open.items() if interrupts else ():
            self._waiting[producer_id].append((gap, last))
        return gap

    def finish(self) -> None:
        for producer_id in list(self._waiting):
            self._settle(producer_id, None)

    def _settle(self, producer_id: int, next_commits: bool | None) -> None:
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
