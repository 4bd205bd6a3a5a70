"""Lays out the lanes of an epoch's or an increment's first stage (`plan.py`): each topic's rows.

In a mix, a topic is an endless sequence of passes, each in an order of its own. An epoch takes the
next stretch of it, whose bounds follow from the weights and the epoch's number alone. So a topic
repeats no row until it has given them all, and a state needs no position for each topic.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise, permutations
from math import isfinite, lcm
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from headrace.errors import DataError, InvalidArgument, whole_number
from headrace.names import check_topic_name
from headrace.stream.packing import TOKEN_BYTES, Pack, Packing
from headrace.stream.plan import Lane, Order, apportion
from headrace.stream.rows import RowSequence
from headrace.stream.source import Source
from headrace.stream.windows import MIN_PIECES, Floats, divided

_MAX_PASSES = 10_000
_MAX_PIECES = 65_536
_MAX_TABLES_IN_MEMORY = 16_384


class Mix(NamedTuple):
    """Topics with their weights, in the order of their names."""

    topics: tuple[str, ...]
    weights: tuple[int, ...]
    epoch_rows: int | None

    @classmethod
    def of(cls, given: Mapping[Any, Any], epoch_rows: Any) -> Self:
        """Leave out any topic whose weight is 0. Raises `InvalidArgument`."""
        for topic, weight in given.items():
            check_topic_name(topic)
            if not (isinstance(weight, Real) and isfinite(weight) and float(weight) >= 0):
                raise InvalidArgument(f"the weight of {topic!r} is {weight!r}; give 0 or more")
        exact = {
            topic: Fraction(str(float(given[topic]))) for topic in sorted(given) if given[topic]
        }
        if not exact:
            raise InvalidArgument('a mix needs a topic with a weight above 0, as in {"web": 0.8}')
        shares = [weight / sum(exact.values()) for weight in exact.values()]
        scale = lcm(*(share.denominator for share in shares))
        rows = None if epoch_rows is None else whole_number("epoch_rows", epoch_rows, 1)
        return cls(tuple(exact), tuple(int(share * scale) for share in shares), rows)

    def describe(self) -> list[str]:
        total = sum(self.weights)
        return [
            f"{t!r} {100 * w / total:.3g}%" for t, w in zip(self.topics, self.weights, strict=True)
        ]


def mixed_schema(schemas: Mapping[str, pa.Schema]) -> pa.Schema:
    """Return a schema that holds the rows of every topic, given theirs. Raises `DataError`."""
    (first, merged), *others = schemas.items()
    for topic, schema in others:
        for name in sorted({*merged.names} ^ {*schema.names}):
            having, lacking = (first, topic) if name in merged.names else (topic, first)
            raise DataError(
                f"topic {having!r} has a column {name!r}, which {lacking!r} lacks; give the "
                "columns that all the topics of the mix have"
            )
        try:
            pair = [_without_lone_dictionaries(*each) for each in permutations([merged, schema])]
            merged = pa.unify_schemas(pair, promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(f"topics {first!r} and {topic!r} cannot be mixed: {error}") from None
    return merged


def _without_lone_dictionaries(schema: pa.Schema, other: pa.Schema) -> pa.Schema:
    """Give a categorical column its values' type, if it is not categorical in the other schema."""
    is_encoded = pa.types.is_dictionary
    fields = (
        each.with_type(each.type.value_type)
        if is_encoded(each.type) and not is_encoded(other.field(each.name).type)
        else each
        for each in schema
    )
    return pa.schema(fields, schema.metadata)


