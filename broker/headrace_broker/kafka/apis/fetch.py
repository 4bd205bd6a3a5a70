"""Fetch 4-16, for consumers only: followers use the protocol in `replication/`.

The connection's `FetchSession` says which partitions need reading, whether or not the client uses
fetch sessions (KIP-227). A client that names its rack is sent to an in-sync follower there, unless
the leader is there too (KIP-392).

The response is encoded here rather than by kio, so that records in the hot tier reach the socket as
views of their blocks. A block may be reused at any await, so a view is copied or read again if the
handler has to wait.
"""

import asyncio
import struct
from typing import Final
from uuid import UUID

from headrace.records.batch import CODEC_BITS, HEADER_BYTES, read_header, split_batches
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
from headrace_broker.tiers.slab import Slab

MAX_RESPONSE_BYTES: Final = 8 * MIB
"""Bounds the time spent on checksums, and the memory that a stalled consumer can hold."""
_MAX_WAIT_S: Final = 300.0
_ZSTD_FROM: Final = 10
_HEAD: Final = struct.Struct(">ihqqq")
_ABORTED: Final = struct.Struct(">qq")


_Topics = dict[str | UUID, list[CachedPartition]]


async def handle(node: Node, request: Request) -> Body:
    fetch: Fetch = request.body
    session, loop = request.peer.fetch_session, asyncio.get_running_loop()
    if code := session.begin(fetch, request.version):
        return _encode(request.version, code, NO_SESSION, {})
    max_bytes = request.throttle.response_bytes(min(fetch.max_bytes, MAX_RESPONSE_BYTES))
    max_bytes = node.quotas.answer_bytes(max_bytes)
    deadline = loop.time() + min(fetch.max_wait_ms / 1000, _MAX_WAIT_S)
    await (filling := _Filling(node, request, max_bytes)).run()
    while (
        not filling.is_enough
        and filling.size_bytes < min(fetch.min_bytes, max_bytes)
        and session.topics
        and loop.time() < deadline
    ):
        # Records that were read before the wait must be read again, since their views are stale.
        if not (await session.wait_for_change(deadline) or filling.size_bytes):
            break
        await (filling := _Filling(node, request, max_bytes)).run()
    topics = _update_heads(session, request.version)
    if not fetch.is_incremental:
        topics = {topic: list(cached.values()) for topic, cached in session.topics.items()}
    session_id = session.id if session.may_stay else NO_SESSION
    body = _encode(request.version, Code.NONE, session_id, topics)
    session.end_request()
    request.peer.slabs = filling.slabs
    if filling.has_waited:
        _read_ahead(session, max_bytes)
    return body


def _locate(node: Node, caller: Caller, cached: CachedPartition) -> Partition:
    """Return a partition that the caller may read, and watch it. Raises `ApiError`."""
    if (partition := cached.log) is None or partition.deleted:
        topic = cached.topic
        name = topic if isinstance(topic, str) else node.topics.with_id(topic).name
        caller.require(Op.READ, Resource.TOPIC, name)
        cached.watch(partition := node.topics.named(name).replica(cached.wanted[0]))
    return partition


def _read_replica(node: Node, partition: Partition, rack: str, offset: int) -> int:
    """Return the follower that a client in a rack should read from, or -1 for this broker.

    Raises `ApiError` if this broker is a follower that may not serve the client.
    """
    if not partition.is_leader:
        if not rack:
            raise partition.not_leader_error()
        node.cluster.check_follower_read(partition)
        return -1
    members = node.cluster.cache.members
    if (
        not partition.followers
        or offset > partition.high_watermark
        or members[node.id].rack == rack
    ):
        return -1
    readers = node.cluster.follower_readers((partition.topic_id, partition.index))
    near = [each for each in readers if members[each].rack == rack]
    return near[partition.index % len(near)] if near else -1


