"""Fetch 4-16. Fetch sessions are declined, so every answer lists every partition.

The response is encoded here rather than by kio, so that hot records reach the socket as views of
their blocks.
"""

import asyncio
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headrace.formats.batch import CODEC_BITS, split_batches
from headrace.formats.compression import Codec
from headrace.formats.varint import encode_unsigned
from headrace.units import MIB
from headrace_broker.cluster.node import Node
from headrace_broker.errors import Code, Refused
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.log.partition import Partition
from headrace_broker.tiers.channel import WouldBlock

MAX_RESPONSE_BYTES = 8 * MIB
"""Bounds the time spent on checksums, and what a reader that stalls can hold."""
_MAX_WAIT_S = 300.0
_FULL_FETCH_EPOCHS = (0, -1)


@dataclass(slots=True)
class _Slot:
    """One partition's part of the answer."""

    wanted: Any
    partition: Partition | None = None
    code: Code = Code.NONE
    records: bytes | memoryview = b""
    more: bool = False


async def handle(node: Node, request: Request) -> Body:
    body = request.body
    if getattr(body, "session_epoch", -1) not in _FULL_FETCH_EPOCHS:
        return _encode(request, Code.FETCH_SESSION_ID_NOT_FOUND, [])
    topics = [(topic, [_locate(node, topic, p) for p in topic.partitions]) for topic in body.topics]
    slots = [slot for _, of_topic in topics for slot in of_topic]
    loop = asyncio.get_running_loop()
    deadline = loop.time() + min(body.max_wait.total_seconds(), _MAX_WAIT_S)
    while True:
        size_bytes = await _fill(slots, min(body.max_bytes, MAX_RESPONSE_BYTES), request.version)
        enough = size_bytes >= body.min_bytes or any(slot.more or slot.code for slot in slots)
        if enough or not slots or loop.time() >= deadline:
            return _encode(request, Code.NONE, topics)
        await _next_append(slots, deadline)


def _locate(node: Node, topic: Any, wanted: Any) -> _Slot:
    try:
        named = hasattr(topic, "topic")
        found = node.topics.named(topic.topic) if named else node.topics.with_id(topic.topic_id)
        partition = found.partition(wanted.partition)
        partition.check_leader_epoch(getattr(wanted, "current_leader_epoch", -1))
    except Refused as refusal:
        return _Slot(wanted, code=refusal.code)
    return _Slot(wanted, partition)


async def _fill(slots: list[_Slot], max_bytes: int, version: int) -> int:
    """Read each slot's records, and return their size. Views are valid until the next await."""
    size_bytes = read_bytes = 0
    views: list[_Slot] = []
    for slot in slots:
        if (partition := slot.partition) is None:
            continue
        offset = slot.wanted.fetch_offset
        room = max(0, min(slot.wanted.partition_max_bytes, max_bytes - read_bytes))
        slot.records, slot.more = b"", offset < partition.high_watermark
        if size_bytes and not room:
            continue
        try:
            try:
                batches = partition.read_now(offset, max_bytes=room)
            except WouldBlock:
                while views:  # Their blocks may be recycled while the disk is read.
                    held = views.pop()
                    held.records = bytes(held.records)
                batches = await partition.read(offset, max_bytes=room)
            if version < 10:
                _refuse_zstd(batches.data)
        except Refused as refusal:
            slot.code = refusal.code
            continue
        read_bytes += len(batches.data)  # Even if it does not fit, so that the work is bounded.
        # Only the response's first batch may exceed the limits, so that a reader always advances.
        if len(batches.data) <= room or not size_bytes:
            slot.records, slot.more = batches.data, batches.end_offset < partition.high_watermark
            size_bytes += len(batches.data)
            if batches.source:
                views.append(slot)
    return size_bytes


def _refuse_zstd(data: memoryview) -> None:
    if any(header.attributes & CODEC_BITS == Codec.ZSTD for header, _ in split_batches(data)):
        raise Refused(Code.UNSUPPORTED_COMPRESSION_TYPE, "zstd needs Fetch version 10 or later")


async def _next_append(slots: list[_Slot], deadline: float) -> None:
    moved = asyncio.Event()
    partitions = [slot.partition for slot in slots if slot.partition]
    for partition in partitions:
        partition.watchers.add(moved.set)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await moved.wait()
    finally:
        for partition in partitions:
            partition.watchers.discard(moved.set)


def _encode(request: Request, code: Code, topics: list[tuple[Any, list[_Slot]]]) -> Body:
    version, flexible = request.version, request.flexible
    tags = b"\0" * flexible

    def length(value: int, width: int = 4) -> bytes:
        return encode_unsigned(value + 1) if flexible else value.to_bytes(width)

    no_aborted_or_replica = length(0) + b"\xff" * 4 * (version >= 11)
    offsets = struct.Struct(">qqq" if version >= 5 else ">qq")
    parts: Body = []
    pending = bytearray(4)  # The throttle time.
    if version >= 7:
        pending += struct.pack(">hi", code, 0)
    pending += length(len(topics))
    for topic, slots in topics:
        if version >= 13:
            pending += topic.topic_id.bytes if topic.topic_id else bytes(16)
        else:
            name = topic.topic.encode()
            pending += length(len(name), 2) + name
        pending += length(len(slots))
        for slot in slots:
            log = None if slot.code else slot.partition
            end, start = (log.high_watermark, log.start_offset) if log else (-1, -1)
            pending += struct.pack(">ih", slot.wanted.partition, slot.code)
            pending += offsets.pack(*(end, end, start)[: offsets.size // 8])
            pending += no_aborted_or_replica + length(len(slot.records))
            if slot.records:
                parts += (bytes(pending), slot.records)
                pending.clear()
            pending += tags
        pending += tags
    return [*parts, bytes(pending + tags)]


API = Api(1, range(4, 17), handle)
