"""Fetch 4-16, for consumers only: followers use the protocol in `replication/`.

Fetch sessions (KIP-227) are declined, so every response lists every requested partition. Partitions
that had records but did not fit go first in the connection's next Fetch, so none starves whatever
order the client lists them in.

The response is encoded here rather than by kio, so that records in the hot tier reach the socket as
views of their blocks. A block may be reused at any await, so a view is copied or read again if the
handler has to wait.
"""

import asyncio
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from uuid import UUID

from headrace.records.batch import CODEC_BITS, read_header, split_batches
from headrace.records.compression import Codec
from headrace.records.varint import encode_unsigned
from headrace.units import MIB
from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.fetch_parser import FLEXIBLE_FROM, Fetch, Wanted, parse_fetch
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.log.aborts import Aborted
from headrace_broker.log.partition import Partition
from headrace_broker.log.segment import Batches
from headrace_broker.net.connection_quotas import BufferKind
from headrace_broker.node import Node
from headrace_broker.tiers.channel import WouldBlock

MAX_RESPONSE_BYTES = 8 * MIB
"""Bounds the time spent on checksums, and the memory that a stalled consumer can hold."""
_MAX_WAIT_S = 300.0
_FULL_FETCH_EPOCHS = (0, -1)
_HEAD = struct.Struct(">ihqqq")
_ABORTED = struct.Struct(">qq")


@dataclass(slots=True, eq=False)
class _PartitionFetch:
    """One partition's share of the request, and of the response."""

    index: int
    offset: int
    max_bytes: int
    partition: Partition | None = None
    code: Code = Code.NONE
    records: bytes | memoryview = b""
    aborted: Sequence[Aborted] = ()
    more: bool = False
    """Whether the partition has readable records beyond those in `records`."""


_Topics = list[tuple[str | UUID, list[_PartitionFetch]]]


async def handle(node: Node, request: Request) -> Body:
    fetch: Fetch = request.body
    if fetch.session_epoch not in _FULL_FETCH_EPOCHS:
        return _encode(request.version, Code.FETCH_SESSION_ID_NOT_FOUND, [])
    topics = [
        (topic, _locate(node, request.caller, topic, wanted)) for topic, wanted in fetch.topics
    ]
    slots = [slot for _, of_topic in topics for slot in of_topic]
    if starved := request.peer.starved:
        slots.sort(key=lambda slot: starved.get(id(slot.partition), len(starved)))
    loop, rules = asyncio.get_running_loop(), node.access.rules
    max_bytes = node.quotas.answer_bytes(min(fetch.max_bytes, MAX_RESPONSE_BYTES))
    fill = partial(_fill, slots, request, max_bytes)
    deadline = loop.time() + min(fetch.max_wait_ms / 1000, _MAX_WAIT_S)
    enough, size_bytes = await fill()
    while (
        not enough
        and size_bytes < min(fetch.min_bytes, max_bytes)
        and slots
        and loop.time() < deadline
    ):
        moved = await _next_append(slots, deadline)
        # The ACLs or users changed during the wait. Return no records, so that the client's next
        # Fetch is authorised afresh.
        if node.access.rules is not rules:
            for slot in slots:
                slot.records = b""
            break
        # Records that were read before the wait must be read again, since their views are stale.
        if not (moved or size_bytes):
            break
        enough, size_bytes = await fill()
    for slot in slots:
        if slot.records and slot.partition:
            slot.partition.traffic.fetched.note(slot.offset, len(slot.records))
    with_batches = (slot.partition for slot in slots if slot.more and not slot.records)
    request.peer.starved = {id(partition): turn for turn, partition in enumerate(with_batches)}
    return _encode(request.version, Code.NONE, topics)


def _locate(
    node: Node, caller: Caller, topic: str | UUID, wanted: list[Wanted]
) -> list[_PartitionFetch]:
    try:
        name = topic if isinstance(topic, str) else node.topics.with_id(topic).name
        caller.require(Op.READ, Resource.TOPIC, name)
        found = node.topics.named(name)
    except ApiError as refusal:
        return [_PartitionFetch(each[0], 0, 0, code=refusal.code) for each in wanted]
    slots = []
    for index, epoch, offset, max_bytes in wanted:
        try:
            partition = found.partition(index)
            if epoch != partition.leader_epoch:
                partition.check_leader_epoch(epoch)
            slots.append(_PartitionFetch(index, offset, max_bytes, partition))
        except ApiError as refusal:
            slots.append(_PartitionFetch(index, 0, 0, code=refusal.code))
    return slots


