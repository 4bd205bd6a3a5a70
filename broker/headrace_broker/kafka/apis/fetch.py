"""Fetch 4-16, for consumers only: followers use the protocol in `replication/`.

The connection's `FetchSession` says which partitions need reading, whether or not the client uses
fetch sessions (KIP-227).

The response is encoded here rather than by kio, so that records in the hot tier reach the socket as
views of their blocks. A block may be reused at any await, so a view is copied or read again if the
handler has to wait.
"""

import asyncio
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from uuid import UUID

from headrace.records.batch import CODEC_BITS, read_header, split_batches
from headrace.records.compression import Codec
from headrace.records.varint import encode_unsigned
from headrace.units import MIB
from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.fetch_parser import FLEXIBLE_FROM, Fetch, parse_fetch
from headrace_broker.kafka.fetch_session import NO_SESSION, CachedPartition, FetchSession
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.log.partition import Partition
from headrace_broker.log.segment import Batches
from headrace_broker.net.connection_quotas import BufferKind
from headrace_broker.node import Node
from headrace_broker.tiers.channel import WouldBlock

MAX_RESPONSE_BYTES = 8 * MIB
"""Bounds the time spent on checksums, and the memory that a stalled consumer can hold."""
_MAX_WAIT_S = 300.0
_HEAD = struct.Struct(">ihqqq")
_ABORTED = struct.Struct(">qq")


_Topics = Mapping[str | UUID, Collection[CachedPartition]]


async def handle(node: Node, request: Request) -> Body:
    fetch: Fetch = request.body
    session, loop = request.peer.fetch_session, asyncio.get_running_loop()
    if code := session.begin(fetch, request.version):
        return _encode(request.version, code, NO_SESSION, {})
    max_bytes = node.quotas.answer_bytes(min(fetch.max_bytes, MAX_RESPONSE_BYTES))
    deadline = loop.time() + min(fetch.max_wait_ms / 1000, _MAX_WAIT_S)
    enough, size_bytes = await _fill(node, request, max_bytes)
    while (
        not enough
        and size_bytes < min(fetch.min_bytes, max_bytes)
        and session.topics
        and loop.time() < deadline
    ):
        # Records that were read before the wait must be read again, since their views are stale.
        if not (await session.wait_for_change(deadline) or size_bytes):
            break
        enough, size_bytes = await _fill(node, request, max_bytes)
    topics = _update_heads(session, request.version)
    if not fetch.is_incremental:
        topics = {topic: cached.values() for topic, cached in session.topics.items()}
    session_id = session.id if session.may_stay else NO_SESSION
    body = _encode(request.version, Code.NONE, session_id, topics)
    session.end_request()
    return body


def _locate(node: Node, caller: Caller, cached: CachedPartition) -> Partition:
    """Return a partition that the caller may read, and watch it. Raises `ApiError`."""
    if (partition := cached.log) is None or partition.deleted:
        topic = cached.topic
        name = topic if isinstance(topic, str) else node.topics.with_id(topic).name
        caller.require(Op.READ, Resource.TOPIC, name)
        cached.watch(partition := node.topics.named(name).partition(cached.wanted[0]))
    return partition


