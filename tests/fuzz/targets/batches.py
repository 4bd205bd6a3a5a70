"""A produced batch is refused with a code, or else all that reads the log can read it."""

from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from headrace.records.batch import crc_matches, read_header, read_pairs
from headrace.records.compression import Codec, compress
from headrace.tables.blocks import encode_block
from headrace_broker.errors import ApiError
from headrace_broker.log import index_file
from headrace_broker.log.config import LogConfig
from headrace_broker.log.index import SegmentIndex
from headrace_broker.log.scan import tables_in
from headrace_broker.log.summary import SegmentSummary
from headrace_broker.log.validation import check_batch
from headrace_broker.tiers.channel import WouldBlock
from tests.fuzz.mutation import Liar
from tests.fuzz.records import some_values, write_batch, write_records
from tests.support.records import COMPRESSORS

_TABLE = encode_block(pa.record_batch({"x": [1, 2, 3]})).to_pybytes()
_USUAL = LogConfig(max_message_bytes=2**20, segment_bytes=2**30, segment_ms=1000)
_CONFIGS = [
    *[_USUAL] * 4,
    replace(_USUAL, compact=True),
    replace(_USUAL, append_time=True),
    replace(_USUAL, max_past_ms=2**50),
    replace(_USUAL, max_message_bytes=200),
]


def _verdict(batch, config, *, quickly):
    batch = memoryview(bytearray(batch))
    try:
        header, tables = check_batch(batch, config, True, quickly)
    except ApiError as refusal:
        return refusal.code.name
    assert header == read_header(batch)
    assert crc_matches(header, batch)
    assert len(read_pairs(header, batch)) == header.record_count
    assert tables_in(header, batch) == list(tables), "a scan would find other tables"
    (index := SegmentIndex(SegmentSummary(0))).add(header, 0, tables, False)
    index_file.encode(index, b"")
    return "accepted"


def case(rng):
    liar, config, codec = Liar(rng), rng.choice(_CONFIGS), rng.choice([0, 0, *Codec])
    values = some_values(rng)
    if rng.random() < 0.3:
        values.append(liar.edited(_TABLE))
    if rng.random() < 0.02:
        values.append(bytes(300_000))  # More than is decompressed on the event loop.
    records = write_records(liar, values)
    if codec:
        other_form = bytes(COMPRESSORS[codec](records))
        records = liar.edited(rng.choice([compress(codec, records), other_form]))
    batch = write_batch(liar, records, len(values), attributes=codec)
    if rng.random() < 0.2:
        batch = liar.edited(batch)
    verdict = _verdict(batch, config, quickly=False)
    with suppress(WouldBlock):
        assert _verdict(batch, config, quickly=True) == verdict
    assert verdict == "accepted" or liar.lies or config is not _USUAL
    return verdict
