"""Detects the row of totals that a spreadsheet export often has under its table."""

import re
from collections.abc import Callable, Iterable
from math import isclose

import pyarrow as pa
import pyarrow.compute as pc

from headrace.files.csv_types import as_floats

_LABEL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_MIN_ROWS = 2


def is_total(last: pa.RecordBatch, read: Callable[[], Iterable[pa.RecordBatch]]) -> bool:
    """Return whether the last row is a label such as Total, then the sums of the rows above it.

    `read` yields every row including the last, so each column should sum to twice its total.
    """
    cells = {name: text.strip() for name, [text] in last.to_pydict().items() if text}
    label, *names = [name for name, text in cells.items() if text] or [None]
    if not (label and names and _LABEL.fullmatch(cells[label])):
        return False
    for decimal in ".,":
        try:
            sums, rows = dict.fromkeys(names, 0.0), 0
            totals = {name: as_floats(last[name], decimal)[0].as_py() or 0 for name in names}
            for batch in read():
                rows += batch.num_rows
                for name in names:
                    sums[name] += pc.sum(as_floats(batch[name], decimal)).as_py() or 0
        except ValueError:
            continue
        if rows > _MIN_ROWS and all(
            isclose(sums[name], 2 * total, rel_tol=1e-9, abs_tol=0.005) and total
            for name, total in totals.items()
        ):
            return True
    return False
