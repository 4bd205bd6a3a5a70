"""`split` and `sample`: validating a user's arguments, and deciding which rows they keep.

A split goes by a row's value, and a sample by the seed and the row's place in the log. Neither
depends on how rows are divided into blocks, so a growing topic keeps its earlier choices.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.connection import feed
from headrace.errors import InvalidArgument
from headrace.tables.blocks import decode_block, encode_block
from headrace.tables.hashing import Words, fractions_of, splitmix64, words_of
from headrace.tables.numbers import view_of


class RowPlaces(NamedTuple):
    """Where a block's rows are in the log."""

    partition: int
    offsets: NDArray[np.int64]
    rows: NDArray[np.int64] | None = None
    """How many rows the record at each offset has, or None for one each."""


def encode_split(given: Any) -> feed.Split | None:
    """Raises `InvalidArgument`."""
    match given:
        case None:
            return None
        case (str(column), low, high) if _is_fraction(low) and _is_fraction(high) and low < high:
            return feed.Split(column, float(low), float(high))
    raise InvalidArgument(
        f"split is {given!r}; give a column and a rising range within 0 to 1, such as "
        '("user", 0.0, 0.9)'
    )


def encode_sample(given: Any, seed: int) -> feed.Sample | None:
    """Raises `InvalidArgument`."""
    if given is None:
        return None
    if _is_fraction(given):
        return feed.Sample(seed % 2**63, float(given))
    try:
        by_class = tuple(_encode_classes(*each) for each in sorted(given.items()))
    except (AttributeError, OverflowError, TypeError, ValueError, pa.ArrowException):
        by_class = ()
    if not by_class:
        raise InvalidArgument(
            f"sample is {given!r}; give a fraction from 0 to 1, or one for some values of a "
            'column, such as {"click": {0: 0.1}}'
        )
    return feed.Sample(seed % 2**63, by_class=by_class)


def _encode_classes(column: Any, fractions: Mapping[Any, Any]) -> feed.ClassFractions:
    if not (isinstance(column, str) and fractions and all(map(_is_fraction, fractions.values()))):
        raise ValueError(column)
    classes = sorted(fractions, key=repr)  # Every rank must encode a sample alike.
    encoded = encode_block(pa.record_batch({"": classes})).to_pybytes()
    return feed.ClassFractions(column, encoded, tuple(float(fractions[each]) for each in classes))


def _is_fraction(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1


def subset_columns(split: feed.Split | None, sample: feed.Sample | None) -> list[str]:
    """Return the names of the columns that a split and a sample go by."""
    by_class = [each.column for each in sample.by_class] if sample else []
    return [split.column, *by_class] if split else by_class


class Subset:
    """A query's split and sample, compiled for the rows of one schema."""

    def __init__(self, query: feed.Query, schema: pa.Schema) -> None:
        """Raises `InvalidArgument` if a column's type does not suit its use."""
        self._split, self._sample = query.split, query.sample
        if split := self._split:
            try:
                words_of(pa.nulls(0, schema.field(split.column).type))
            except TypeError as error:
                raise InvalidArgument(f"cannot split by {split.column!r}: {error}") from None
        by_class = self._sample.by_class if self._sample else ()
        self._classes = [_ClassLookup(each, schema.field(each.column).type) for each in by_class]

    def keeps(self, rows: pa.RecordBatch, places: RowPlaces) -> NDArray[np.bool_]:
        kept = np.ones(rows.num_rows, bool)
        if split := self._split:
            hashes = fractions_of(words_of(rows[split.column]))
            kept &= (split.low <= hashes) & (hashes < split.high)
        if sample := self._sample:
            fractions: Any = sample.fraction
            for lookup in self._classes:
                fractions = fractions * lookup.fractions(rows)
            kept &= fractions_of(_row_words(sample.seed, places)) < fractions
        return kept


class _ClassLookup:
    """The fractions of one column's classes."""

    def __init__(self, given: feed.ClassFractions, kind: pa.DataType) -> None:
        self._column = given.column
        classes = decode_block(pa.py_buffer(given.classes)).column(0)
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        try:
            if _is_text(kind) and not (_is_text(classes.type) or pa.types.is_null(classes.type)):
                raise pa.ArrowTypeError  # Arrow would cast a number to text, and match nothing.
            self._classes = classes if pa.types.is_null(kind) else classes.cast(kind)
            pc.index_in(self._classes, self._classes)
        except pa.ArrowException:
            raise InvalidArgument(
                f"sample has {classes.type} classes for {given.column!r}, which is {kind}; give "
                "values of the column's type"
            ) from None
        self._fractions = np.array([*given.fractions, 1.0])

    def fractions(self, rows: pa.RecordBatch) -> NDArray[np.float64]:
        found = pc.index_in(rows[self._column].cast(self._classes.type), self._classes)
        return self._fractions.take(view_of(found, null=-1))


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _row_words(seed: int, places: RowPlaces) -> Words:
    """Return a distinct word for each row, from its partition, its offset and its row number."""
    of_partition = splitmix64(splitmix64(np.array([seed], np.uint64)) + np.uint64(places.partition))
    of_records = splitmix64(of_partition + places.offsets.astype(np.uint64))
    if (rows := places.rows) is None:
        return of_records
    first_rows = (np.cumsum(rows) - rows).astype(np.uint64)
    return np.repeat(of_records - first_rows, rows) + np.arange(rows.sum(), dtype=np.uint64)
