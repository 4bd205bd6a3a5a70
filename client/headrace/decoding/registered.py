"""Decodes records whose schemas are in a registry: finds each one's writer, and runs a decoder."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.connection.feed import Decoding, WriterId, WriterSchema
from headrace.decoding.conversion import bisected
from headrace.decoding.framing import ID_BYTES, SCHEMA_ID_HEADER, read_writer_id
from headrace.decoding.records import Ints, Records, Rejection
from headrace.decoding.writers import SchemaDecoder
from headrace.errors import DataError

_NAMES = {"avro": "Avro", "protobuf": "Protobuf"}
_MAX_ID_BYTES = 128


class Framed(NamedTuple):
    """A block's records, sorted out by the schema that each was written with."""

    indexes: dict[WriterId, Ints]
    bodies: Ints
    """The span of each record's value, without its framing."""
    rejections: list[Rejection]


@lru_cache(maxsize=32)
def schema_decoder(format: str, versions: tuple[WriterSchema, ...]) -> SchemaDecoder:
    """Return the decoder for some versions of a schema, oldest first. Raises `headrace.Error`."""
    if format == "avro":
        from headrace.decoding.avro import AvroDecoder

        return AvroDecoder(versions)
    from headrace.decoding.protobuf import ProtobufDecoder

    return ProtobufDecoder(versions)


def read_framing(records: Records, format: str) -> Framed:
    """Find each record's writer. The few distinct ids are parsed, and matched to all at once."""
    in_header = records.header_values(SCHEMA_ID_HEADER)
    is_inline = in_header[:, 1] < 0
    sources, bodies = np.where(is_inline[:, None], records.values, in_header), records.values.copy()
    groups, rejections = defaultdict[WriterId, list[Ints]](list), []
    pending = np.arange(len(records))
    while len(pending):
        position, size = sources[pending[0]].tolist()
        start = records.data[position : position + min(size, _MAX_ID_BYTES)]
        try:
            writer, length = read_writer_id(start, has_indexes=format == "protobuf")
        except ValueError:
            offset, pending = int(records.offsets[pending[0]]), pending[1:]
            rejections.append(Rejection(offset, f"not {_NAMES[format]} in Confluent's framing"))
            continue
        found = records.bytes_at(sources[pending, 0], length)
        is_same = (found == np.frombuffer(start, np.uint8, length)).all(axis=1)
        is_same &= sources[pending, 1] >= length
        same, pending = pending[is_same], pending[~is_same]
        bodies[same[is_inline[same]]] += (length, -length)
        groups[writer].append(same)
    indexes = {writer: np.sort(np.concatenate(parts)) for writer, parts in groups.items()}
    return Framed(indexes, bodies, rejections)


def json_bodies(records: Records) -> Ints:
    """Return the values' spans without any framing, which no JSON text can be mistaken for."""
    bodies, first_bytes = records.values.copy(), records.bytes_at(records.values[:, 0], 1)[:, 0]
    for magic, length in ID_BYTES.items():
        bodies[(first_bytes == magic) & (bodies[:, 1] >= length)] += (length, -length)
    return bodies


def decode_framed(
    records: Records, framed: Framed, decoding: Decoding
) -> tuple[pa.StructArray, list[Rejection]]:
    """Return the rows of the records that decode, in order, and the rejections of the others."""
    decoder = schema_decoder(decoding.format, decoding.writers[: decoding.versions])
    known = {WriterId(each.id, each.message_indexes): each for each in decoding.writers}
    pieces, decoded, rejections = [], [], list(framed.rejections)
    for id, indexes in framed.indexes.items():
        offsets, bodies = records.offsets[indexes], records.as_array(framed.bodies[indexes])
        if refusal := _refusal(decoder, known.get(id), id):
            rejections += [Rejection(offset, *refusal) for offset in offsets.tolist()]
            continue
        for part, result in _decode(decoder, known[id], bodies):
            if isinstance(result, Exception):
                cause = f"malformed {_NAMES[decoding.format]}"
                rejections.append(Rejection(int(offsets[part.start]), cause, str(result)))
            else:
                pieces.append(result)
                decoded.append(indexes[part])
    if len(pieces) == 1:
        return pieces[0], rejections
    rows = pa.concat_arrays([pa.nulls(0, pa.struct(decoder.schema)), *pieces])
    return rows.take(np.argsort(np.concatenate(decoded))) if pieces else rows, rejections


def _refusal(
    decoder: SchemaDecoder, writer: WriterSchema | None, id: WriterId
) -> tuple[str, str] | None:
    """Return a cause and a detail if no record of this writer can be decoded."""
    if writer is None:
        return "an unknown schema id", id.id
    try:
        decoder.decode(writer, pa.array([], pa.large_binary()))
    except DataError as error:
        return f"of schema {id.id}, which does not fit this stream's", str(error)
    return None


def _decode(
    decoder: SchemaDecoder, writer: WriterSchema, bodies: pa.LargeBinaryArray
) -> Sequence[tuple[slice, pa.StructArray | Exception]]:
    def attempt(part: slice) -> pa.StructArray:
        return decoder.decode(writer, bodies[part]).to_struct_array()

    return list(bisected(attempt, len(bodies)))