class _Filling:
    """One pass over a session's pending partitions, which reads their records into the session.

    The records may be views, which are valid until the next await.
    """

    def __init__(self, node: Node, request: Request, max_bytes: int) -> None:
        self.size_bytes = 0
        self.is_enough = False
        """Whether to respond at once, however few bytes there are."""
        self.has_waited = False
        """Whether some records were not in the hot tier."""
        self.slabs: list[Slab] = []
        """The slabs that the records are views of."""
        self._node = node
        self._request = request
        self._fetch: Fetch = request.body
        self._left_bytes = self._max_bytes = max_bytes
        self._with_views: list[CachedPartition] = []

    async def run(self) -> None:
        node, caller = self._node, self._request.caller
        for cached in self._request.peer.fetch_session.to_read(caller, node.access.rules):
            cached.has_changed, cached.code, cached.read_replica = False, Code.NONE, -1
            cached.clear_records()
            try:
                partition = _locate(node, caller, cached)
                _, leader_epoch, offset, max_bytes = cached.wanted
                partition.check_leader_epoch(leader_epoch)
                partition.check_offset(offset)
                if self._fetch.rack or not partition.is_leader:
                    cached.read_replica = _read_replica(node, partition, self._fetch.rack, offset)
                    if cached.read_replica >= 0:
                        self.is_enough = True
                        continue
                end_offset = self._readable_end(partition)
                cached.end_offset, cached.more = offset, offset < end_offset
                room = max(0, min(max_bytes, self._left_bytes))
                if not cached.more or (self.size_bytes and not room):
                    self.is_enough |= cached.more
                    continue
                batches = _read_now(partition, offset, end_offset, room)
                if batches is None:
                    batches = await self._read(partition, offset, end_offset, room)
                self._add(cached, partition, batches, end_offset, room)
            except ApiError as refusal:
                cached.watch(None)
                cached.code, self.is_enough = refusal.code, True

    def _readable_end(self, partition: Partition) -> int:
        if self._fetch.read_committed:
            return partition.last_stable_offset
        return partition.high_watermark

    async def _read(self, partition: Partition, offset: int, end_offset: int, room: int) -> Batches:
        """Read from whichever tier has the batches, and skip those that have no records."""
        self.has_waited = True
        while self._with_views:  # Copy the views, since their blocks may be reused meanwhile.
            cached = self._with_views.pop()
            cached.records = [b"".join(cached.records)]
        self.slabs.clear()
        held_bytes = self._max_bytes - self._left_bytes + room
        self._request.peer.state.hold(BufferKind.WORKING, held_bytes)
        while True:
            try:
                batches = partition.read_now(offset, max_bytes=room, end_offset=end_offset)
            except WouldBlock:
                batches = await partition.read(offset, max_bytes=room, end_offset=end_offset)
            if not _begins_empty(batches, end_offset):
                return batches
            offset = read_header(batches.data).end_offset

    def _add(
        self,
        cached: CachedPartition,
        partition: Partition,
        batches: Batches | None,
        end_offset: int,
        room: int,
    ) -> None:
        """Add batches to the response, with those that follow in later hot blocks and fit."""
        # An empty read means that the records are on their way from object storage.
        while batches is not None and (size_bytes := len(batches.data)):
            if self._request.version < _ZSTD_FROM:
                _refuse_zstd(batches.data)
            self._left_bytes -= size_bytes  # Count even batches that do not fit, to bound the work.
            # Only the response's first batch may exceed the limits, so that a reader advances.
            if size_bytes > room and self.size_bytes:
                self.is_enough = True
                break
            if batches.source:
                if not cached.records:
                    self._with_views.append(cached)
                self.slabs.append(batches.source[0].slab)
            cached.records.append(batches.data)
            cached.size_bytes += size_bytes
            cached.end_offset, cached.more = batches.end_offset, batches.end_offset < end_offset
            self.size_bytes += size_bytes
            room -= size_bytes
            if not (cached.more and batches.is_block_end):
                break
            batches = self._read_on(partition, cached.end_offset, end_offset, room)
        if cached.records:
            self.is_enough |= cached.more
            if self._fetch.read_committed:
                cached.aborted = partition.aborted(cached.wanted[2], cached.end_offset)

    def _read_on(
        self, partition: Partition, offset: int, end_offset: int, room: int
    ) -> Batches | None:
        """Read past a block's end. An error is left for the consumer's next request to meet."""
        if room <= 0 or self._request.version < _ZSTD_FROM:
            return None
        try:
            return _read_now(partition, offset, end_offset, room)
        except ApiError:
            return None


