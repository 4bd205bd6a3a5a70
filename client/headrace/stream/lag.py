"""How far a following stream is behind its topic."""

from typing import NamedTuple

from headrace.connection import feed
from headrace.stream.carry import owed_rows
from headrace.stream.packing import Pack
from headrace.stream.plan import RankShare, Stage
from headrace.stream.position import Position
from headrace.stream.source import Source


class Plan(NamedTuple):
    """The first topic's blocks, and the stage that a position's steps are counted in."""

    source: Source
    stage: Stage


def backlog_at(position: Position, plan: Plan | None, pack: Pack | None) -> feed.Backlog:
    """Return what all ranks together have yet to deliver of a position's snapshot.

    `plan` is None between increments, when only the carried rows are left.
    """
    snapshot = position.snapshot
    if plan is None:
        oldest = list(snapshot.ends)
        for carry in position.carried:
            start_offset = snapshot.starts[carry.partition]
            is_dense = snapshot.ends[carry.partition] - start_offset == carry.seen_rows
            oldest[carry.partition] = start_offset + carry.owed[0][0] * is_dense
        rows = owed_rows(position.carried) // (pack.length if pack else 1)
        return feed.Backlog(snapshot.ends, tuple(oldest), rows)
    (source, stage), oldest = plan, list(snapshot.ends)
    rows, lines = stage.rows, stage.unused(0)
    for rank in range(stage.shape.world_size):
        share = RankShare(stage, rank)
        delivered = share.row_at(position.steps) if position.steps else 0
        rows -= delivered
        lines += [window.line for window in share.lanes[0].windows(delivered)]
    for block, piece in stage.lanes[0].stored(lines).without_empty().pieces():
        partition, start_offset, end_offset = source.ranges[block].tolist()
        # Where each offset is a row, the oldest one is known exactly. Elsewhere its block is.
        if isinstance(piece, slice) and end_offset - start_offset == source.rows[block]:
            start_offset += piece.start
        oldest[partition] = min(oldest[partition], start_offset)
    return feed.Backlog(snapshot.ends, tuple(oldest), rows)
