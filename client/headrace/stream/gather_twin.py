"""A NumPy implementation of `_gather.c`, which is both its specification and its fallback."""

import ctypes

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

ROW_BITS = 32


def copy_rows(
    target: memoryview,
    positions: Ints,
    widths: Ints,
    sources: Ints,
    places: Ints,
    counts: Ints | None,
    /,
) -> None:
    """Copy runs of rows into `target`, where column `c` starts at `positions[c]`.

    A row of column `c` has `widths[c]` bytes, and `sources[b, c]` is the address of its first row
    in block `b`. Each of `places` is a block's number, shifted left by `ROW_BITS`, plus the number
    of a run's first row. `counts` has the runs' lengths, or is None if each has one row.
    """
    if counts is not None:
        places = np.repeat(places - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    blocks, rows = places >> ROW_BITS, places % 2**ROW_BITS
    by_block = np.argsort(blocks, kind="stable")
    for chosen in np.split(by_block, np.flatnonzero(np.diff(blocks[by_block])) + 1):
        addresses = sources[blocks[chosen[0]]].tolist() if len(chosen) else []
        for address, position, width in zip(addresses, positions, widths, strict=False):
            memory = (ctypes.c_ubyte * ((rows[chosen].max() + 1) * width)).from_address(address)
            out = np.frombuffer(target, np.uint8, len(places) * width, position)
            out.reshape(-1, width)[chosen] = np.asarray(memory).reshape(-1, width)[rows[chosen]]
