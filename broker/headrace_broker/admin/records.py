"""Appending and browsing a partition's records at its leader, for the HTTP routes."""

from base64 import b64encode
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal

import msgspec

from headrace.connection.feed import BlockRange
from headrace.decoding.framing import SCHEMA_ID_HEADER
from headrace.records.batch import (
    Header,
    WholeRecord,
    read_whole_records,
    split_batches,
)
from headrace.units import KIB, MIB, format_size
from headrace_broker.admin.decoded_previews import framing_of
from headrace_broker.admin.previews import BRIEF, View, preview
from headrace_broker.errors import ApiError, Code
from headrace_broker.feed.blocks import read_block
from headrace_broker.feed.service import Feed
from headrace_broker.log.aborts import Aborts
from headrace_broker.log.partition import Partition
from headrace_broker.log.validation import check_batch
from headrace_broker.metadata.leader_router import LeaderRpc, LedPartitions
from headrace_broker.node import Node

_READ_BYTES = 256 * KIB
_MAX_PAGE_BYTES = 4 * MIB
_MAX_PREVIEWED_BYTES = 32 * MIB
_PREVIEWED_NAME_BYTES = 256
_MAX_WHOLE_BYTES = 16 * MIB
"""The largest record that is returned in full, uncompressed. As JSON it can be six times this."""
_HEADER_COST_BYTES = 512
"""The approximate overhead of showing one record header, however short it is."""


class PageRequest(msgspec.Struct, forbid_unknown_fields=True):
    """The parameters that select a page of one partition's committed records."""

    partition: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0
    offset: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] = 0
    """The first offset to return. A negative one counts back from the last stable offset."""
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 100
    values: Literal["whole", "preview"] = "whole"


APPEND = LeaderRpc[bytes, int]("append", bytes, int)
READ = LeaderRpc[PageRequest, dict[str, Any]]("read-records", PageRequest, dict[str, Any])
OPEN = LeaderRpc[tuple[int, View], dict[str, Any]]("open-record", tuple[int, View], dict[str, Any])
"""Returns the committed record at an offset, with previews of its key and value in some view."""
READ_TABLE = LeaderRpc[int, bytes]("read-table", int, bytes)
"""Returns the batch that holds the table record at an offset."""


async def _append(node: Node, led: LedPartitions, data: bytes) -> list[int]:
    [(_, partition)], batch = led, memoryview(bytearray(data))
    checked = await node.storage.threads.work(
        partial(check_batch, batch, partition.config, True, False)
    )
    partition.require_enough_replicas()
    offset = await node.storage.with_room(partial(partition.append, batch, checked))
    await partition.replicated()
    if not partition.config.acks_hot:
        await node.storage.flush()
    return [offset]


async def _read(node: Node, led: LedPartitions, wanted: PageRequest) -> list[dict[str, Any]]:
    [(_, partition)] = led
    partition.require_caught_up()
    start, end = partition.log_start_offset, partition.last_stable_offset
    high_watermark = partition.high_watermark
    offset = min(max(wanted.offset + end * (wanted.offset < 0), start), end)
    is_whole, records = wanted.values == "whole", list[dict[str, Any]]()
    room_bytes = _MAX_PAGE_BYTES if is_whole else _MAX_PREVIEWED_BYTES
    async with node.quotas.turns:
        while offset < end and len(records) < wanted.limit and room_bytes > 0:
            shown, after, size_bytes = await _committed(partition, offset, end)
            if is_whole:  # The console's previews do not count as consumer traffic.
                partition.traffic.fetched.note(offset, size_bytes)
            found = islice(_records(shown, offset), wanted.limit - len(records))
            take = partial(_take, found, records, room_bytes, is_whole)
            cost_bytes, left_at = await node.storage.threads.work(take)
            room_bytes -= max(size_bytes, cost_bytes)
            if left_at is not None:
                offset = left_at
                break
            offset = records[-1]["offset"] + 1 if len(records) == wanted.limit else after
    bounds = {"start_offset": start, "end_offset": end, "high_watermark": high_watermark}
    return [{"records": records, "next_offset": offset, **bounds}]


