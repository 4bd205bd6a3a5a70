"""Produce 3-11. This is the hot path, which creates no task unless a batch must wait or fails.

`produce` appends batches synchronously for as long as it can, and hands the rest of the request to
the coroutine `_finish`.

Versions 0-2 are advertised but not served, as in Kafka 4, because older librdkafka compresses only
for a broker that advertises them. A request's timeout is ignored: a wait for followers ends when
they have the batch or leave the ISR.
"""

import asyncio
import struct
from collections.abc import Coroutine, Sequence
from functools import partial
from typing import Any, Final, NamedTuple

from headrace.records.batch import HEADER_BYTES, TRANSACTIONAL_BIT, Header, read_header
from headrace.records.varint import encode_unsigned
from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError, Code, InvalidRecords
from headrace_broker.kafka.messages import ClientSession
from headrace_broker.kafka.produce_parser import FLEXIBLE_FROM, Parsed
from headrace_broker.kafka.replies import PendingResponse, ReplicationWait, Reply
from headrace_broker.log.partition import Partition
from headrace_broker.log.validation import Checked, check_batch
from headrace_broker.metadata.internal_topics import ProducerIdAndEpoch
from headrace_broker.metadata.topic_admin import require_external
from headrace_broker.metadata.topics import INTERNAL
from headrace_broker.node import Node
from headrace_broker.tiers.channel import WouldBlock
from headrace_broker.tiers.pool import Backpressure

KEY: Final = 0
LISTED_VERSIONS: Final = range(12)
VERSIONS: Final = range(3, 12)
_ZSTD_FROM: Final = 7
_BATCHES_PER_TURN: Final = 128
"""After this many batches of one request, yield the event loop to other connections."""
_TRANSIENT_ERRORS: Final = (Code.NOT_LEADER_OR_FOLLOWER, Code.NOT_ENOUGH_REPLICAS)
"""Transient errors, after which the client sends the same batch again."""
_PIPELINED_S: Final = 10.0
"""How long after a batch is refused the batches that were pipelined behind it may still arrive."""

_RESULT: Final = struct.Struct(">ihqqq")
"""Partition, error code, base offset, append time, and from version 5 the log's start offset."""


class Unacknowledged(Exception):
    """The failure of a write with acks=0, which can be reported only by closing the connection."""


class DelayedResponse(NamedTuple):
    """The result of a request that had to be finished in a task."""

    body: Reply
    needs_sync: bool
    """Whether the response must wait for an fsync. A response with only errors must not, since a
    failing disk may be their cause."""


