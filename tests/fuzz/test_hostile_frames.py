"""Requests and batches that once got past a check, or that press on a limit."""

import struct

import pytest

from headrace.checksum import crc32c
from headrace.records import kernel, kernel_twin
from headrace.records.compression import MAX_DECOMPRESSED_BYTES, Codec, compress
from headrace.records.varint import encode_unsigned
from headrace.units import GIB, MIB
from headrace_bench.harness.wire import FETCH, METADATA, PRODUCE, encode_request, produce_fields
from headrace_broker.errors import ApiError
from headrace_broker.kafka.apis.api_versions import SERVED
from headrace_broker.kafka.bounds import MAX_ELEMENTS, Malformed
from headrace_broker.kafka.messages import decode_request
from headrace_broker.kafka.produce_parser import ProduceParser
from headrace_broker.log.config import LogConfig
from headrace_broker.log.validation import check_batch
from tests.support.records import altered, batch_of, fetch_fields


def produce_request(version):
    return encode_request(PRODUCE, version, **produce_fields("topic", 0, b"batch"))[4:]


def decode(key, version, frame):
    return decode_request(memoryview(frame), SERVED[key], version, None)


@pytest.mark.parametrize(
    ("version", "old", "new"),
    [
        (7, b"\0\0\0\1\0\5topic", b"\xff\xff\xff\xff"),
        (7, b"\0\5topic", b"\xff\xff"),
        (7, b"\0\0\0\5batch", b"\xff\xff\xff\xfe"),
        (9, b"\6topic", encode_unsigned(2**15 + 1) + bytes(2**15)),
    ],
    ids=["null topics", "null name", "negative size", "long name"],
)
def test_a_produce_with_an_impossible_length_is_malformed(version, old, new):
    with pytest.raises(Malformed):
        ProduceParser().parse(memoryview(produce_request(version).replace(old, new)), version)


def test_a_produce_that_begins_like_the_last_must_still_end_well():
    parser, frame = ProduceParser(), produce_request(9)
    parser.parse(memoryview(frame), 9)
    with pytest.raises(Malformed):
        parser.parse(memoryview(frame[:-1] + b"\1"), 9)


def test_all_the_tags_of_a_produce_share_one_limit():
    tags = encode_unsigned(count := MAX_ELEMENTS // 2) + bytes(2 * count)
    assert ProduceParser().parse(memoryview(produce_request(9)[:-2] + tags * 2), 9)
    with pytest.raises(Malformed):
        ProduceParser().parse(memoryview(produce_request(9)[:-3] + tags * 3), 9)


@pytest.mark.parametrize("version", [7, 11, 12])
def test_a_fetch_that_is_cut_short_after_its_partitions_is_malformed(version):
    with pytest.raises(Malformed):
        decode(FETCH, version, encode_request(FETCH, version, **fetch_fields("t", {0: 0}))[4:-1])


@pytest.mark.parametrize(("key", "version", "lead"), [(METADATA, 1, 0), (FETCH, 4, 17)])
def test_an_array_is_limited_even_if_its_elements_are_all_there(key, version, lead):
    count = MAX_ELEMENTS + 1
    frame = struct.pack(f">hhih{lead}xi", key, version, 0, -1, count) + bytes(6 * count)
    with pytest.raises(Malformed, match="array is longer"):
        decode(key, version, frame)


@pytest.mark.parametrize("codec", [Codec.GZIP, Codec.SNAPPY, Codec.ZSTD], ids=lambda c: c.name)
def test_decompression_stops_at_its_limit(codec):
    once = compress(codec, bytes(MIB))
    more = once[16:] if codec == Codec.SNAPPY else once
    bomb = altered(
        batch_of(b""), records=once + more * (MAX_DECOMPRESSED_BYTES // MIB), attributes=codec
    )
    with pytest.raises(ApiError, match="decompress to more than 256"):
        check_batch(bomb, LogConfig(GIB, GIB, 1), True, False)


@pytest.mark.parametrize("module", [kernel, kernel_twin], ids=["kernel", "twin"])
def test_a_batch_whose_offsets_overflow_is_damaged(module):
    batch = altered(batch_of(b"a", b"b"), base_offset=(first := 2**63 - 2), leader_epoch=0)
    with pytest.raises(ValueError, match="damaged"):
        module.select_batches(batch, first, first, first + 1, MIB, 0, crc32c)