async def _open(node: Node, led: LedPartitions, wanted: tuple[int, View]) -> list[dict[str, Any]]:
    partition, (offset, view) = led[0][1], wanted
    partition.require_caught_up()

    def show(batches: list[tuple[Header, memoryview]]) -> dict[str, Any]:
        record = next(_records(batches, offset), None)
        if record is None or record.offset != offset:
            cause = f"partition {partition.index} has no committed record at offset {offset}"
            raise ApiError(Code.OFFSET_OUT_OF_RANGE, cause)
        return _shown(record, view)

    async with node.quotas.turns:
        end_offset = min(offset + 1, partition.last_stable_offset)
        batches, _, _ = await _committed(partition, offset, end_offset)
        return [await node.storage.threads.work(partial(show, batches))]


async def _committed(
    partition: Partition, offset: int, end_offset: int
) -> tuple[list[tuple[Header, memoryview]], int, int]:
    """Read once. Return the committed batches, the next offset and the number of bytes read."""
    aborts = Aborts(partition.aborted(offset, end_offset))
    batches = await partition.read(offset, max_bytes=_READ_BYTES, end_offset=end_offset)
    found = split_batches(memoryview(bytes(batches.data)))
    return (
        [each for each in found if aborts.has_committed_records(each[0])],
        batches.end_offset,
        len(batches.data),
    )


def _records(batches: list[tuple[Header, memoryview]], start_offset: int) -> Iterator[WholeRecord]:
    records = (record for batch in batches for record in read_whole_records(*batch))
    return (record for record in records if record.offset >= start_offset)


def _take(
    records: Iterator[WholeRecord], page: list[dict[str, Any]], room_bytes: int, is_whole: bool
) -> tuple[int, int | None]:
    """Add records to a page. Return their cost in bytes, and the first offset left out, if any."""
    cost_bytes = 0
    for record in records:
        parts = [record.key, record.value, *(part for each in record.headers for part in each)]
        size_bytes = sum(len(part or b"") + 1 for part in parts) - 2
        is_too_large = is_whole and size_bytes > _MAX_WHOLE_BYTES
        if cost_bytes >= room_bytes or (is_too_large and page):
            return cost_bytes, record.offset
        if is_too_large:
            raise ApiError(
                Code.MESSAGE_TOO_LARGE,
                f"the record at offset {record.offset} is over {format_size(_MAX_WHOLE_BYTES)}; "
                "read it with a Kafka client, or with values=preview",
            )
        page.append(_shown(record, None if is_whole else BRIEF) | {"size_bytes": size_bytes})
        cost_bytes += size_bytes + _HEADER_COST_BYTES * len(record.headers)
    return cost_bytes, None


def _shown(record: WholeRecord, view: View | None) -> dict[str, Any]:
    """Describe a record with previews in a view or, with none, with its bytes as they are."""

    def show(name: str, data: memoryview | None, within: View | None) -> dict[str, Any]:
        return {name: preview(data, within)} if within else _field(name, data)

    name_bytes = _PREVIEWED_NAME_BYTES if view else None
    shown: dict[str, Any] = {
        "offset": record.offset,
        "timestamp_ms": record.timestamp,
        **show("key", record.key, view),
        **show("value", record.value, view),
        "headers": [
            {
                "name": str(name[:name_bytes], errors="replace"),
                **show("value", value, view and BRIEF),
            }
            for name, value in record.headers
        ],
    }
    if view:
        headers = {bytes(name[:_PREVIEWED_NAME_BYTES]): value for name, value in record.headers}
        shown["key"] |= framing_of(record.key, headers.get(b"__key_schema_id"))
        shown["value"] |= framing_of(record.value, headers.get(SCHEMA_ID_HEADER))
    return shown


def _field(name: str, data: memoryview | None) -> dict[str, Any]:
    try:
        return {name: None if data is None else str(data, "utf-8")}
    except UnicodeError:
        return {f"{name}_base64": b64encode(data or b"").decode()}


async def _read_table(led: LedPartitions, offset: int) -> list[bytes]:
    [(topic, partition)] = led
    batches = await read_block(topic, BlockRange(partition.index, offset, offset + 1))
    partition.traffic.fed.note(offset, len(batches.data))
    return [bytes(batches.data)]


def register_handlers(feed: Feed) -> None:
    feed.leaders.register_handler(APPEND, partial(_append, feed.node))
    feed.leaders.register_handler(READ, partial(_read, feed.node))
    feed.leaders.register_handler(OPEN, partial(_open, feed.node))
    feed.leaders.register_handler(READ_TABLE, _read_table)