def produce(
    node: Node, request: Parsed, version: int, caller: Caller | None, peer: ClientSession
) -> Reply | Coroutine[Any, Any, DelayedResponse]:
    """Append a request's batches, and return the response's body, which is empty for acks=0.

    If a batch must wait or is refused, return a coroutine that finishes the request. The frame must
    stay intact until that coroutine ends, and the coroutine may raise `Unacknowledged`. `caller` is
    None when auth is off.
    """
    acks, items, ending = request
    parts: list[bytes] = []
    waits: list[ReplicationWait] = []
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
            if acks < 0 and partition.followers:
                waits += _waits(partition, parts)
        except (Backpressure, WouldBlock, ApiError):
            stored = (_partition(node, each[1], each[2], 1) for each in items[: len(parts) // 2])
            needs_sync = not all(each.acks_hot for each in stored)
            return _finish(node, request, version, caller, peer, parts, waits, checked, needs_sync)
    if waits:
        return PendingResponse([*parts, ending], waits)
    return b"".join(parts) + ending if acks else b""


async def _finish(
    node: Node,
    request: Parsed,
    version: int,
    caller: Caller | None,
    peer: ClientSession,
    parts: list[bytes],
    waits: list[ReplicationWait],
    checked: Checked | None,
    needs_sync: bool,
) -> DelayedResponse:
    """Append the batches that `produce` did not, waiting where needed, and build the response.

    `checked` is the validation result of the first such batch, if it has one. That batch may
    already have been modified in place, so it cannot be validated again.
    """
    acks, items, ending = request
    started, last_refusal, has_caught_up = monotonic(), None, False
    for done, (lead, name, index, batch) in enumerate(items[len(parts) // 2 :], start=1):
        try:
            if caller:
                _require_rights(node, caller, name, batch)
            if not has_caught_up and _find(node, name, index) is None:
                has_caught_up = True
                await node.cluster.catch_up()
            partition = _partition(node, name, index, acks)
            checked = checked or await _check(node, partition, batch, version)
            if checked[0].attributes & TRANSACTIONAL_BIT:
                await _verify_transaction(node, partition, checked[0])
                # Check again: this broker may only just have learnt the transactional id.
                if caller:
                    _require_rights(node, caller, name, batch)
            append = partial(partition.append, batch, checked)
            base_offset = await node.storage.with_room(append, since=started)
            parts += (lead, _success(partition, base_offset, checked, version))
            if acks < 0 and partition.followers:
                waits += _waits(partition, parts)
            needs_sync |= not partition.acks_hot
        except ApiError as refusal:
            if (
                checked
                and refusal.code == Code.INVALID_TXN_STATE
                and node.transactions.has_fenced(checked[0].producer_id, checked[0].producer_epoch)
            ):
                refusal.code = Code.INVALID_PRODUCER_EPOCH
            if refusal.code in _TRANSIENT_ERRORS:
                _expect_again(_find(node, name, index), batch)
                peer.refused_write_at = monotonic()
            elif refusal.code == Code.OUT_OF_ORDER_SEQUENCE_NUMBER and _may_follow_refusal(peer):
                refusal.code = Code.NOT_ENOUGH_REPLICAS
            parts += (lead, _failure(index, last_refusal := refusal, version))
        checked = None
        if not done % _BATCHES_PER_TURN:
            await asyncio.sleep(0)
    if last_refusal and not acks:
        raise Unacknowledged(str(last_refusal))
    if waits:
        return DelayedResponse(PendingResponse([*parts, ending], waits), needs_sync)
    return DelayedResponse(b"".join(parts) + ending if acks else b"", needs_sync)


def _waits(partition: Partition, parts: list[bytes]) -> list[ReplicationWait]:
    if (end_offset := partition.end_offset) <= partition.high_watermark:
        return []
    return [ReplicationWait(partition, end_offset, partition.leader_epoch, len(parts) - 1)]


async def _verify_transaction(node: Node, partition: Partition, header: Header) -> None:
    try:
        await node.transactions.leader.verify_transaction(
            partition, ProducerIdAndEpoch(header.producer_id, header.producer_epoch)
        )
    except ApiError as refusal:
        if refusal.code == Code.PRODUCER_FENCED:
            refusal.code = Code.INVALID_PRODUCER_EPOCH
        # As in Kafka, use an error that every client retries.
        elif refusal.code != Code.INVALID_TXN_STATE:
            refusal.code = Code.NOT_ENOUGH_REPLICAS
        raise


def _may_follow_refusal(peer: ClientSession) -> bool:
    """Say whether an out-of-order batch may be due to an earlier batch's transient error.

    Such a batch is given a retriable error. On OUT_OF_ORDER_SEQUENCE_NUMBER, librdkafka bumps its
    producer epoch and resends every unacknowledged batch with new sequence numbers, which would
    duplicate those that other partitions have already stored.
    """
    return peer.is_librdkafka and monotonic() - peer.refused_write_at < _PIPELINED_S


def _expect_again(partition: Partition | None, batch: memoryview) -> None:
    """Record a refused batch's sequence, so that a new producer's later batches cannot pass it."""
    header = read_header(batch) if len(batch) >= HEADER_BYTES else None
    if partition and header and min(header.producer_id, header.base_sequence) >= 0:
        partition.producers.expect(header)


def _find(node: Node, name: str, index: int) -> Partition | None:
    topic = node.topics.by_name.get(name)
    return node.topics.find((topic.id, index)) if topic and index >= 0 else None


async def _check(node: Node, partition: Partition, batch: memoryview, version: int) -> Checked:
    check = partial(check_batch, batch, partition.config, version >= _ZSTD_FROM)
    try:
        return check(True)
    except WouldBlock:
        return await node.storage.threads.work(partial(check, False))


def _require_rights(node: Node, caller: Caller, name: str, batch: memoryview) -> None:
    # Look the transactional id up by the batch's producer id, since the client could put any
    # transactional id in the request.
    header = read_header(batch) if len(batch) >= HEADER_BYTES else None
    if header and (id := node.transactions.id_of(header.producer_id)) is not None:
        caller.require(Op.WRITE, Resource.TRANSACTIONAL_ID, id)
    caller.require(Op.WRITE, Resource.TOPIC, name)


def _partition(node: Node, name: str, index: int, acks: int) -> Partition:
    if not -1 <= acks <= 1:
        raise ApiError(Code.INVALID_REQUIRED_ACKS, f"acks must be 0, 1 or all, not {acks}")
    if name in INTERNAL:
        require_external(name)
    partition = node.topics.named(name).partition(index)
    if partition.followers and acks < 0:
        partition.require_enough_replicas()
    return partition


def _success(partition: Partition, base_offset: int, checked: Checked, version: int) -> bytes:
    append_time = checked[0].max_timestamp if partition.config.append_time else -1
    result = _RESULT.pack(partition.index, 0, base_offset, append_time, partition.log_start_offset)
    return result + _NO_ERRORS[version] if version >= 5 else result[:-8]


def _failure(index: int, refusal: ApiError, version: int) -> bytes:
    result = _RESULT.pack(index, refusal.code, -1, -1, -1)
    indexes = refusal.indexes if isinstance(refusal, InvalidRecords) else ()
    return result + _errors(str(refusal)[:500], indexes, version) if version >= 5 else result[:-8]


def _errors(message: str | None, indexes: Sequence[int], version: int) -> bytes:
    """Encode `record_errors`, with no message for each record, and then `error_message`."""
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


_NO_ERRORS: Final = [_errors(None, (), version) for version in LISTED_VERSIONS]