def _read_now(partition: Partition, offset: int, end_offset: int, room: int) -> Batches | None:
    """Return batches that are at hand and begin with a record, or else None."""
    try:
        batches = partition.read_now(offset, max_bytes=room, end_offset=end_offset)
    except WouldBlock:
        return None
    return None if _begins_empty(batches, end_offset) else batches


def _begins_empty(batches: Batches, end_offset: int) -> bool:
    """Say whether the first batch is one that compaction has emptied, and others follow it.

    Some clients make no progress on a response that has only such batches.
    """
    if not batches.data or batches.data[HEADER_BYTES - 1]:  # The record count's low byte.
        return False
    first = read_header(batches.data)
    return not first.record_count and first.end_offset < end_offset


def _read_ahead(session: FetchSession, max_bytes: int) -> None:
    """Start the disk reads that the next response will need, if the consumer goes on in order."""
    for cached in session.pending:
        if max_bytes <= 0:
            break
        if cached.more and cached.log:
            room = min(cached.wanted[3], max_bytes)
            cached.log.read_ahead(cached.end_offset, max_bytes=room)
            max_bytes -= room


def _refuse_zstd(data: memoryview) -> None:
    if any(header.attributes & CODEC_BITS == Codec.ZSTD for header, _ in split_batches(data)):
        raise ApiError(Code.UNSUPPORTED_COMPRESSION_TYPE, "zstd needs Fetch version 10 or later")


def _update_heads(session: FetchSession, version: int) -> _Topics:
    """Encode the pending partitions' offsets, and return those that have anything new to report."""
    changed: _Topics = {}
    head_bytes = _HEAD.size if version >= 5 else _HEAD.size - 8  # Version 4 has no log start.
    for cached in session.pending:
        index, _, offset, _ = cached.wanted
        if log := cached.log:
            offsets = log.high_watermark, log.last_stable_offset, log.log_start_offset
            if cached.records:
                log.traffic.fetched.note(offset, cached.size_bytes)
        else:
            offsets = -1, -1, -1
        head = _HEAD.pack(index, cached.code, *offsets)[:head_bytes]
        if cached.records or cached.code or head != cached.head or cached.read_replica >= 0:
            cached.head = head
            changed.setdefault(cached.topic, []).append(cached)
    return changed


def _encode(version: int, code: Code, session_id: int, topics: _Topics) -> Body:
    flexible = version >= FLEXIBLE_FROM
    tags, no_replica = b"\0" * flexible, b"\xff" * 4 * (version >= 11)
    no_aborts = _length(0, flexible) + no_replica
    no_records = _length(0, flexible) + tags
    nothing = no_aborts + no_records
    body: Body = []
    fields = [bytes(4)]  # The throttle time. All fields between two partitions' records are joined.
    if version >= 7:
        fields.append(struct.pack(">hi", code, session_id))
    fields.append(_length(len(topics), flexible))
    for topic, partitions in topics.items():
        name = topic.encode() if isinstance(topic, str) else b""
        fields.append(
            _length(len(name), flexible, 2) + name if isinstance(topic, str) else topic.bytes
        )
        fields.append(_length(len(partitions), flexible))
        for cached in partitions:
            fields.append(cached.head)
            if cached.read_replica >= 0:
                fields += (_length(0, flexible), cached.read_replica.to_bytes(4, "big"), no_records)
                continue
            if not cached.size_bytes:
                fields.append(nothing)
                continue
            if cached.aborted:
                fields.append(_length(len(cached.aborted), flexible))
                fields += [_ABORTED.pack(*each[:2]) + tags for each in cached.aborted]
            fields.append(no_replica if cached.aborted else no_aborts)
            fields.append(_length(cached.size_bytes, flexible))
            body.append(b"".join(fields))
            body += cached.records
            fields = [tags]
        fields.append(tags)
    body.append(b"".join(fields) + tags)
    return body


def _length(value: int, flexible: bool, width: int = 4) -> bytes:
    return encode_unsigned(value + 1) if flexible else value.to_bytes(width, "big")


API: Final = Api(1, range(4, 17), handle, may_park=True, parse=parse_fetch)
