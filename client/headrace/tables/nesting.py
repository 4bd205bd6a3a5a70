"""Limits on the Python values that are converted to Arrow arrays.

pyarrow's type inference recurses once for each level of nesting, with no limit, so a deep or
circular list overflows the stack. pyarrow also makes a struct field for every key of every dict, so
N dicts with distinct keys take N * N values.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

from headrace.tables.declared_sizes import MAX_DEPTH, MAX_FREE_VALUES

_LISTS = (list, tuple, set)


def infer_array(cells: Any) -> pa.Array:
    """Call `pyarrow.array` after `check_nesting`. Raises `ValueError` if a limit is exceeded."""
    check_nesting(cells)
    return pa.array(cells)


def check_nesting(cells: Any) -> None:
    """Raise `ValueError` if a list of Python values is too deep or too sparse to convert."""
    if isinstance(cells, list | tuple) and _missing_values(cells, len(cells), 0) > MAX_FREE_VALUES:
        raise ValueError(
            f"its objects' keys differ so much that it needs {MAX_FREE_VALUES:,} nulls"
        )


def _missing_values(cells: Sequence[Any], length: int, depth: int) -> int:
    """Count the nulls that absent dict keys would add to an array of `length` with these cells."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    # pyarrow rejects a mix of lists, dicts and scalars, so the first value gives the kind of all.
    first = next((cell for cell in cells if cell is not None), None)
    if isinstance(first, _LISTS):
        lists = [cell for cell in cells if isinstance(cell, _LISTS)]
        item = next((item for item in chain.from_iterable(lists) if item is not None), None)
        if not isinstance(item, (dict, *_LISTS)):
            return 0
        items = list(chain.from_iterable(lists))
        return _missing_values(items, len(items), depth + 1)
    if not isinstance(first, dict):
        return 0
    fields = defaultdict(list)
    for cell in cells:
        for key, value in cell.items() if isinstance(cell, dict) else ():
            fields[key].append(value)
    return sum(
        length - len(values) + _missing_values(values, length, depth + 1)
        for values in fields.values()
    )
