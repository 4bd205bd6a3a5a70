"""Decodes a block of one-row records into a *decoded block*, which brokers cache and serve.

A decoded block is an Arrow IPC stream with one row for each record that has one. Its columns are
two structs: `value` has the record's fields, and `record` has its metadata (`metadata.py`). It has
every field, whatever a stream asks for, so that all streams can share it. `selection.py` takes one
stream's columns and rows from it.
"""

from collections import Counter
from collections.abc import Collection

import pyarrow as pa

from headrace.connection.feed import BlockRange, Decoding, DecodingReport
from headrace.connection.times import TimeWindow
from headrace.decoding import registered, rows
from headrace.decoding.conversion import bisected, struct_of
from headrace.decoding.framing import guess_format
from headrace.decoding.metadata import metadata_of
from headrace.decoding.records import Records, Rejection, place_of
from headrace.tables.blocks import encode_block

VALUE_TYPES = {"text": pa.string(), "bytes": pa.binary()}
"""The type of the one column, `value`, of each format that has no fields."""


def decode_records(
    batches: bytes,
    block: BlockRange,
    window: TimeWindow,
    decoding: Decoding,
    fatal_offsets: Collection[int] = (),
) -> tuple[DecodingReport, pa.Buffer | None]:
    """Decode the records of a block that lie in a window. A tombstone is passed over.

    Returns a report, and the decoded block unless `decoding` only looks for writers. The records at
    `fatal_offsets` are known to crash the decoder, and are rejected unread. Raises `DataError`.
    """
    records = Records.of(batches, block)
    is_wanted = window.keeps(records.offsets, records.timestamps) & (records.values[:, 1] >= 0)
    records, report = records.where(is_wanted), DecodingReport()
    fatal = [Rejection(at, "fatal to the decoder") for at in fatal_offsets if at in records.offsets]
    values, rejections = _decode(records.without(fatal), decoding, report)
    if rejections := fatal + rejections:
        report.rejected = dict(Counter(each.cause for each in rejections))
        report.first_rejected = _describe_first(rejections, records, decoding.format)
    records = records.without(rejections)
    report.rows = len(records)
    if values is None:
        return report, None
    metadata = metadata_of(records, with_headers=decoding.with_headers)
    return report, encode_block(pa.record_batch({"value": values, "record": metadata}))


def _decode(
    records: Records, decoding: Decoding, report: DecodingReport
) -> tuple[pa.StructArray | None, list[Rejection]]:
    """Decode records' values, and add to `report` what a stream needs to settle its schema."""
    match decoding.format:
        case "json" | "msgpack":
            parsed, size_bytes = rows.parse_records(records, decoding.format), len(records.data)
            if decoding.schema:
                parsed, values = rows.decode_strictly(parsed, decoding, input_bytes=size_bytes)
                return values, parsed.rejections
            free, shape = rows.decode_freely(parsed, decoding, input_bytes=size_bytes)
            report.shapes, report.is_too_wide = (
                [shape.encode()] if parsed.rows else [],
                free is None,
            )
            return struct_of([], [], len(parsed.rows)) if free is None else free, parsed.rejections
        case "avro" | "protobuf":
            framed = registered.read_framing(records, decoding.format)
            report.writers = list(framed.indexes)
            if not decoding.writers:
                return None, framed.rejections
            return registered.decode_framed(records, framed, decoding)
    return _decode_plain(records, VALUE_TYPES[decoding.format])


def _decode_plain(records: Records, kind: pa.DataType) -> tuple[pa.StructArray, list[Rejection]]:
    values, pieces, rejections = records.as_array(records.values), [pa.nulls(0, kind)], []
    for part, result in bisected(lambda part: values[part].cast(kind), len(values)):
        if isinstance(result, Exception):
            rejections.append(Rejection(int(records.offsets[part.start]), "not UTF-8"))
        else:
            pieces.append(result)
    return pa.StructArray.from_arrays([pa.concat_arrays(pieces)], ["value"]), rejections


def describe_rejection(rejection: Rejection, partition: int, expected: str) -> str:
    offset, cause, detail = rejection
    because = f"{cause}: {detail:.200}" if detail else cause
    return (
        f"the record at {place_of(partition, offset)} is not {expected} of this stream ({because})"
    )


def _describe_first(rejections: list[Rejection], records: Records, format: str) -> str:
    """Describe the earliest rejection, and name its record's format if that looks like another."""
    first, article = min(rejections), "an" if format == "avro" else "a"
    described = describe_rejection(first, records.partition, f"{article} {format} row")
    [value] = records.as_bytes(records.values[records.offsets == first.offset])
    if first.cause.startswith("not ") and (seen := guess_format(value)) not in (
        format,
        *VALUE_TYPES,
    ):
        return f"{described}, and looks like {seen}"
    return described


def read_decoded(data: pa.Buffer) -> tuple[pa.StructArray, pa.StructArray]:
    """Return a decoded block's values and metadata. A broker made it, so it is not validated."""
    values, metadata = pa.ipc.open_stream(data).read_next_batch().columns
    return values, metadata
