"""The two copies that batching makes: concatenating a batch's pieces, and shuffling a window.

Large results are written into memory from Arrow's pool, which reuses it. NumPy would ask the kernel
afresh for each large array, and faulting those pages in takes longer than the copy.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
import pyarrow as pa

from headrace.stream.arrays import Array
from headrace.stream.plan import Ints

Columns = dict[str, Array]

_POOLED_FROM_BYTES = 128 * 1024
_CACHE_LINE_BYTES = 64


def join(pieces: Sequence[Columns]) -> Columns:
    return {name: _concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def mix(blocks: Sequence[Columns], order: Ints) -> Columns:
    """Concatenate and permute the blocks' rows, so that output row `i` is input row `order[i]`."""
    mixed = {}
    places = None
    for name in blocks[0]:
        parts = [block[name] for block in blocks]
        out = mixed[name] = _empty(len(order), parts[0])
        if parts[0][:1].nbytes < _CACHE_LINE_BYTES:
            # One narrow column fits the CPU's cache, where gathering is cheap.
            _concatenate(parts).take(order, axis=0, out=out, mode="clip")
            continue
        if places is None:
            places = np.empty_like(order)
            places[order] = np.arange(len(order))
        start = 0
        for part in parts:  # Scatter wide rows, so that each is copied only once.
            out[places[start : start + len(part)]] = part
            start += len(part)
    return mixed


def _concatenate(parts: Sequence[Array]) -> Array:
    rows = sum(map(len, parts))
    if rows * parts[0].strides[0] < _POOLED_FROM_BYTES:
        return np.concatenate(parts)
    return np.concatenate(parts, out=_empty(rows, parts[0]))


def _empty(rows: int, like: Array) -> Array:
    shape = (rows, *like.shape[1:])
    size_bytes = prod(shape) * like.itemsize
    if like.dtype.hasobject or size_bytes < _POOLED_FROM_BYTES:
        return np.empty(shape, like.dtype)
    return np.frombuffer(pa.allocate_buffer(size_bytes), like.dtype).reshape(shape)
