"""Splits CSV text into chunks of whole rows, however long a row is.

pyarrow's streaming reader is not used, for two reasons. It must know the longest row in advance. It
also lets the end of the file close an open quote, which silently merges any number of rows.
"""

import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from headrace.errors import DataError
from headrace.records.table_record import MAX_RECORD_BYTES
from headrace.units import MIB, format_size


def whole_rows(
    name: str, source: BinaryIO, delimiter: str, *, chunk_bytes: int = 4 * MIB
) -> Iterator[bytes]:
    """Yield chunks that end at row boundaries.

    Raises `DataError` at a quote that is never closed, or a row too large for a record.
    """
    # As in pyarrow, a quote opens a quoted value only at the start of a field.
    inside = rb"[^%s\r\n]" % re.escape(delimiter.encode())
    row = rb'(?:[^"\r\n]++|(?<!%s)"[^"]*+(?:""[^"]*+)*+"|(?<=%s)")*+' % (inside, inside)
    # A CR at the end of what has been read may be half of a CRLF.
    rows, last_row = re.compile(rb"(?:%s(?:\r?\n|\r(?!\Z)))*+" % row), re.compile(row + rb"\r?")
    left = b""
    while len(left) <= MAX_RECORD_BYTES and (more := source.read(max(len(left), chunk_bytes))):
        data = left + more
        if (end := _end_by_counting_quotes(data, delimiter)) is None:
            end = rows.match(data).end()  # type: ignore[union-attr]  # The pattern always matches.
        if end:
            yield data[:end]
        left = data[end:]
    if len(left) > MAX_RECORD_BYTES:
        raise DataError(
            f"{name} has a quote that is never closed, or a row of more than "
            f"{format_size(MAX_RECORD_BYTES)}; mend the row that begins {_start(left)}"
        )
    if not last_row.fullmatch(left):
        raise DataError(
            f"{name} has a quote that is never closed; mend the row that begins {_start(left)}"
        )
    if left:
        yield left


def _end_by_counting_quotes(data: bytes, delimiter: str) -> int | None:
    """Return where the last whole row ends, many times as fast as the regular expression does.

    Returns None if a quote is inside an unquoted value, as in 5" disk. Such a quote opens nothing,
    so counting quotes would give the wrong answer.
    """
    if b'"' not in data:
        return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
    octets = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(octets == ord('"'))
    opening = quotes[::2]
    if not np.isin(octets[opening[opening > 0] - 1], list(f'{delimiter}"\r\n'.encode())).all():
        return None
    ends = np.flatnonzero((octets == ord("\n")) | (octets == ord("\r")))
    ends = ends[np.searchsorted(quotes, ends) % 2 == 0]
    if data.endswith(b"\r"):
        ends = ends[ends < len(data) - 1]
    return int(ends[-1]) + 1 if len(ends) else 0


def _start(row: bytes) -> str:
    return repr(row[:60].decode(errors="replace"))
