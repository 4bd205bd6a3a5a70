"""The guarantees of an epoch, over any sizes, block layouts and world sizes."""

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from headrace import InvalidArgument
from headrace.stream.plan import Order, RankShare, RowSequence, Shape, Stage

layouts = st.lists(st.integers(0, 40), max_size=12)
orders = st.builds(Order, st.booleans(), st.integers(-5, 2**40), st.integers(1, 900))
shapes = st.builds(Shape, st.integers(1, 9), st.integers(1, 12), st.booleans())


def first_stage(layout, order, shape):
    rows = np.array(layout, np.int64)
    return Stage.first(
        RowSequence.of_blocks(np.flatnonzero(rows), rows),
        np.full(len(rows), 8.0),
        order,
        [order.seed],
        shape,
    )


def batches_of(stage, rank, first_step=0):
    """Return one rank's batches, as lists of (block, row)."""
    share = RankShare(stage, rank)
    start, rows = share.row_at(first_step), []
    for window in share.windows(start):
        found = [
            (block, int(row)) for block, picked in window.line.pieces() for row in np.r_[picked]
        ]
        if window.seed:
            found = [found[n] for n in window.order()]
        rows += found[window.skip :]
    steps = range(first_step, stage.steps)
    return [rows[share.row_at(step) - start : share.row_at(step + 1) - start] for step in steps]


def everything(layout):
    return [(block, row) for block, count in enumerate(layout) for row in range(count)]


@settings(max_examples=400)
@given(layouts, orders, shapes)
@example([9], Order(False, 0, 1), Shape(2, 4, False))
def test_every_row_comes_once_and_every_rank_takes_the_same_steps(layout, order, shape):
    stage, (world_size, batch_size, drop_last) = first_stage(layout, order, shape), shape
    total = sum(layout)
    if not drop_last and (0 < total < world_size or (batch_size == 1 and total % world_size)):
        with pytest.raises(InvalidArgument, match="drop_last"):
            stage.require_possible()
        return
    stage.require_possible()
    ranks = [batches_of(stage, rank) for rank in range(world_size)]
    rows = sorted(row for batches in ranks for batch in batches for row in batch)
    for batches in ranks:
        sizes = list(map(len, batches))
        assert len(sizes) == stage.steps
        assert all(0 < size <= batch_size for size in sizes)
        assert set(sizes if drop_last else sizes[:-2]) <= {batch_size}
    if drop_last:
        assert len(set(rows)) == len(rows) > total - batch_size * world_size
    else:
        assert rows == everything(layout)


@given(layouts, orders, shapes, st.integers(0, 50))
def test_a_resumed_rank_repeats_the_rest_of_its_sequence(layout, order, shape, step):
    stage = first_stage(layout, order, shape)
    assume(stage.is_possible)
    for rank in range(shape.world_size):
        assert batches_of(stage, rank, step) == batches_of(stage, rank)[step:]


@settings(max_examples=300)
@given(layouts, orders, st.lists(st.tuples(shapes, st.integers(0, 6)), min_size=1, max_size=4))
def test_every_remaining_row_comes_once_through_any_changes_of_shape(layout, order, runs):
    stage, seen = first_stage(layout, order, runs[0][0]), []
    next_shapes = [*(shape for shape, _ in runs[1:]), Shape(1, 5, False)]
    for (shape, steps), following in zip(runs, next_shapes, strict=True):
        steps = steps if stage.is_possible else 0
        for rank in range(shape.world_size if steps else 0):
            seen += [row for batch in batches_of(stage, rank)[:steps] for row in batch]
        stage = (
            stage.after(steps, following)
            if steps
            else Stage(stage.line, stage.row_bytes, order, stage.seed, following)
        )
    seen += [row for batch in batches_of(stage, 0) for row in batch]
    assert sorted(seen) == everything(layout)


@given(layouts, st.integers(1, 900))
def test_a_window_exceeds_its_budget_by_less_than_a_block(layout, window_bytes):
    stage = first_stage(layout, Order(True, 0, window_bytes), Shape(1, 4, False))
    for window in RankShare(stage, 0).windows(0):
        assert 8 * window.line.rows < window_bytes + 8 * max(layout)


def test_the_order_for_a_seed_never_changes():
    """A state that is saved today must mean the same rows to every later release."""
    stage = first_stage([3, 3, 3], Order(True, 7, 48), Shape(1, 9, False))
    [batch] = batches_of(stage, 0)
    assert batch == [(2, 0), (2, 2), (2, 1), (0, 1), (0, 0), (1, 1), (0, 2), (1, 2), (1, 0)]
