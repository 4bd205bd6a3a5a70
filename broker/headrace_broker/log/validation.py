"""Validation of a produced batch before it is appended, like Kafka's `LogValidator`.

Validation also finds the batch's table records, for the index. A refused batch is never stored.
"""

import mmap
import threading
from collections.abc import Sequence
from time import time
from typing import Final, NamedTuple

from headrace.checksum import crc32c
from headrace.records import batch as batches
from headrace.records.batch import CODEC_BITS, HEADER_BYTES, LENGTH_EXCLUDES, Header, read_header
from headrace.records.compression import Codec, DoesNotFit, decompress, decompress_into
from headrace.records.kernel import check_records, is_plain_batch, list_keys, list_records
from headrace.records.table_record import read_statistics
from headrace.tables.outline import read_outline
from headrace.units import KIB, MIB
from headrace_broker.errors import ApiError, Code, InvalidRecords
from headrace_broker.log.config import NEVER, LogConfig
from headrace_broker.tiers.channel import WouldBlock

# Limits on the work that is done on the event loop. Each takes about a millisecond at worst.
_QUICK_BYTES: Final = 2 * MIB
_QUICK_COMPRESSED_BYTES: Final = 64 * KIB
_QUICK_TABLES: Final = 64
_QUICK_RECORDS: Final = 4096
_BROKER_ONLY_BITS: Final = batches.LOG_APPEND_TIME_BIT | batches.DELETE_HORIZON_BIT
_SCRATCH: Final = memoryview(bytearray(256 * KIB))


_THREADS: Final = threading.local()


class TableRecordInfo(NamedTuple):
    """The index's facts about a table record: a record whose value is an Arrow IPC stream."""

    offset_delta: int
    rows: int
    size_bytes: int
    schema_id: int
    statistics: bytes


Checked = tuple[Header, Sequence[TableRecordInfo]]
"""A validated batch's header, and its table records."""


def check_batch(batch: memoryview, config: LogConfig, zstd_allowed: bool, quickly: bool) -> Checked:
    """Validate one whole batch, and correct its timestamp fields in place as Kafka does.

    Raises `ApiError`. With `quickly`, it raises `WouldBlock` rather than take long, and the caller
    tries again in a thread. Only the event loop may pass `quickly`, which uses a shared buffer.
    """
    size_bytes = len(batch)
    if (
        config.allows_fast_validation
        and size_bytes <= _QUICK_BYTES
        and size_bytes <= config.max_message_bytes
        and is_plain_batch(batch, time() * 1000 + config.max_future_ms, crc32c)
    ):
        return read_header(batch), ()
    if size_bytes < HEADER_BYTES:
        raise ApiError(Code.INVALID_RECORD, "a request needs one whole record batch per partition")
    header = read_header(batch)
    _, length, _, magic, crc, attributes, last_delta, base_timestamp, newest, _, _, _, count = (
        header
    )
    if length + LENGTH_EXCLUDES != size_bytes or magic != batches.MAGIC:
        raise _misframed(header, size_bytes)
    if size_bytes > (max_bytes := config.max_message_bytes):
        raise ApiError(
            Code.MESSAGE_TOO_LARGE,
            f"the batch is {size_bytes} bytes, and the limit (max.message.bytes) is {max_bytes}",
        )
    if size_bytes > _QUICK_BYTES and quickly:
        raise WouldBlock
    if crc32c(batch[batches.CRC_COVERS_FROM :]) != crc:
        raise ApiError(Code.CORRUPT_MESSAGE, "the batch's checksum does not match its bytes")
    if header.base_offset or count != last_delta + 1 or count < 1:
        raise ApiError(Code.INVALID_RECORD, "a batch's offsets must run from 0 to its last record")
    if header.base_sequence < 0 <= header.producer_id:
        raise ApiError(Code.INVALID_RECORD, "a batch with a producer id needs a sequence number")
    records = batch[HEADER_BYTES:]
    try:
        if attributes:
            _check_attributes(header, zstd_allowed)
            records = _decompressed(attributes & CODEC_BITS, records, quickly)
        newest_delta, marked, keyless = check_records(records, count)
    except ValueError as error:
        raise ApiError(Code.INVALID_RECORD, str(error)) from None
    now_ms, latest = time() * 1000, base_timestamp + newest_delta
    if not config.allows_fast_validation:
        _check_rarer_rules(header, records, config, keyless, quickly)
    if config.append_time:
        header = _correct_timestamp(batch, header, int(now_ms), batches.LOG_APPEND_TIME_BIT)
    elif latest - now_ms > config.max_future_ms:
        raise ApiError(
            Code.INVALID_TIMESTAMP,
            f"a record's timestamp is more than {config.max_future_ms} ms ahead "
            "(message.timestamp.after.max.ms); it must be in milliseconds",
        )
    elif newest != latest or attributes & _BROKER_ONLY_BITS:
        header = _correct_timestamp(batch, header, latest, 0)
    if not marked:
        return header, ()
    if count > _QUICK_TABLES and quickly:
        raise WouldBlock
    return header, find_tables(records)


