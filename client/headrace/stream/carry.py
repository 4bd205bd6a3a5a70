"""Carries a following stream's leftover rows into its next snapshot, to keep batches full.

Rows that are too few to give every rank a full batch are left over. The next snapshot then starts,
in each partition, at the first block that has such rows, and a `Carry` says which rows from there
on are still undelivered (*owed*). Rows are numbered from the partition's start in that snapshot,
not by block, because a topic with one row per record is divided into different blocks as it grows.
With `pack`, a row here is a token.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from headrace.stream.rows import Ints, RowSequence, numbers_of, runs_of
from headrace.stream.source import Source


class Carry(NamedTuple):
    """The rows at the start of one partition that an earlier snapshot also covered."""

    partition: int
    seen_rows: int
    """How many rows the earlier snapshot covered. All were delivered, except those in `owed`."""
    owed: tuple[tuple[int, int], ...]
    """The undelivered rows, as sorted half-open ranges."""


def owed_rows(carried: tuple[Carry, ...]) -> int:
    return sum(end - start for carry in carried for start, end in carry.owed)


def undelivered(source: Source, carried: tuple[Carry, ...]) -> RowSequence:
    """Return a snapshot's undelivered rows, with the carried ones first."""
    if not carried:
        return RowSequence.of_blocks(np.flatnonzero(source.rows), source.rows)
    partitions = source.ranges[:, 0]
    is_new = ~np.isin(partitions, [carry.partition for carry in carried]) & (source.rows > 0)
    owed, new = [], [RowSequence.of_blocks(np.flatnonzero(is_new), source.rows)]
    for carry in carried:
        blocks = np.flatnonzero((partitions == carry.partition) & (source.rows > 0))
        line = RowSequence.of_blocks(blocks, source.rows)
        owed += [line.slice_rows(start, end) for start, end in carry.owed]
        new.append(line.slice_rows(carry.seen_rows, line.rows))
    return RowSequence.join([*owed, *new], ())


def carry_over(source: Source, left: RowSequence) -> tuple[tuple[int, ...], tuple[Carry, ...]]:
    """Return the next snapshot's start offsets, and the carries that describe the rows `left`."""
    partitions, row_ends = source.ranges[:, 0], np.cumsum(source.rows)
    first_rows = row_ends - source.rows
    rows_by_partition: dict[int, list[Ints]] = defaultdict(list)
    for block, rows in left.pieces():
        rows_by_partition[int(partitions[block])].append(first_rows[block] + numbers_of(rows))
    starts, carried = list(source.snapshot.ends), []
    for partition, pieces in sorted(rows_by_partition.items()):
        owed = np.sort(np.concatenate(pieces))
        first_block = int(np.searchsorted(row_ends, owed[0], "right"))
        last_block = np.searchsorted(partitions, partition, "right") - 1
        starts[partition] = source.range(first_block).start_offset
        seen_rows = int(row_ends[last_block] - first_rows[first_block])
        carried.append(Carry(partition, seen_rows, (*runs_of(owed - first_rows[first_block]),)))
    return tuple(starts), tuple(carried)


def renumbered(
    carried: tuple[Carry, ...], before: Mapping[int, list[int]], after: Mapping[int, list[int]]
) -> tuple[Carry, ...]:
    """Restate carries for a wider layout, which may make rows of records that were skipped.

    `before` and `after` identify each partition's seen rows by their offsets, in the two layouts.
    """
    restated = []
    for partition, _, owed in carried:
        delivered = np.delete(before[partition], [n for span in owed for n in range(*span)])
        numbers = np.flatnonzero(~np.isin(after[partition], delivered))
        restated.append(Carry(partition, len(after[partition]), (*runs_of(numbers),)))
    return tuple(restated)
