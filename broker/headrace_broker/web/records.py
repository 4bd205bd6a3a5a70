"""The routes that write and read plain records, for those who have only HTTP."""

import random
from base64 import b64encode
from collections.abc import Iterable, Iterator
from functools import partial
from io import BytesIO
from itertools import islice
from time import perf_counter
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from headrace.formats.batch import (
    Header,
    WholeRecord,
    build_batch,
    read_header,
    read_whole_records,
    split_batches,
)
from headrace.formats.partitioning import partition_for
from headrace.units import KIB, MIB, format_size
from headrace_broker.access.acls import Op, Resource
from headrace_broker.clock import now_ms
from headrace_broker.cluster.topic_admin import require_external
from headrace_broker.errors import Code, Refused
from headrace_broker.feed.leaders import Led, Question
from headrace_broker.feed.service import Feed
from headrace_broker.log.aborts import Aborts
from headrace_broker.log.partition import Partition
from headrace_broker.log.validation import check_batch
from headrace_broker.node import Node
from headrace_broker.web.calls import Call, Count
from headrace_broker.web.previews import preview

_LINES = ("application/x-ndjson", "application/jsonl")
_READ_BYTES = 256 * KIB
_MAX_PAGE_BYTES = 4 * MIB
_MAX_PREVIEWED_BYTES = 32 * MIB
_PREVIEWED_NAME_BYTES = 256
_MAX_WHOLE_BYTES = 16 * MIB
"""Of one record. Compressed, it may have been far smaller, and as JSON it can be six times this."""
_HEADER_COST_BYTES = 512
"""About what it takes to show a header, however short it is."""
_MIN_FRAMING_BYTES = 7
"""What a batch adds to each record."""


class _Destination(msgspec.Struct, forbid_unknown_fields=True):
    key: str | None = None
    partition: Count | None = None


class _Wanted(msgspec.Struct, forbid_unknown_fields=True):
    partition: Count = 0
    offset: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] = 0
    """Below zero, it counts back from the end."""
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 100
    values: Literal["whole", "preview"] = "whole"


_APPEND = Question[bytes, int]("append", bytes, int)
_READ = Question[_Wanted, dict[str, Any]]("read-records", _Wanted, dict[str, Any])


async def produce(call: Call) -> web.StreamResponse:
    """All of a request's records are one batch, so they are stored together or not at all."""
    node, name, wanted = call.node, call.path["name"], call.query(_Destination)
    began = perf_counter()
    call.caller.require(Op.WRITE, Resource.TOPIC, name)
    require_external(name)
    if name not in node.topics.by_name and node.settings.auto_create_topics:
        call.caller.require_over_topic(Op.CREATE, name)
        await node.topic_admin.on_first_use(name)
    topic, key = call.topic(Op.WRITE, name), None if wanted.key is None else wanted.key.encode()
    if len(call.body) > (max_bytes := int(topic.config["max.message.bytes"])):
        cause = f"the body has {len(call.body):,} bytes, and max.message.bytes is {max_bytes:,}"
        raise Refused(Code.MESSAGE_TOO_LARGE, cause)
    values = _lines(call.body) if call.request.content_type in _LINES else [call.body]
    async with node.gate.turns:
        batch = await node.storage.threads.work(partial(_batch_of, values, key, max_bytes))
    if (index := wanted.partition) is None:
        count = len(topic.partitions)
        index = random.randrange(count) if key is None else partition_for(key, count)
    [offset] = await call.feed.leaders.ask(_APPEND, [topic.part(index)], bytes(batch))
    node.meters.produce_s.add(perf_counter() - began, 1)
    answer = {"partition": index, "offset": offset, "count": read_header(batch).record_count}
    return await call.json(answer)


def _lines(body: bytes) -> Iterator[bytes]:
    return filter(None, (line.rstrip(b"\r\n") for line in BytesIO(body)))


def _batch_of(values: Iterable[bytes], key: bytes | None, max_bytes: int) -> memoryview:
    """It stops as soon as they cannot fit, since short lines take many times their size."""
    taken, room_bytes = [], max_bytes
    for value in values:
        taken.append(value)
        if (room_bytes := room_bytes - _MIN_FRAMING_BYTES - len(key or b"") - len(value)) < 0:
            cause = f"as records, the body is over max.message.bytes, which is {max_bytes:,}"
            raise Refused(Code.MESSAGE_TOO_LARGE, cause)
    if not taken:
        raise Refused(Code.INVALID_REQUEST, "the body has no lines")
    return build_batch(taken, keys=[key] * len(taken), timestamp=now_ms())