@dataclass(frozen=True)
class LaneMaker:
    """One stream's settings for laying out lanes. A *unit* is a row or, with `pack`, a token."""

    order: Order
    pack: Pack | None

    @property
    def _units_per_row(self) -> int:
        return self.pack.length if self.pack else 1

    def single(
        self, source: Source, units: RowSequence, seed: Sequence[int], *, step_rows: int | None
    ) -> Lane:
        """Return a lane with each of `units` once.

        With `step_rows`, the units that cannot fill a step are chosen before the shuffle, and come
        last. A following stream carries them over, so they should be their partitions' newest.
        """
        if self.order.shuffle:
            used = units.rows - units.rows % (step_rows * self._units_per_row if step_rows else 1)
            head, tail = units.slice_rows(0, used), units.slice_rows(used, units.rows)
            units = RowSequence.join([head.shuffled(seed), tail], units.subsets)
        return self._lane(source, [units])

    def mixed(self, mix: Mix, sources: Sequence[Source], epoch: int) -> list[Lane]:
        """Return the lanes of one epoch of a mix. Raises `headrace.Error`."""
        per_row, lanes = self._units_per_row, []
        every = [RowSequence.of_blocks(np.flatnonzero(each.rows), each.rows) for each in sources]
        rows = mix.epoch_rows or sum(units.rows for units in every) // per_row
        firsts, ends = (apportion(count * rows, mix.weights) for count in (epoch, epoch + 1))
        for number, (topic, units) in enumerate(zip(mix.topics, every, strict=True)):
            if not units.rows:
                fix = "leave it out of the mix" if len(every) > 1 else "epoch_rows needs some"
                raise DataError(f"topic {topic!r} has no rows, or none that are chosen; {fix}")
            first, end = firsts[number] * per_row, ends[number] * per_row
            if (end - first) // units.rows > _MAX_PASSES:
                raise InvalidArgument(
                    f"an epoch would repeat topic {topic!r} over {_MAX_PASSES:,} times; lower its "
                    "weight or epoch_rows"
                )
            if self.order.shuffle and not self.pack:  # A cut among tokens would split documents.
                share = rows * mix.weights[number] // sum(mix.weights)
                units = self._in_pieces(sources[number], units, share, lanes=len(every))
            passes = self._passes(units, first, end, [self.order.seed, number])
            lanes.append(self._lane(sources[number], passes))
        return lanes

    def _in_pieces(
        self, source: Source, units: RowSequence, share: int, *, lanes: int
    ) -> RowSequence:
        """Cut a topic's blocks, so that an epoch's `share` of its rows comes from many places.

        Each piece costs a whole block's memory, which bounds how many a share may have.
        """
        block_bytes = max(int(source.sizes[units.blocks].max()), 1)
        places = min(max(self.order.memory_bytes // lanes // block_bytes, 1), MIN_PIECES)
        piece_rows = max(share // places, units.rows // _MAX_PIECES, 1)
        return divided(units, np.maximum(units.counts // piece_rows, 1))

    def _passes(
        self, units: RowSequence, first: int, end: int, seed: Sequence[int]
    ) -> list[RowSequence]:
        """Return the units from `first` up to `end` of a topic's endless sequence, by pass."""
        passes, size = [], units.rows
        for number in range(first // size, max(end - 1, first) // size + 1):
            line = units.shuffled([*seed, number]) if self.order.shuffle else units
            start = number * size
            passes.append(line.slice_rows(max(first - start, 0), min(end - start, size)))
        return passes

    def _lane(self, source: Source, passes: Sequence[RowSequence]) -> Lane:
        if self.pack is None:
            return Lane(passes, self._row_bytes(source))
        # Pack across passes, so that only the lane's last row can be partial. A row belongs to the
        # pass that it starts in.
        packing = Packing(RowSequence.join(passes, ()), length := self.pack.length)
        line, ends = packing.line(), accumulate((each.rows for each in passes), initial=0)
        bounds = [min(-(-end // length), packing.rows) for end in ends]
        token_bytes = np.maximum(self._row_bytes(source), TOKEN_BYTES)[packing.tokens.blocks]
        return Lane(
            [line.slice_rows(*span) for span in pairwise(bounds)], length * token_bytes, packing
        )

    def _row_bytes(self, source: Source) -> Floats:
        sizes: Any = source.sizes
        if source.is_of_tables:
            # A tiny table costs time rather than memory, so bound how many the first batch awaits.
            tables = source.ranges[:, 2] - source.ranges[:, 1]
            sizes = np.maximum(
                sizes, (tables - 1) * (self.order.memory_bytes / _MAX_TABLES_IN_MEMORY)
            )
        row_bytes: Floats = sizes / np.maximum(source.rows, 1)
        return row_bytes