async def _fill(node: Node, request: Request, max_bytes: int) -> tuple[bool, int]:
    """Read the pending partitions. Return whether to respond at once, and the bytes read.

    The records may be views, which are valid until the next await.
    """
    fetch, caller, size_bytes, read_bytes = request.body, request.caller, 0, 0
    views: list[CachedPartition] = []
    enough = False

    def before_waiting() -> None:
        while views:  # Copy the views, since their blocks may be reused while the disk is read.
            held = views.pop()
            held.records = bytes(held.records)
        request.peer.state.hold(BufferKind.WORKING, read_bytes + room)

    for cached in request.peer.fetch_session.to_read(caller, node.access.rules):
        _, leader_epoch, offset, partition_max_bytes = cached.wanted
        cached.has_changed, cached.code, cached.records, cached.aborted = False, Code.NONE, b"", ()
        try:
            partition = _locate(node, caller, cached)
            partition.check_leader_epoch(leader_epoch)
            partition.check_offset(offset)
            end_offset = (
                partition.last_stable_offset if fetch.read_committed else partition.high_watermark
            )
            cached.more = offset < end_offset
            room = max(0, min(partition_max_bytes, max_bytes - read_bytes))
            if not cached.more or (size_bytes and not room):
                enough |= cached.more
                continue
            batches = await _read(partition, offset, end_offset, room, before_waiting)
            if request.version < 10:
                _refuse_zstd(batches.data)
        except ApiError as refusal:
            cached.watch(None)
            cached.code, enough = refusal.code, True
            continue
        read_bytes += len(batches.data)  # Count even batches that do not fit, to bound the work.
        # Only the response's first batch may exceed the limits, so that a reader always advances.
        if batches.data and (len(batches.data) <= room or not size_bytes):
            cached.records, cached.more = batches.data, batches.end_offset < end_offset
            if fetch.read_committed:
                cached.aborted = partition.aborted(offset, batches.end_offset)
            size_bytes += len(batches.data)
            if batches.source:
                views.append(cached)
        # An empty read means that the records are on their way from object storage.
        enough |= cached.more and bool(batches.data)
    return enough, size_bytes


async def _read(
    partition: Partition,
    offset: int,
    end_offset: int,
    max_bytes: int,
    before_waiting: Callable[[], None],
) -> Batches:
    while True:
        try:
            batches = partition.read_now(offset, max_bytes=max_bytes, end_offset=end_offset)
        except WouldBlock:
            before_waiting()
            batches = await partition.read(offset, max_bytes=max_bytes, end_offset=end_offset)
        # Skip the empty batches that compaction leaves: some clients make no progress on a response
        # that has nothing else.
        first = read_header(batches.data) if batches.data else None
        if first is None or first.record_count or first.end_offset >= end_offset:
            return batches
        offset = first.end_offset


def _refuse_zstd(data: memoryview) -> None:
    if any(header.attributes & CODEC_BITS == Codec.ZSTD for header, _ in split_batches(data)):
        raise ApiError(Code.UNSUPPORTED_COMPRESSION_TYPE, "zstd needs Fetch version 10 or later")


def _update_heads(session: FetchSession, version: int) -> _Topics:
    """Encode the pending partitions' offsets, and return those that have anything new to report."""
    changed: defaultdict[str | UUID, list[CachedPartition]] = defaultdict(list)
    head_bytes = _HEAD.size if version >= 5 else _HEAD.size - 8  # Version 4 has no log start.
    for cached in session.pending:
        index, _, offset, _ = cached.wanted
        if log := cached.log:
            offsets = log.high_watermark, log.last_stable_offset, log.log_start_offset
            if cached.records:
                log.traffic.fetched.note(offset, len(cached.records))
        else:
            offsets = -1, -1, -1
        head = _HEAD.pack(index, cached.code, *offsets)[:head_bytes]
        if cached.records or cached.code or head != cached.head:
            cached.head = head
            changed[cached.topic].append(cached)
    return changed


def _encode(version: int, code: Code, session_id: int, topics: _Topics) -> Body:
    flexible = version >= FLEXIBLE_FROM
    tags, no_replica = b"\0" * flexible, b"\xff" * 4 * (version >= 11)

    def length(value: int, width: int = 4) -> bytes:
        return encode_unsigned(value + 1) if flexible else value.to_bytes(width)

    nothing = length(0) + no_replica + length(0) + tags
    parts: Body = []
    pending = bytearray(4)  # The throttle time.
    if version >= 7:
        pending += struct.pack(">hi", code, session_id)
    pending += length(len(topics))
    for topic, partitions in topics.items():
        name = topic.encode() if isinstance(topic, str) else b""
        pending += length(len(name), 2) + name if isinstance(topic, str) else topic.bytes
        pending += length(len(partitions))
        for cached in partitions:
            pending += cached.head
            if not cached.records:
                pending += nothing
                continue
            pending += length(len(cached.aborted))
            pending += b"".join(_ABORTED.pack(*each[:2]) + tags for each in cached.aborted)
            parts += (bytes(pending + no_replica + length(len(cached.records))), cached.records)
            pending = bytearray(tags)
        pending += tags
    return [*parts, bytes(pending + tags)]


API = Api(1, range(4, 17), handle, may_park=True, parse=parse_fetch)
