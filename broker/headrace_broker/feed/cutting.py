"""Cutting a block down to what a trainer wants, before it travels."""

from collections.abc import Sequence

import pyarrow as pa

from headrace.errors import DataError
from headrace.formats.tables import decode_block, encode_block
from headrace_broker.errors import Code, Refused


def cut(value: memoryview, columns: Sequence[str]) -> memoryview:
    """Keep those of `columns` that the block has. Raises `Refused`."""
    try:
        block = decode_block(pa.py_buffer(value))
    except DataError as error:
        raise Refused(Code.INVALID_RECORD, str(error)) from None
    present = set(block.schema.names)
    return memoryview(encode_block(block.select([c for c in columns if c in present]))).cast("B")
