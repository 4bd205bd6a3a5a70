"""The guarantees of an epoch, over any sizes, block layouts and world sizes."""

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from headrace import InvalidArgument
from headrace.stream.plan import (
    DEFAULT_SHUFFLE_BYTES,
    Lane,
    Order,
    RankShare,
    Shape,
    Stage,
    apportion,
)
from headrace.stream.rows import RowSequence

layouts = st.lists(st.integers(0, 40), max_size=12)
orders = st.builds(
    Order, st.booleans(), st.integers(-5, 2**40), st.integers(1, 900), st.just(False), st.booleans()
)
shapes = st.builds(Shape, st.integers(1, 9), st.integers(1, 12), st.booleans())


def first_stage(layout, order, shape):
    rows = np.array(layout, np.int64)
    line = RowSequence.of_blocks(np.flatnonzero(rows), rows)
    line = line.shuffled([order.seed]) if order.shuffle else line
    return Stage([Lane([line], np.full(len(rows), 8.0))], order, [order.seed], shape)


def batches_of(stage, rank, first_step=0):
    """Return one rank's batches, as lists of (block, row)."""
    share = RankShare(stage, rank)
    start, rows = share.row_at(first_step), []
    for window in share.lanes[0].windows(start):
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
            else Stage(stage.lanes, order, stage.seed, following)
        )
    seen += [row for batch in batches_of(stage, 0) for row in batch]
    assert sorted(seen) == everything(layout)


@given(st.lists(st.integers(1, 40), max_size=200), st.integers(1, 9000))
def test_a_windows_blocks_fit_the_memory_and_each_is_needed_in_one_stretch(layout, memory_bytes):
    stage = first_stage(layout, Order(True, 0, memory_bytes), Shape(1, 4, False))
    held, dropped = set(), set()
    for window in RankShare(stage, 0).lanes[0].windows(0):
        needed = set(window.line.blocks.tolist())
        assert 8 * sum(layout[block] for block in needed) <= memory_bytes + 2 * 8 * max(layout)
        assert not needed & dropped
        held, dropped = needed, dropped | (held - needed)


def test_a_change_of_shape_splits_only_the_blocks_that_were_in_memory():
    stage = first_stage([100] * 4000, Order(True, 0, 300 * 800), Shape(2, 100, False))
    [line] = stage.after(700, Shape(3, 100, False)).lanes[0].passes
    assert len(line.blocks) <= len(set(line.blocks)) + 2 * 2 * 300


@pytest.mark.parametrize("blocks", [167, 1670])
def test_sorted_classes_are_well_mixed_by_default(blocks):
    """Rows of 3 KB, sorted into 100 classes. A full shuffle gives 92 in a batch of 256."""
    rows = np.full(blocks, 300)
    line = RowSequence.of_blocks(np.arange(blocks), rows).shuffled([0])
    order, shape = Order(True, 0, DEFAULT_SHUFFLE_BYTES), Shape(1, 256, True)
    stage = Stage([Lane([line], np.full(blocks, 3000.0))], order, [0], shape)
    classes = [{(300 * b + r) // (3 * blocks) for b, r in batch} for batch in batches_of(stage, 0)]
    assert np.mean(list(map(len, classes))) >= 88


@given(st.integers(0, 10**6), st.lists(st.integers(0, 1000), min_size=1, max_size=6).filter(any))
def test_parts_add_up_stay_in_proportion_and_never_shrink(count, weights):
    parts = np.array(apportion(count, weights))
    assert parts.sum() == count
    assert np.abs(parts - count * np.array(weights) / sum(weights)).max() <= len(weights) / 2
    assert (apportion(count + 1, weights) >= parts).all()


def test_the_order_for_a_seed_never_changes():
    """A state that is saved today must mean the same rows to every later release."""
    order, shape = Order(True, 7, 48), Shape(1, 9, False)
    [batch] = batches_of(first_stage([3, 3, 3], order._replace(by_whole_blocks=True), shape), 0)
    assert batch == [(2, 0), (2, 2), (2, 1), (0, 1), (0, 0), (1, 1), (0, 2), (1, 2), (1, 0)]
    [batch] = batches_of(first_stage([3, 3, 3], order, shape), 0)
    assert batch == [(2, 1), (1, 1), (2, 2), (1, 2), (2, 0), (0, 1), (1, 0), (0, 2), (0, 0)]
    [batch] = batches_of(
        first_stage([300, 500, 200], Order(True, 7, 3000), Shape(1, 1000, False)), 0
    )
    assert batch[::200] == [(2, 174), (2, 11), (1, 61), (1, 380), (0, 255)]
