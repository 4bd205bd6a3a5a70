"""The routes that produce and read plain records, for clients that have only HTTP."""

import random
from collections.abc import Iterable, Iterator
from functools import partial
from io import BytesIO
from time import perf_counter

import msgspec
from aiohttp import web

from headrace.records.batch import (
    build_batch,
    read_header,
)
from headrace.records.partitioning import partition_for
from headrace_broker.access.acls import Op, Resource
from headrace_broker.admin.decoded_previews import decode_previews
from headrace_broker.admin.records import APPEND, READ, PageRequest
from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError, Code
from headrace_broker.metadata.topic_admin import require_external
from headrace_broker.web.calls import Count, HttpCall

_LINES = ("application/x-ndjson", "application/jsonl")
_MIN_FRAMING_BYTES = 7
"""The least overhead that the batch format adds to each record."""


class _Destination(msgspec.Struct, forbid_unknown_fields=True):
    key: str | None = None
    partition: Count | None = None


async def produce(call: HttpCall) -> web.StreamResponse:
    """Append the body as one record, or as one per line if it is JSON Lines.

    A request's records form one batch, so they are stored together or not at all.
    """
    node, name, wanted = call.node, call.path["name"], call.query(_Destination)
    began = perf_counter()
    call.caller.require(Op.WRITE, Resource.TOPIC, name)
    require_external(name)
    if name not in node.topics.by_name and node.settings.auto_create_topics:
        await node.create_on_first_use(call.caller, call.host, name)
    topic, key = call.topic(Op.WRITE, name), None if wanted.key is None else wanted.key.encode()
    if len(call.body) > (max_bytes := int(topic.config["max.message.bytes"])):
        cause = f"the body has {len(call.body):,} bytes, and max.message.bytes is {max_bytes:,}"
        raise ApiError(Code.MESSAGE_TOO_LARGE, cause)
    await call.wait_for(call.throttle.produce, len(call.body))
    values = _lines(call.body) if call.request.content_type in _LINES else [call.body]
    async with node.quotas.turns:
        batch = await node.storage.threads.work(partial(_batch_of, values, key, max_bytes))
    if (index := wanted.partition) is None:
        count = len(topic.partitions)
        index = random.randrange(count) if key is None else partition_for(key, count)
    [offset] = await call.feed.leaders.ask(APPEND, [topic.part(index)], bytes(batch))
    node.meters.produce_s.add(perf_counter() - began, 1)
    answer = {"partition": index, "offset": offset, "count": read_header(batch).record_count}
    return await call.json(answer)


def _lines(body: bytes) -> Iterator[bytes]:
    return filter(None, (line.rstrip(b"\r\n") for line in BytesIO(body)))


def _batch_of(values: Iterable[bytes], key: bytes | None, max_bytes: int) -> memoryview:
    """Build a batch, or raise `ApiError` as soon as the values cannot fit in `max_bytes`.

    Stopping early matters, since short lines take many times their size in memory.
    """
    taken, room_bytes = [], max_bytes
    for value in values:
        taken.append(value)
        if (room_bytes := room_bytes - _MIN_FRAMING_BYTES - len(key or b"") - len(value)) < 0:
            cause = f"as records, the body is over max.message.bytes, which is {max_bytes:,}"
            raise ApiError(Code.MESSAGE_TOO_LARGE, cause)
    if not taken:
        raise ApiError(Code.INVALID_REQUEST, "the body has no lines")
    return build_batch(taken, keys=[key] * len(taken), timestamp=now_ms())


async def read(call: HttpCall) -> web.StreamResponse:
    topic, wanted = call.topic(Op.READ, call.path["name"]), call.query(PageRequest)
    await call.wait_for(limit := call.throttle.fetch)
    [page] = await call.feed.leaders.ask(READ, [topic.part(wanted.partition)], wanted)
    if wanted.values == "preview":
        await decode_previews(page["records"], call.caller, call.node.schemas, call.feed.sandbox)
    # Check again: the ACLs may have changed during the read.
    call.caller.require(Op.READ, Resource.TOPIC, topic.name)
    encoded = msgspec.json.encode(page)
    if limit:
        limit.charge(len(encoded))
    return await call.send([encoded], "application/json")
