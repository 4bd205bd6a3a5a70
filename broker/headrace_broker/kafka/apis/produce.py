"""Produce 3-11. This is the hot path: it needs no task unless it must wait.

Versions 0-2 are listed but not served, as in Kafka 4, because older librdkafka compresses only
for a broker that lists them.
"""

import asyncio
import struct
from collections.abc import Coroutine, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from headrace.formats.batch import HEADER_BYTES, read_header
from headrace.formats.varint import encode_unsigned
from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.cluster.topics import INTERNAL, require_external
from headrace_broker.errors import BadRecords, Code, Refused
from headrace_broker.kafka.produce_parser import FLEXIBLE_FROM, Parsed
from headrace_broker.log.partition import Partition
from headrace_broker.log.validation import Checked, check_batch
from headrace_broker.node import Node
from headrace_broker.tiers.channel import WouldBlock
from headrace_broker.tiers.pool import Backpressure

KEY = 0
LISTED_VERSIONS = range(12)
VERSIONS = range(3, 12)
_ZSTD_FROM = 7
_BATCHES_PER_TURN = 128
"""After this many of one request, other connections get a turn."""

_RESULT = struct.Struct(">ihqqq")
"""Partition, error code, base offset, append time, and from version 5 the log's start offset."""


class Unacknowledged(Exception):
    """A write with acks=0 failed. Closing the connection is the only way to say so."""


class Late(NamedTuple):
    """A response that had to wait."""

    body: bytes
    needs_sync: bool
    """A refusal alone must not wait for one: the disk may be why it was refused."""


def produce(
    node: Node, request: Parsed, version: int, caller: Caller | None
) -> bytes | Coroutine[Any, Any, Late]:
    """Return the response's body, which is empty if none is due.

    If some batch must wait or is refused, return a coroutine for the rest. It needs the frame to
    stay as it is, and raises `Unacknowledged`. There is no `caller` with auth off.
    """
    acks, items, ending = request
    parts: list[bytes] = []
    for lead, name, index, batch in items:
        checked = None
        try:
            if len(parts) == 2 * _BATCHES_PER_TURN:
                raise WouldBlock
            if caller:
                _require_rights(node, caller, name, batch)
            partition = _partition(node, name, index, acks)
            checked = check_batch(batch, partition.config, version >= _ZSTD_FROM, True)
            parts += (lead, _success(partition, partition.append(batch, checked), checked, version))
        except (Backpressure, WouldBlock, Refused):
            stored = (_partition(node, each[1], each[2], acks) for each in items[: len(parts) // 2])
            needs_sync = not all(each.config.acks_hot for each in stored)
            return _finish(node, request, version, caller, parts, checked, needs_sync)
    return b"".join(parts) + ending if acks else b""


async def _finish(
    node: Node,
    request: Parsed,
    version: int,
    caller: Caller | None,
    parts: list[bytes],
    checked: Checked | None,
    needs_sync: bool,
) -> Late:
    """`checked` is for the next item. Its batch may be stamped, so cannot be checked again."""
    acks, items, ending = request
    started, last_refusal = monotonic(), None
    for done, (lead, name, index, batch) in enumerate(items[len(parts) // 2 :], start=1):
        try:
            if caller:
                _require_rights(node, caller, name, batch)
            partition = _partition(node, name, index, acks)
            checked = checked or await _check(node, partition, batch, version)
            append = partial(partition.append, batch, checked)
            base_offset = await node.storage.with_room(append, since=started)
            result = _success(partition, base_offset, checked, version)
            needs_sync |= not partition.config.acks_hot
        except Refused as refusal:
            if (
                checked
                and refusal.code == Code.INVALID_TXN_STATE
                and node.transactions.has_fenced(checked[0].producer_id, checked[0].producer_epoch)
            ):
                refusal.code = Code.INVALID_PRODUCER_EPOCH
            result, last_refusal = _failure(index, refusal, version), refusal
        parts += (lead, result)
        checked = None
        if not done % _BATCHES_PER_TURN:
            await asyncio.sleep(0)
    if last_refusal and not acks:
        raise Unacknowledged(str(last_refusal))
    return Late(b"".join(parts) + ending if acks else b"", needs_sync)


async def _check(node: Node, partition: Partition, batch: memoryview, version: int) -> Checked:
    check = partial(check_batch, batch, partition.config, version >= _ZSTD_FROM)
    try:
        return check(True)
    except WouldBlock:
        return await node.storage.threads.work(partial(check, False))


def _require_rights(node: Node, caller: Caller, name: str, batch: memoryview) -> None:
    # By the batch's producer id: the request's transactional id is only what the client claims.
    header = read_header(batch) if len(batch) >= HEADER_BYTES else None
    if header and (id := node.transactions.id_of(header.producer_id)) is not None:
        caller.require(Op.WRITE, Resource.TRANSACTIONAL_ID, id)
    caller.require(Op.WRITE, Resource.TOPIC, name)


def _partition(node: Node, name: str, index: int, acks: int) -> Partition:
    if not -1 <= acks <= 1:
        raise Refused(Code.INVALID_REQUIRED_ACKS, f"acks must be 0, 1 or all, not {acks}")
    if name in INTERNAL:
        require_external(name)
    return node.topics.named(name).partition(index)


def _success(partition: Partition, base_offset: int, checked: Checked, version: int) -> bytes:
    append_time = checked[0].max_timestamp if partition.config.append_time else -1
    result = _RESULT.pack(partition.index, 0, base_offset, append_time, partition.start_offset)
    return result + _NO_ERRORS[version] if version >= 5 else result[:-8]


def _failure(index: int, refusal: Refused, version: int) -> bytes:
    result = _RESULT.pack(index, refusal.code, -1, -1, -1)
    indexes = refusal.indexes if isinstance(refusal, BadRecords) else ()
    return result + _errors(str(refusal)[:500], indexes, version) if version >= 5 else result[:-8]


def _errors(message: str | None, indexes: Sequence[int], version: int) -> bytes:
    """Encode the records that are at fault, each with no message of its own, and the message."""
    text = b"" if message is None else message.encode()
    size = -1 if message is None else len(text)
    # A null message and no tags in the flexible form, and a null message in the other.
    rest = b"\0\0" if version >= FLEXIBLE_FROM else b"\xff\xff"
    listed = b"".join(index.to_bytes(4) + rest for index in indexes)
    if version >= FLEXIBLE_FROM:
        return encode_unsigned(len(indexes) + 1) + listed + encode_unsigned(size + 1) + text + b"\0"
    return (
        len(indexes).to_bytes(4) + listed + struct.pack(">h", size) + text if version >= 8 else b""
    )


_NO_ERRORS = [_errors(None, (), version) for version in LISTED_VERSIONS]
