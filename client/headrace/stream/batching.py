"""Turns one rank's windows (`plan.py`) into batches: fetch the blocks, shuffle, and slice."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from headrace.profiling import probes
from headrace.profiling.records import PipelineStage
from headrace.stream.formats import Format, Part
from headrace.stream.packing import Documents, Pack, pack_rows
from headrace.stream.plan import LaneShare, RankShare
from headrace.stream.prefetch import ThreadGroup
from headrace.stream.reader import BlockReader, Picked, View
from headrace.stream.rows import Piece, RowSequence, numbers_of
from headrace.stream.source import Source
from headrace.stream.windows import Window
from headrace.tables.failures import as_data_error
from headrace.units import MIB

_GROUP_BYTES = 4 * MIB
_GROUP_BLOCKS = 64
_INLINE_BATCH_BYTES = 2 * MIB


def batches(
    share: RankShare, steps: range, lanes: Sequence["LaneReader"], form: Format
) -> Iterator[tuple[Any, list[int]]]:
    """Yield the batches of some steps, each with the number of rows that each lane gave it.

    `steps` has a stride in a DataLoader worker. The rows of other workers' steps are read and
    dropped.
    """
    if not steps:
        return
    firsts = share.rows_at(steps[0])
    slicers = [
        _Slicer(lane.parts(first, share.batch_size), first)
        for lane, first in zip(lanes, firsts, strict=True)
    ]
    for step in steps:
        parts: list[tuple[Any, slice]] = []
        ends, counts = share.rows_at(step + 1), []
        for slicer, first, end in zip(slicers, firsts, ends, strict=False):
            slicer.add(parts, first, end)
            counts.append(end - first)
        yield form.join(parts), counts
        firsts = ends if steps.step == 1 else share.rows_at(step + steps.step)


class _Slicer:
    """Cuts ranges of rows out of one lane's parts, front to back."""

    def __init__(self, parts: Iterator[tuple[Any, slice]], first_row: int) -> None:
        self._parts = parts
        self._block: Any = None
        self._end = first_row
        """The number in the lane of the row after the current part."""
        self._shift = 0
        """What to add to a row's number in the lane, for its number in the current block."""

    def add(self, parts: list[tuple[Any, slice]], first: int, end: int) -> None:
        while first < end:
            while first >= self._end:
                self._block = None  # Free the last block's memory while waiting for the next.
                self._block, rows = next(self._parts)
                self._shift = rows.start - self._end
                self._end += rows.stop - rows.start
            last = end if end < self._end else self._end
            parts.append((self._block, slice(first + self._shift, last + self._shift)))
            first = last


