"""The key and headers of a table record, sized so that its Arrow buffers are aligned.

A *table record* is a Kafka record whose value is an Arrow IPC stream (`tables/blocks.py`), and it
is the only record in its batch. If the value starts at a multiple of 8 bytes within the batch, and
the batch's size is also a multiple of 8, then every value in the partition is aligned and a trainer
can use it without a copy. The key's length and the padding of the version header are chosen to
achieve both. The key is random, which spreads the records over partitions.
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
"""The largest record value that a `Producer` sends."""
_MAX_HEADERS_SEARCHED = 16
_KEY_BYTES = 16


def aligned_key_and_headers(value_bytes: int, statistics: bytes) -> tuple[bytes, dict[str, bytes]]:
    """Return a random key, and headers, that align a value of `value_bytes` in its batch."""
    key_bytes, padding = _fit(value_bytes, len(statistics))
    headers = {HEADER: VERSION + b" " * padding, STATISTICS_HEADER: statistics}
    return secrets.token_hex(_KEY_BYTES)[:key_bytes].encode(), headers


@lru_cache
def _fit(value_bytes: int, statistics_bytes: int) -> tuple[int, int]:
    """Return the key length and the version header's padding that give the alignment."""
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
    """Return a validated record's statistics header, or b"" if it is absent or too large.

    `position` is where the record's value ends, and so where its headers begin.
    """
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
