"""Short, readable previews of record keys and values. Call these in a worker thread."""

import json
from codecs import utf_8_decode
from contextlib import suppress
from typing import Any

import msgpack

from headrace.errors import DataError
from headrace.tables.outline import read_outline
from headrace.units import KIB

_CHARACTERS = 4096
_HEX_BYTES = 256
_MAX_DECODED_BYTES = 64 * KIB
_ROWS, _COLUMNS, _CELL_CHARACTERS = 5, 40, 60


def preview(data: memoryview | None) -> dict[str, Any]:
    """Show bytes as the first that fits of UTF-8 text, an Arrow table, msgpack and hex."""
    if data is None:
        return {"kind": "null", "text": ""}
    with suppress(UnicodeError):
        start = data[:_MAX_DECODED_BYTES]
        return truncated("text", utf_8_decode(start, "strict", len(start) == len(data))[0])
    if read_outline(data):
        with suppress(DataError):
            return _table(data)
    if len(data) <= _MAX_DECODED_BYTES:
        with suppress(ValueError, TypeError, RecursionError):
            if isinstance(value := msgpack.unpackb(data, strict_map_key=False), dict | list):
                return truncated("msgpack", json.dumps(value, ensure_ascii=False, default=repr))
    return {"kind": "binary", "text": data[:_HEX_BYTES].hex(" ") + " …" * (len(data) > _HEX_BYTES)}


def truncated(kind: str, text: str) -> dict[str, Any]:
    return {"kind": kind, "text": text[:_CHARACTERS] + "…" * (len(text) > _CHARACTERS)}


def _table(data: memoryview) -> dict[str, Any]:
    import pyarrow as pa  # Imported late, so that only a table's preview loads pyarrow.

    from headrace.tables.blocks import decode_block

    def cell(column: Any, row: int) -> str:
        kind = getattr(column.type, "storage_type", column.type)
        if pa.types.is_nested(kind) or column.slice(row, 1).nbytes > _MAX_DECODED_BYTES:
            return "…"  # Converting such a cell to Python could take any amount of memory.
        try:
            text = "null" if (value := column[row].as_py()) is None else str(value)
        except (ValueError, ArithmeticError, LookupError, pa.ArrowException):
            return "?"
        return text[:_CELL_CHARACTERS] + "…" * (len(text) > _CELL_CHARACTERS)

    block = decode_block(pa.py_buffer(data))
    columns = block.columns[:_COLUMNS]
    return {
        "kind": "table",
        "text": f"{block.num_rows:,} row(s) of {block.num_columns:,} column(s)",
        "columns": block.schema.names[:_COLUMNS],
        "rows": [
            [cell(each, row) for each in columns] for row in range(min(block.num_rows, _ROWS))
        ],
    }