@dataclass(frozen=True)
class LaneReader:
    """The reader of one lane's share. Fetching and shuffling run ahead, in threads."""

    share: LaneShare
    source: Source
    reader: BlockReader
    form: Format
    schema: pa.Schema
    """The stream's, which in a mix may have wider types than the topic's."""
    pack: Pack | None
    thread_group: ThreadGroup

    def parts(self, first_row: int, batch_size: int) -> Iterator[tuple[Any, slice]]:
        """Yield the share's rows from `first_row` on, in the order of delivery."""
        windows = self.share.windows(first_row)
        if self.share.order.shuffle:
            mixed = self._mixed(self._fetched(windows), first_row, batch_size)
            ahead = partial(self.thread_group.ahead, depth=1)
            # A small batch is copied faster than it can be handed from one core to another.
            if batch_size * self.share.lane.row_bytes.max(initial=0) <= _INLINE_BATCH_BYTES:
                return map(_whole, chain.from_iterable(ahead(mixed)))
            timed = (probes.spans(PipelineStage.SHUFFLE, chunks) for chunks in mixed)
            return ahead(map(_whole, chain.from_iterable(timed)))
        # Convert in the consumer's thread. Conversion is quick, and another thread would only
        # contend for the GIL.
        fetched = self._fetched(chain.from_iterable(map(self._in_groups, windows)))
        return (part for _, parts in fetched for part in parts)  # type: ignore[misc]

    def _mixed(
        self, fetched: Iterable[tuple[Window, Iterator[Part]]], row: int, batch_size: int
    ) -> Iterator[Iterator[Any]]:
        for window, parts in fetched:
            with probes.span(PipelineStage.SHUFFLE):
                order = window.order()[window.skip :]
                batch_ends = range(batch_size - row % batch_size, len(order), batch_size)
                mixed = [self.form.mix(list(parts), order, batch_ends)]
            row += len(order)
            yield mixed.pop()  # Pop, so that this frame does not keep the window alive.

    def _fetched(self, windows: Iterator[Window]) -> Iterator[tuple[Window, Iterator[Part]]]:
        """Yield each window with its parts. A block that the last window had is not read again."""
        source, blocks = self.source, dict[int, Any]()
        view = None if self.pack else View(self.form.view, takes_picks=self.share.order.shuffle)
        groups = ((tag, source.group(tag[0])) for tag in self._requests(windows))
        for (numbers, window, next_needs), found in self.reader.read(
            source, groups, self.thread_group, view
        ):
            blocks.update(zip(numbers, map(self._convert, found), strict=True))
            del found
            if window is not None:
                yield window, self._parts_of(window.line, blocks)
                blocks = {number: blocks[number] for number in next_needs & blocks.keys()}

    def _requests(
        self, windows: Iterator[Window]
    ) -> Iterator[tuple[list[int], Window | None, set[int]]]:
        """Yield groups of blocks to fetch. A window's last has it, and the next window's blocks."""
        held: set[int] = set()
        upcoming = ((window, self._blocks_of(window.line)) for window in windows)
        current = next(upcoming, None)
        while current:
            (window, needs), current = current, next(upcoming, None)
            *early, last = self._grouped([number for number in needs if number not in held])
            yield from ((numbers, None, held) for numbers in early)
            yield last, window, set(current[1] if current else ())
            held = set(needs)

    def _blocks_of(self, line: RowSequence) -> list[int]:
        if packing := self.share.lane.packing:
            return list(dict.fromkeys(chain.from_iterable(map(packing.blocks_of, line.pieces()))))
        return list(dict.fromkeys(line.blocks.tolist()))

    def _grouped(self, blocks: list[int]) -> Iterator[list[int]]:
        """Split blocks into one or more groups, each small enough to fetch in one request."""
        group: list[int] = []
        group_bytes = 0
        for number, size_bytes in zip(blocks, self.source.sizes[blocks].tolist(), strict=True):
            if group_bytes >= _GROUP_BYTES or len(group) == _GROUP_BLOCKS:
                yield group
                group, group_bytes = [], 0
            group.append(number)
            group_bytes += size_bytes
        yield group

    def _in_groups(self, window: Window) -> Iterator[Window]:
        """Split an unshuffled window, so that its first rows need not wait for its last."""
        line, packing, first = window.line, self.share.lane.packing, 0
        stored = packing.tokens.blocks[line.blocks] if packing else line.blocks
        for group in self._grouped(stored.tolist()):
            yield Window(line.part(first, first := first + len(group)), None)

    def _convert(self, block: Any) -> Any:
        if self.pack:
            return Documents(block, self.pack)
        if not isinstance(block, pa.RecordBatch):
            return block
        if not block.schema.equals(self.schema):
            block = pa.record_batch([_widened(block, each) for each in self.schema], self.schema)
        return self.form.convert(block)

    def _parts_of(self, line: RowSequence, blocks: dict[int, Any]) -> Iterator[Part]:
        for piece in line.without_empty().pieces():
            if self.pack:
                yield self._packed(piece, blocks)
            elif isinstance(block := blocks[piece.block], Picked):
                yield block.whole, block.numbers[piece.rows]
            else:
                yield block, piece.rows

    def _packed(self, piece: Piece, blocks: dict[int, Documents]) -> Part:
        packing, rows = self.share.lane.packing, numbers_of(piece.rows)
        assert packing is not None
        assert self.pack is not None
        first, end = int(rows[0]), int(rows[-1]) + 1
        packed = pack_rows(packing.tokens_of(piece.block, first, end), blocks, self.pack)
        block = self.form.convert(packed)
        return _whole(block) if len(rows) == end - first else (block, rows - first)


def _widened(block: pa.RecordBatch, field: pa.Field) -> pa.Array:
    with as_data_error(f"column {field.name!r} cannot be given the mix's type, {field.type}"):
        return block[field.name].cast(field.type)


def _whole(block: Any) -> tuple[Any, slice]:
    return block, slice(0, block.num_rows)