async def _fill(slots: list[_PartitionFetch], request: Request, max_bytes: int) -> tuple[bool, int]:
    """Read each partition's records. Return whether to respond at once, and the bytes read.

    The records may be views, which are valid until the next await.
    """
    fetch, size_bytes, read_bytes = request.body, 0, 0
    views: list[_PartitionFetch] = []
    enough = False

    def before_waiting() -> None:
        while views:  # Copy the views, since their blocks may be reused while the disk is read.
            held = views.pop()
            held.records = bytes(held.records)
        request.peer.state.hold(BufferKind.WORKING, read_bytes + room)

    for slot in slots:
        if (partition := slot.partition) is None:
            enough = True
            continue
        if (
            slot.offset == partition.high_watermark
            and partition.is_leader
            and not partition.deleted
        ):
            continue
        end_offset = (
            partition.last_stable_offset if fetch.read_committed else partition.high_watermark
        )
        room = max(0, min(slot.max_bytes, max_bytes - read_bytes))
        slot.records, slot.aborted, slot.more = b"", (), slot.offset < end_offset
        try:
            if size_bytes and not room:
                partition.check_offset(slot.offset)
                enough |= slot.more
                continue
            batches = await _read(partition, slot.offset, end_offset, room, before_waiting)
            if request.version < 10:
                _refuse_zstd(batches.data)
        except ApiError as refusal:
            slot.code, enough = refusal.code, True
            continue
        read_bytes += len(batches.data)  # Count even batches that do not fit, to bound the work.
        # Only the response's first batch may exceed the limits, so that a reader always advances.
        if batches.data and (len(batches.data) <= room or not size_bytes):
            slot.records, slot.more = batches.data, batches.end_offset < end_offset
            if fetch.read_committed:
                slot.aborted = partition.aborted(slot.offset, batches.end_offset)
            size_bytes += len(batches.data)
            if batches.source:
                views.append(slot)
        # An empty read means that the records are on their way from object storage.
        enough |= slot.more and bool(batches.data)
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


async def _next_append(slots: list[_PartitionFetch], deadline: float) -> bool:
    """Wait until one of the partitions changes. Return False if the deadline comes first."""
    loop = asyncio.get_running_loop()
    moved: asyncio.Future[bool] = loop.create_future()

    def wake(has_moved: bool = True) -> None:
        if not moved.done():
            moved.set_result(has_moved)

    watchers = [slot.partition.watchers for slot in slots if slot.partition]
    for each in watchers:
        each.add(wake)
    timer = loop.call_at(deadline, wake, False)
    try:
        return await moved
    finally:
        timer.cancel()
        for each in watchers:
            each.discard(wake)


def _encode(version: int, code: Code, topics: _Topics) -> Body:
    flexible = version >= FLEXIBLE_FROM
    tags, no_replica = b"\0" * flexible, b"\xff" * 4 * (version >= 11)

    def length(value: int, width: int = 4) -> bytes:
        return encode_unsigned(value + 1) if flexible else value.to_bytes(width)

    nothing = length(0) + no_replica + length(0) + tags
    head, head_bytes = _HEAD.pack, 30 if version >= 5 else 22
    parts: Body = []
    pending = bytearray(4)  # The throttle time.
    if version >= 7:
        pending += struct.pack(">hi", code, 0)
    pending += length(len(topics))
    for topic, slots in topics:
        name = topic.encode() if isinstance(topic, str) else b""
        pending += length(len(name), 2) + name if isinstance(topic, str) else topic.bytes
        pending += length(len(slots))
        for slot in slots:
            if (log := slot.partition) and not slot.code:
                fields = head(
                    slot.index, 0, log.high_watermark, log.last_stable_offset, log.log_start_offset
                )
            else:
                fields = head(slot.index, slot.code, -1, -1, -1)
            pending += fields[:head_bytes]
            if not slot.records:
                pending += nothing
                continue
            pending += length(len(slot.aborted))
            pending += b"".join(_ABORTED.pack(*each[:2]) + tags for each in slot.aborted)
            parts += (bytes(pending + no_replica + length(len(slot.records))), slot.records)
            pending = bytearray(tags)
        pending += tags
    return [*parts, bytes(pending + tags)]


API = Api(1, range(4, 17), handle, may_park=True, parse=parse_fetch)