async def _append(node: Node, led: Led, data: bytes) -> list[int]:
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


async def read(call: Call) -> web.StreamResponse:
    topic, wanted = call.topic(Op.READ, call.path["name"]), call.query(_Wanted)
    [page] = await call.feed.leaders.ask(_READ, [topic.part(wanted.partition)], wanted)
    call.caller.require(Op.READ, Resource.TOPIC, topic.name)  # It may have lost the right since.
    return await call.json(page)


async def _read(node: Node, led: Led, wanted: _Wanted) -> list[dict[str, Any]]:
    [(_, partition)] = led
    partition.require_caught_up()
    start, end = partition.start_offset, partition.stable_offset
    offset = min(max(wanted.offset + end * (wanted.offset < 0), start), end)
    is_whole, records = wanted.values == "whole", list[dict[str, Any]]()
    room_bytes = _MAX_PAGE_BYTES if is_whole else _MAX_PREVIEWED_BYTES
    async with node.gate.turns:
        while offset < end and len(records) < wanted.limit and room_bytes > 0:
            shown, after, size_bytes = await _committed(partition, offset, end)
            if is_whole:  # A look from the console is not a consumer's.
                partition.traffic.fetched.note(offset, size_bytes)
            found = islice(_records(shown, offset), wanted.limit - len(records))
            take = partial(_take, found, records, room_bytes, is_whole)
            cost_bytes, left_at = await node.storage.threads.work(take)
            room_bytes -= max(size_bytes, cost_bytes)
            if left_at is not None:
                offset = left_at
                break
            offset = records[-1]["offset"] + 1 if len(records) == wanted.limit else after
    return [{"records": records, "next_offset": offset, "start_offset": start, "end_offset": end}]


async def _committed(
    partition: Partition, offset: int, end_offset: int
) -> tuple[list[tuple[Header, memoryview]], int, int]:
    aborts = Aborts(partition.aborted(offset, end_offset))
    batches = await partition.read(offset, max_bytes=_READ_BYTES, end_offset=end_offset)
    found = split_batches(memoryview(bytes(batches.data)))
    return [each for each in found if aborts.shows(each[0])], batches.end_offset, len(batches.data)


def _records(batches: list[tuple[Header, memoryview]], start_offset: int) -> Iterator[WholeRecord]:
    records = (record for batch in batches for record in read_whole_records(*batch))
    return (record for record in records if record.offset >= start_offset)


def _take(
    records: Iterator[WholeRecord], page: list[dict[str, Any]], room_bytes: int, is_whole: bool
) -> tuple[int, int | None]:
    """Add records to a page. Return what they cost, and the offset of the first one left out."""
    cost_bytes = 0
    for record in records:
        parts = [record.key, record.value, *(part for each in record.headers for part in each)]
        size_bytes = sum(len(part or b"") + 1 for part in parts) - 2
        is_too_large = is_whole and size_bytes > _MAX_WHOLE_BYTES
        if cost_bytes >= room_bytes or (is_too_large and page):
            return cost_bytes, record.offset
        if is_too_large:
            raise Refused(
                Code.MESSAGE_TOO_LARGE,
                f"the record at offset {record.offset} is over {format_size(_MAX_WHOLE_BYTES)}; "
                "read it with a Kafka client, or with values=preview",
            )
        page.append(_shown(record, is_whole) | {"size_bytes": size_bytes})
        cost_bytes += size_bytes + _HEADER_COST_BYTES * len(record.headers)
    return cost_bytes, None


def _shown(record: WholeRecord, is_whole: bool) -> dict[str, Any]:
    show = _field if is_whole else lambda name, data: {name: preview(data)}
    name_bytes = None if is_whole else _PREVIEWED_NAME_BYTES
    return {
        "offset": record.offset,
        "timestamp_ms": record.timestamp,
        **show("key", record.key),
        **show("value", record.value),
        "headers": [
            {"name": str(name[:name_bytes], errors="replace"), **show("value", value)}
            for name, value in record.headers
        ],
    }


def _field(name: str, data: memoryview | None) -> dict[str, Any]:
    try:
        return {name: None if data is None else str(data, "utf-8")}
    except UnicodeError:
        return {f"{name}_base64": b64encode(data or b"").decode()}


def offer(feed: Feed) -> None:
    feed.leaders.offer(_APPEND, partial(_append, feed.node))
    feed.leaders.offer(_READ, partial(_read, feed.node))
