"""The routes that give a table topic's schema, and all of its rows as one file."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, ClassVar, Literal

import msgspec
from aiohttp import web

from headrace.connection.feed import ManifestRequest, Query, Snapshot
from headrace.errors import DataError
from headrace.pages import HEADERS
from headrace_broker.access.acls import Op, Resource
from headrace_broker.admin.records import READ_TABLE
from headrace_broker.clock import monotonic, new_id
from headrace_broker.errors import ApiError, SnapshotGone, warn_seldom
from headrace_broker.metadata.topics import Topic
from headrace_broker.net.connection_quotas import BufferKind
from headrace_broker.web.calls import HttpCall

_TYPES = {
    "arrow": "application/vnd.apache.arrow.stream",
    "parquet": "application/vnd.apache.parquet",
    "csv": "text/csv",
    "jsonl": "application/x-ndjson",
}


class _DownloadQuery(msgspec.Struct, forbid_unknown_fields=True):
    repeated: ClassVar = ("column",)
    format: Literal["arrow", "parquet", "csv", "jsonl"] = "arrow"
    column: list[str] = []
    snapshot: str | None = None


def _conversion() -> Any:
    """Import `conversion`, and so pyarrow, on first use. Call this off the event loop."""
    from headrace_broker.web import conversion

    return conversion


async def schema(call: HttpCall) -> web.StreamResponse:
    topic = call.topic(Op.READ, call.path["name"])
    messages, work = await call.feed.manifests.schemas(topic), call.node.storage.threads.work
    columns = await work(lambda: _conversion().columns_of(messages, topic.name)) if messages else []
    return await call.json({"columns": columns})


async def download(call: HttpCall) -> web.StreamResponse:
    """Stream a snapshot's tables as one file, holding the snapshot until the download ends."""
    topic, wanted = call.topic(Op.READ, call.path["name"]), call.query(_DownloadQuery)
    await call.wait_for(call.throttle.fetch)
    snapshots, token = call.feed.snapshots, new_id().hex
    if wanted.snapshot is not None and wanted.snapshot not in await snapshots.names(topic):
        raise SnapshotGone(f"{topic.name!r} has no snapshot {wanted.snapshot!r}")
    snapshot = await snapshots.open(topic, token, wanted.snapshot, None)
    response = web.StreamResponse(headers=HEADERS | {"Content-Type": _TYPES[wanted.format]})
    response.headers["Content-Disposition"] = f'attachment; filename="{topic.name}.{wanted.format}"'
    try:
        async with aclosing(_chunks(call, topic, wanted, snapshot, token)) as chunks:
            async for chunk in chunks:
                await call.stream(response, chunk)
                if limit := call.throttle.fetch:
                    await asyncio.sleep(limit.charge(len(chunk)))
    except (ApiError, DataError) as error:
        if not response.prepared:
            raise
        warn_seldom(f"a download of {topic.name!r} was cut short: {error}")
        call.state.abort()  # Abort, so that the client cannot take a partial file for a whole one.
    finally:
        with suppress(ApiError):
            await snapshots.release(topic.id, token)
    return response


async def _chunks(
    call: HttpCall, topic: Topic, wanted: _DownloadQuery, snapshot: Snapshot, token: str
) -> AsyncGenerator[bytes, None]:
    """Yield the converted file, renewing the hold four times per `stream_hold_time`."""
    feed, node = call.feed, call.node
    request = ManifestRequest(snapshot, Query())
    manifest = await feed.manifests.make(topic, request)
    work, renewed_at = node.storage.threads.work, monotonic()
    converter = await work(
        lambda: _conversion().Converter(manifest.schemas, topic.name, wanted.column, wanted.format)
    )
    for index, blocks in enumerate(manifest.partitions):
        for offset in memoryview(blocks.starts).cast("q"):
            if monotonic() - renewed_at > node.settings.stream_hold_time / 4000:
                await feed.snapshots.open(topic, token, wanted.snapshot, snapshot)
                renewed_at = monotonic()
            async with node.quotas.turns:
                [data] = await feed.leaders.ask(READ_TABLE, [(topic.id, index)], offset)
                step = partial(next, converter.add(data, offset), None)
                chunk = await work(step)
            while chunk is not None:
                call.caller.require(Op.READ, Resource.TOPIC, topic.name)
                call.state.hold(BufferKind.WORKING, converter.held_bytes)
                if chunk:
                    yield chunk
                chunk = await work(step)
    # Blocks are read by offset, and after a lossy election an offset can hold other rows. Making
    # the manifest again checks each partition's leader epochs against the snapshot's.
    await feed.manifests.make(topic, request)
    yield await work(converter.finish)
