"""Packs documents' tokens into rows of one length.

With `pack`, a manifest counts each block's tokens, so a plan can lay the blocks end to end and cut
that sequence into rows without reading any. Packed rows are then shared, shuffled and resumed like
any others. Each pass permutes the blocks anew, so the cuts fall elsewhere in every epoch.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from headrace.errors import DataError, InvalidArgument, whole_number
from headrace.stream.rows import Ints, Piece, RowSequence
from headrace.tables.lists import count_tokens
from headrace.tables.numbers import arrow_of, view_of

POSITION_IDS = "position_ids"
TOKEN_BYTES = 16
"""What a token and its position take in a packed row."""


@dataclass(frozen=True)
class Pack:
    """A stream's `pack`: join the token lists of `column` into rows of exactly `length` tokens.

    `eos` follows each document, unless it is None. A batch has `column` and `position_ids`, as
    int64 matrices. Positions start again at each document, and at each row.
    """

    column: str
    length: int
    eos: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.column, str) or self.column == POSITION_IDS:
            raise InvalidArgument(f"Pack's column is {self.column!r}; name a column of token lists")
        object.__setattr__(self, "length", whole_number("Pack's length", self.length, 1, 2**27))
        if self.eos is not None:
            object.__setattr__(self, "eos", whole_number("Pack's eos", self.eos, 0))

    @property
    def schema(self) -> pa.Schema:
        """The schema of packed rows."""
        kind = pa.list_(pa.int64(), self.length)
        return pa.schema({self.column: kind, POSITION_IDS: kind})


class Packing:
    """A sequence of tokens, cut into rows. Its block `i` is the rows that start in piece `i`."""

    def __init__(self, tokens: RowSequence, length: int) -> None:
        self.tokens, self.length = tokens, length
        self._starts = np.concatenate([[0], np.cumsum(tokens.counts)])
        self.rows = int(self._starts[-1]) // length
        self._first_rows = np.minimum(-(-self._starts // length), self.rows)

    def line(self) -> RowSequence:
        """Return all the whole rows."""
        counts = np.diff(self._first_rows)
        return RowSequence.of_blocks(np.flatnonzero(counts), counts)

    def tokens_of(self, block: int, first_row: int, end_row: int) -> RowSequence:
        """Return the tokens of some consecutive rows of one of the packing's blocks."""
        start, end = ((self._first_rows[block] + row) * self.length for row in (first_row, end_row))
        line = self.tokens.part(block, int(self._starts.searchsorted(end)))
        return line.slice_rows(start - self._starts[block], end - self._starts[block])

    def unpacked(self, line: RowSequence) -> RowSequence:
        """Return the tokens of any packed rows."""
        pieces = line.without_empty().pieces()
        spans = [self.tokens_of(piece.block, *run) for piece in pieces for run in piece.runs()]
        return RowSequence.join([self.tokens.part(0, 0), *spans], ())

    def leftover(self) -> RowSequence:
        """Return the last tokens, which are too few for a row."""
        return self.tokens.slice_rows(self.rows * self.length, self.tokens.rows)

    def blocks_of(self, piece: Piece) -> list[int]:
        """Return the stored blocks that hold a piece's tokens, or would if it had any."""
        rows = piece.rows
        end_row = rows.stop if isinstance(rows, slice) else rows.max(initial=-1) + 1
        end = self._starts.searchsorted((self._first_rows[piece.block] + end_row) * self.length)
        blocks: list[int] = self.tokens.blocks[piece.block : max(end, piece.block + 1)].tolist()
        return blocks


class Documents:
    """One block's documents, whose tokens are numbered as they are packed, with each `eos`."""

    def __init__(self, block: pa.RecordBatch, pack: Pack) -> None:
        lists = block[pack.column]
        values = lists.flatten()
        if values.null_count:
            raise DataError(f"column {pack.column!r} has a null token, which cannot be packed")
        counts = count_tokens(lists, has_eos=pack.eos is not None)
        self._values = view_of(values if len(values) else values.cast(pa.int64()))
        self._starts = np.concatenate([[0], np.cumsum(counts[counts > 0])])
        self._eos = pack.eos

    def copy(self, start: int, out: Ints) -> Ints:
        """Fill `out` with the tokens from `start` on. Return where documents begin in it."""
        first, end = self._starts.searchsorted([start, start + len(out)], "right").tolist()
        bounds: Ints = self._starts[first:end] - start
        if self._eos is None:
            out[:] = self._values[start : start + len(out)]
        else:
            is_token, at = np.ones(len(out), bool), start - (first - 1)
            is_token[bounds - 1] = False
            out[is_token] = self._values[at : at + len(out) - len(bounds)]
            out[bounds - 1] = self._eos
        return bounds


def pack_rows(tokens: RowSequence, blocks: dict[int, Documents], pack: Pack) -> pa.RecordBatch:
    """Return a sequence of tokens, which must fill whole rows, as those rows."""
    values, at = np.empty(total := tokens.rows, np.int64), 0
    starts = [np.arange(0, total + 1, pack.length)]
    for block, start, count in zip(tokens.blocks, tokens.starts, tokens.counts, strict=True):
        starts += [at + blocks[block].copy(start, values[at : at + count]), np.array([at])]
        at += count
    bounds = np.sort(np.concatenate(starts))
    positions = np.arange(total)
    positions -= np.repeat(bounds[:-1], np.diff(bounds))
    lists = [
        pa.FixedSizeListArray.from_arrays(arrow_of(v), pack.length) for v in (values, positions)
    ]
    return pa.RecordBatch.from_arrays(lists, schema=pack.schema)
