"""The key and headers of a table record, sized so that its Arrow body lands aligned.

A table record travels alone in its batch. If its value starts on a multiple of 8 bytes within the
batch, and the batch's size is a multiple too, then every value in the partition is aligned, and a
trainer can use it where it lies. The key is random, so blocks spread over partitions.
"""

import secrets
from functools import lru_cache
from itertools import product

from headrace.connection.feed import ALIGNMENT
from headrace.records.batch import HEADER_BYTES
from headrace.records.loads import MARK_BYTES
from headrace.records.varint import encode_signed, read_field, read_unsigned

HEADER = "headrace.table"
VERSION = b"1"
STATISTICS_HEADER = "headrace.statistics"
MAX_STATISTICS_BYTES = 2048
MAX_RECORD_BYTES = 96 << 20
"""The most that a `Producer` sends as one value."""
_MAX_HEADERS_SEARCHED = 16
_KEY_BYTES = 16


def dress(value_bytes: int, statistics: bytes) -> tuple[bytes, dict[str, bytes]]:
    """Return the key and the headers for a value of this size."""
    key_bytes, padding = _fit(value_bytes, len(statistics))
    headers = {HEADER: VERSION + b" " * padding, STATISTICS_HEADER: statistics}
    return secrets.token_hex(_KEY_BYTES)[:key_bytes].encode(), headers


@lru_cache
def _fit(value_bytes: int, statistics_bytes: int) -> tuple[int, int]:
    """Return the key's size, and the version's padding."""
    for key_bytes, padding in product(range(_KEY_BYTES, _KEY_BYTES + ALIGNMENT), range(ALIGNMENT)):
        fields = (len(HEADER), len(VERSION) + padding, len(STATISTICS_HEADER), statistics_bytes)
        # Attributes, two deltas of 0, the key and the value's length; then the headers.
        before = 3 + _prefixed(key_bytes) + len(encode_signed(value_bytes))
        record_bytes = before + value_bytes + 1 + sum(map(_prefixed, fields))
        start = HEADER_BYTES + len(encode_signed(record_bytes))
        if (start + before) % ALIGNMENT == (start + record_bytes) % ALIGNMENT == 0:
            break
    return key_bytes, padding


def read_statistics(records: memoryview, position: int) -> bytes:
    """Return a checked record's statistics, if it has any, given where its value ends."""
    count, position = read_unsigned(records, position)
    for _ in range(min(count >> 1, _MAX_HEADERS_SEARCHED)):
        key, position = read_field(records, position)
        value, position = read_field(records, position)
        if (
            bytes(key or b"") == STATISTICS_HEADER.encode()
            and len(value or b"") <= MAX_STATISTICS_BYTES + MARK_BYTES
        ):
            return bytes(value or b"")
    return b""


def _prefixed(size_bytes: int) -> int:
    return len(encode_signed(size_bytes)) + size_bytes