def _check_rarer_rules(
    header: Header, records: memoryview, config: LogConfig, keyless: int, quickly: bool
) -> None:
    lacks_keys = config.compact and keyless
    if not lacks_keys and (config.max_past_ms == NEVER or config.append_time):
        return
    if header.record_count > _QUICK_RECORDS and quickly:
        raise WouldBlock
    if lacks_keys:
        indexes = [index for index, _, key, *_ in list_keys(records) if key is None]
        cause = "the topic is compacted, so every record needs a key"
        raise InvalidRecords(Code.INVALID_RECORD, cause, indexes[:_QUICK_RECORDS])
    times = (header.base_timestamp + delta for _, delta, _, _ in list_records(records))
    if any(at != -1 and time() * 1000 - at > config.max_past_ms for at in times):
        raise ApiError(
            Code.INVALID_TIMESTAMP,
            f"a record is more than {config.max_past_ms} ms old (message.timestamp.before.max.ms)",
        )


def find_tables(records: memoryview) -> list[TableRecordInfo]:
    return [
        TableRecordInfo(
            offset_delta,
            outline.rows,
            size_bytes,
            crc32c(outline.schema),
            read_statistics(records, position + size_bytes),
        )
        for offset_delta, _, position, size_bytes in list_records(records)
        if size_bytes > 0 and (outline := read_outline(records[position : position + size_bytes]))
    ]


def _misframed(header: Header, size_bytes: int) -> ApiError:
    if header.size_bytes < HEADER_BYTES and header.magic == batches.MAGIC:
        return ApiError(Code.CORRUPT_MESSAGE, "the batch's length is less than its header's")
    if header.magic != batches.MAGIC:
        code = Code.INVALID_RECORD if header.magic in (0, 1) else Code.CORRUPT_MESSAGE
        return ApiError(code, f"the batch has format {header.magic}; only 2 is accepted")
    return ApiError(
        Code.INVALID_RECORD,
        f"the batch says that it has {header.size_bytes} bytes, but {size_bytes} were sent",
    )


def _check_attributes(header: Header, zstd_allowed: bool) -> None:
    attributes = header.attributes
    if attributes & batches.CONTROL_BIT:
        raise ApiError(Code.INVALID_RECORD, "clients may not write control batches")
    if attributes & batches.TRANSACTIONAL_BIT and header.producer_id < 0:
        raise ApiError(Code.INVALID_RECORD, "a transactional batch needs a producer id")
    if attributes & CODEC_BITS == Codec.ZSTD and not zstd_allowed:
        raise ApiError(Code.UNSUPPORTED_COMPRESSION_TYPE, "zstd needs Produce version 7 or later")


def _decompressed(codec: int, data: memoryview, quickly: bool) -> memoryview:
    if not codec:
        return data
    if not quickly:
        try:
            return decompress_into(codec, data, _threads_scratch())
        except DoesNotFit:
            return decompress(codec, data)
    if len(data) > _QUICK_COMPRESSED_BYTES:
        raise WouldBlock
    try:
        return decompress_into(codec, data, _SCRATCH)
    except DoesNotFit:
        raise WouldBlock from None


def _threads_scratch() -> memoryview:
    """Return this thread's decompression buffer. Fresh pages cost half as much again to fill."""
    space: memoryview | None = getattr(_THREADS, "space", None)
    if space is None:
        space = _THREADS.space = memoryview(mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE))
    return space


def _correct_timestamp(batch: memoryview, header: Header, timestamp: int, flag: int) -> Header:
    if timestamp < -(2**63):
        raise ApiError(Code.INVALID_TIMESTAMP, "a record's timestamp does not fit in 64 bits")
    attributes = header.attributes & ~_BROKER_ONLY_BITS | flag
    return batches.rewrite_header(
        batch, header._replace(attributes=attributes, max_timestamp=timestamp)
    )
