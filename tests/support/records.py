import time
from datetime import timedelta

import cramjam

from headrace.records.batch import (
    HEADER_BYTES,
    LENGTH_EXCLUDES,
    build_batch,
    read_header,
    read_records,
    rewrite_header,
    split_batches,
)
from headrace_bench.harness.wire import FETCH, LIST_OFFSETS, PRODUCE, WireConnection, produce_fields

YESTERDAY_MS = time.time_ns() // 1_000_000 - 86_400_000
COMPRESSORS = {
    1: cramjam.gzip.compress,
    2: cramjam.snappy.compress_raw,
    3: cramjam.lz4.compress,
    4: cramjam.zstd.compress,
}


def batch_of(*values, timestamp=None, **producer):
    return build_batch(values, timestamp=timestamp or time.time_ns() // 1_000_000, **producer)


def altered(batch, *, records=None, **fields):
    """Return a copy with other header fields or records, and a length and checksum to match."""
    records = batch[HEADER_BYTES:] if records is None else records
    copy = memoryview(bytearray(batch[:HEADER_BYTES]) + bytes(records))
    fields = {"length": len(copy) - LENGTH_EXCLUDES} | fields
    rewrite_header(copy, read_header(copy)._replace(**fields))
    return copy


def compressed(batch, codec):
    return altered(batch, records=COMPRESSORS[codec](bytes(batch[HEADER_BYTES:])), attributes=codec)


def produce(wire, topic, batch, *, partition=0, version=9, **fields):
    response = wire.call(PRODUCE, version, **produce_fields(topic, partition, batch) | fields)
    return response.responses[0].partition_responses[0]


def fetch_fields(topic, offsets, *, limit=1 << 20, wait_s=0, topic_id=None, **fields):
    partitions = [
        {"partition": index, "fetch_offset": offset, "partition_max_bytes": limit}
        for index, offset in offsets.items()
    ]
    return {
        "max_wait": timedelta(seconds=wait_s),
        "min_bytes": 1,
        "topics": [{"topic": topic, "topic_id": topic_id, "partitions": partitions}],
        "forgotten_topics_data": [],
    } | fields


def fetch(wire, topic, offset, *, version=12, **options):
    response = wire.call(FETCH, version, **fetch_fields(topic, {0: offset}, **options))
    return response.responses[0].partitions[0]


def list_offset(wire, topic, timestamp, *, version=7, isolation_level=0, **fields):
    partitions = [{"partition_index": 0, "timestamp": timestamp, **fields}]
    topics = [{"name": topic, "partitions": partitions}]
    response = wire.call(
        LIST_OFFSETS, version, replica_id=-1, isolation_level=isolation_level, topics=topics
    )
    return response.topics[0].partitions[0]


def values_in(data):
    batches = split_batches(memoryview(data))
    return [bytes(record.value) for pair in batches for record in read_records(*pair)]


def stored_values(broker, topic, partition=0):
    with WireConnection(broker.address) as wire:
        batches = wire.read_partition(topic, partition)
        return [value for _, batch in batches for value in values_in(batch)]
