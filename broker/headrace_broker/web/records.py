"""The routes that write and read plain records, for those who have only HTTP."""

import random
from base64 import b64encode
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from headrace.formats.batch import Header, build_batch, read_whole_records, split_batches
from headrace.formats.partitioning import partition_for
from headrace.units import KIB, MIB
from headrace_broker.access.acls import Op, Resource
from headrace_broker.cluster.topics import require_external
from headrace_broker.errors import Code, Refused
from headrace_broker.feed.leaders import Led, Question
from headrace_broker.feed.service import Feed
from headrace_broker.log.aborts import Aborts
from headrace_broker.log.partition import Partition, now_ms
from headrace_broker.log.validation import check_batch
from headrace_broker.node import Node
from headrace_broker.web.calls import Call, Count
from headrace_broker.web.previews import preview

_LINES = ("application/x-ndjson", "application/jsonl")
_READ_BYTES = 256 * KIB
_MAX_PAGE_BYTES = 4 * MIB
_MAX_PREVIEWED_BYTES = 32 * MIB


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
    call.caller.require(Op.WRITE, Resource.TOPIC, name)
    require_external(name)
    if name not in node.topics.by_name and node.settings.auto_create_topics:
        call.caller.require_over_topic(Op.CREATE, name)
        await node.topics.on_first_use(name)
    topic, key = call.topic(Op.WRITE, name), None if wanted.key is None else wanted.key.encode()
    if len(call.body) > (max_bytes := int(topic.config["max.message.bytes"])):
        cause = f"the body has {len(call.body):,} bytes, and max.message.bytes is {max_bytes:,}"
        raise Refused(Code.MESSAGE_TOO_LARGE, cause)
    is_lines = call.request.content_type in _LINES
    if not (values := list(filter(None, call.body.splitlines())) if is_lines else [call.body]):
        raise Refused(Code.INVALID_REQUEST, "the body has no lines")
    if len(key or b"") * len(values) > max_bytes:
        raise Refused(Code.MESSAGE_TOO_LARGE, "with its key on every line, the batch is too large")
    if (index := wanted.partition) is None:
        count = len(topic.partitions)
        index = random.randrange(count) if key is None else partition_for(key, count)
    build = partial(build_batch, values, keys=[key] * len(values), timestamp=now_ms())
    batch = bytes(await node.storage.threads.work(build))
    [offset] = await call.feed.leaders.ask(_APPEND, [topic.part(index)], batch)
    return await call.json({"partition": index, "offset": offset, "count": len(values)})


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
            found = _records(shown, offset, is_whole)
            rest = islice(_within(found, room_bytes), wanted.limit - len(records))
            more: list[dict[str, Any]] = await node.storage.threads.work(partial(list, rest))
            records += more
            room_bytes -= max(size_bytes, sum(each["size_bytes"] for each in more))
            is_cut = more and (len(records) == wanted.limit or room_bytes <= 0)
            offset = records[-1]["offset"] + 1 if is_cut else after
    return [{"records": records, "next_offset": offset, "start_offset": start, "end_offset": end}]


async def _committed(
    partition: Partition, offset: int, end_offset: int
) -> tuple[list[tuple[Header, memoryview]], int, int]:
    aborts = Aborts(partition.aborted(offset, end_offset))
    batches = await partition.read(offset, max_bytes=_READ_BYTES, end_offset=end_offset)
    found = split_batches(memoryview(bytes(batches.data)))
    return [each for each in found if aborts.shows(each[0])], batches.end_offset, len(batches.data)


def _within(records: Iterator[dict[str, Any]], room_bytes: int) -> Iterator[dict[str, Any]]:
    for record in records:
        yield record
        if (room_bytes := room_bytes - record["size_bytes"]) <= 0:
            return


def _records(
    batches: list[tuple[Header, memoryview]], start_offset: int, is_whole: bool
) -> Iterator[dict[str, Any]]:
    show = _field if is_whole else lambda name, data: {name: preview(data)}
    for record in (record for batch in batches for record in read_whole_records(*batch)):
        if record.offset >= start_offset:
            parts = [record.key, record.value, *(part for each in record.headers for part in each)]
            yield {
                "offset": record.offset,
                "timestamp_ms": record.timestamp,
                "size_bytes": sum(len(part or b"") + 1 for part in parts) - 2,
                **show("key", record.key),
                **show("value", record.value),
                "headers": [
                    {"name": str(name, errors="replace"), **show("value", value)}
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
