"""Turns one rank's windows (`plan.py`) into batches: fetch the blocks, shuffle, and slice."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.connection import feed
from headrace.errors import DataError
from headrace.profiling import probes
from headrace.profiling.records import PipelineStage
from headrace.stream.formats import Format
from headrace.stream.plan import Piece, RankShare, Window
from headrace.stream.prefetch import ThreadGroup
from headrace.stream.reader import BlockReader
from headrace.stream.source import Source
from headrace.tables.failures import as_data_error
from headrace.units import MIB

_GROUP_BYTES = 4 * MIB
_GROUP_BLOCKS = 256


class _Chunk(NamedTuple):
    """A converted block or shuffled window, of which rows `start` to `end` are to be delivered."""

    rows: Any
    start: int
    end: int


def batches(
    source: Source,
    share: RankShare,
    steps: range,
    reader: BlockReader,
    form: Format,
    thread_group: ThreadGroup,
) -> Iterator[Any]:
    """Yield the batches of some steps. Reading and shuffling run ahead, in a thread.

    `steps` has a stride in a DataLoader worker. The rows of other workers' steps are read and
    dropped.
    """
    if not steps:
        return
    position = share.row_at(steps[0])
    chunks = _chunks(source, share, position, reader, form, thread_group)
    rows, start, end = None, 0, 0
    for step in steps:
        first, last = share.row_at(step), share.row_at(step + 1)
        pieces = []
        while position < last:
            if start == end:
                rows = None  # Free the last chunk's memory while waiting for the next.
                rows, start, end = next(chunks)
            count = min(end - start, (last if position >= first else first) - position)
            if position >= first and count:
                pieces.append(form.cut(rows, start, start + count))
            start += count
            position += count
        yield form.join(pieces)


def _chunks(
    source: Source,
    share: RankShare,
    first_row: int,
    reader: BlockReader,
    form: Format,
    thread_group: ThreadGroup,
) -> Iterator[_Chunk]:
    groups = (
        ((window, pieces), source.group(piece.block for piece in pieces))
        for window in share.windows(first_row)
        for pieces in _groups(source, window)
    )
    fetched = (
        (window, [_pick(source, piece, blocks[source.range(piece.block)]) for piece in pieces])
        for (window, pieces), blocks in reader.read(source, groups, thread_group)
    )
    if share.shuffled:
        return thread_group.ahead(_mixed(fetched, form), depth=1)
    # Convert in the consumer's thread. Conversion is quick, and a second thread would only contend
    # for the GIL.
    blocks = (block for _, blocks in thread_group.ahead(fetched, depth=4) for block in blocks)
    return (_Chunk(form.convert(block), 0, block.num_rows) for block in blocks)


def _mixed(
    fetched: Iterator[tuple[Window, list[pa.RecordBatch]]], form: Format
) -> Iterator[_Chunk]:
    """Collect each window's blocks, and yield its rows in shuffled order."""
    gathered: list[pa.RecordBatch] = []
    for window, blocks in fetched:
        gathered += blocks
        if len(gathered) == len(window.line.blocks):
            with probes.span(PipelineStage.SHUFFLE):
                mixed = [_Chunk(form.mix(gathered, window.order()), window.skip, window.line.rows)]
            gathered.clear()
            yield mixed.pop()  # Pop, so that this frame does not keep the window alive.


def _groups(source: Source, window: Window) -> Iterator[list[Piece]]:
    """Split a window's pieces into groups, each small enough to fetch in one request."""
    group: list[Piece] = []
    size_bytes = 0
    for piece, block_bytes in zip(
        window.line.pieces(), source.sizes[window.line.blocks].tolist(), strict=True
    ):
        if size_bytes >= _GROUP_BYTES or len(group) == _GROUP_BLOCKS:
            yield group
            group, size_bytes = [], 0
        group.append(piece)
        size_bytes += block_bytes
    yield group


def _pick(source: Source, piece: Piece, block: pa.RecordBatch) -> pa.RecordBatch:
    """Return a piece's rows, after checking that the block has as many as the manifest says."""
    if block.num_rows != source.rows[piece.block]:
        where: feed.BlockRange = source.range(piece.block)
        fix = "run the same versions of Headrace and pyarrow on the broker and the trainer"
        raise DataError(
            f"{source.rows[piece.block]} rows were counted at partition {where.partition}, offset "
            f"{where.start_offset}, and {block.num_rows} were read; "
            f"{'decode with a function that always gives the same' if source.finish else fix}"
        )
    rows = piece.rows
    if not isinstance(rows, slice):
        with as_data_error("pyarrow cannot shuffle these tables"):
            return block.take(rows)
    return block if rows.stop - rows.start == block.num_rows else block[rows]
