"""The key and header of a table record, sized so that its Arrow body lands aligned.

A table record travels alone in its batch. If its value starts on a multiple of 8 bytes within the
batch, and the batch's size is a multiple too, then every value in the partition is aligned, and a
trainer can use it where it lies. The key is random, so blocks spread over partitions.
"""

import secrets
from itertools import product

from headrace.formats.batch import HEADER_BYTES
from headrace.formats.feed import ALIGNMENT
from headrace.formats.varint import encode_signed

HEADER = "headrace.table"
VERSION = b"1"
_KEY_BYTES = 16


def dress(value_bytes: int) -> tuple[bytes, dict[str, bytes]]:
    """Return the key and the headers for a value of this size."""
    for key_bytes, padding in product(range(_KEY_BYTES, _KEY_BYTES + ALIGNMENT), range(ALIGNMENT)):
        note = VERSION + b" " * padding
        # Attributes, two deltas of 0, the key and the value's length; then the one header.
        before = 3 + _prefixed(key_bytes) + len(encode_signed(value_bytes))
        record_bytes = before + value_bytes + 1 + _prefixed(len(HEADER)) + _prefixed(len(note))
        start = HEADER_BYTES + len(encode_signed(record_bytes))
        if (start + before) % ALIGNMENT == (start + record_bytes) % ALIGNMENT == 0:
            break
    return secrets.token_hex(_KEY_BYTES)[:key_bytes].encode(), {HEADER: note}


def _prefixed(size_bytes: int) -> int:
    return len(encode_signed(size_bytes)) + size_bytes
