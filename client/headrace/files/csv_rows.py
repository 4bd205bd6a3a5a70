"""CSV text in chunks of whole rows, however long a row is.

pyarrow's own streaming reader needs to know the longest row beforehand, and lets the end of the
file close a quote, and with it swallow any number of rows.
"""

import re
from collections.abc import Iterator
from typing import BinaryIO

from headrace.errors import DataError
from headrace.formats.table_record import MAX_RECORD_BYTES
from headrace.units import MIB, format_size

_CHUNK_BYTES = 4 * MIB


def whole_rows(name: str, source: BinaryIO, delimiter: str) -> Iterator[bytes]:
    """Raises `DataError` at a quote that is never closed."""
    # As for pyarrow, a quote opens a value only at the start of a field.
    inside = rb"[^%s\r\n]" % re.escape(delimiter.encode())
    row = rb'(?:[^"\r\n]++|(?<!%s)"[^"]*+(?:""[^"]*+)*+"|(?<=%s)")*+' % (inside, inside)
    # A CR at the end of what has been read may be half of a CRLF.
    rows, last_row = re.compile(rb"(?:%s(?:\r?\n|\r(?!\Z)))*+" % row), re.compile(row + rb"\r?")
    left = b""
    while len(left) <= MAX_RECORD_BYTES and (more := source.read(max(len(left), _CHUNK_BYTES))):
        data = left + more
        if b'"' not in data:
            end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        else:
            end = rows.match(data).end()  # type: ignore[union-attr]  # It can match nothing.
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


def _start(row: bytes) -> str:
    return repr(row[:60].decode(errors="replace"))
