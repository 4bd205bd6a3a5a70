"""Produce 3-11. This is the hot path: it is parsed in place, and needs no task unless it must wait.

Versions 0-2 are listed but not served, as in Kafka 4, because older librdkafka compresses only
for a broker that lists them.
"""

import struct
from collections.abc import Coroutine
from functools import partial
from typing import Any

from headrace.formats.varint import encode_unsigned, read_unsigned
from headrace_broker.cluster.node import Node
from headrace_broker.errors import Code, Refused
from headrace_broker.kafka.bounds import MAX_ELEMENTS, Cursor, Malformed
from headrace_broker.kafka.messages import CLIENT_ID_AT
from headrace_broker.log.partition import Partition
from headrace_broker.log.validation import Checked, check_batch
from headrace_broker.tiers.channel import WouldBlock
from headrace_broker.tiers.pool import Backpressure

KEY = 0
LISTED_VERSIONS = range(12)
VERSIONS = range(3, 12)
_FLEXIBLE_FROM = 9
_ZSTD_FROM = 7

_INT16 = struct.Struct(">h").unpack_from
_INT32 = struct.Struct(">i").unpack_from
_RESULT = struct.Struct(">ihqqq")
"""Partition, error code, base offset, append time, and from version 5 the log's start offset."""

_Item = tuple[bytes, str, int, memoryview]
"""The response's bytes that lead up to this item, its topic, its partition and its batch."""


class Unacknowledged(Exception):
    """A write with acks=0 failed. Closing the connection is the only way to say so."""


def produce(node: Node, frame: memoryview, version: int) -> bytes | Coroutine[Any, Any, bytes]:
    """Return the response's body, which is empty if none is due.

    If some batch must wait, return a coroutine for the rest, which needs `frame` to stay as it is.
    Raises `Malformed` with nothing stored, or `Unacknowledged`.
    """
    try:
        acks, items, ending = _parse(frame, version >= _FLEXIBLE_FROM)
    except (IndexError, struct.error, UnicodeDecodeError):
        raise Malformed("a Produce request is cut short or garbled") from None
    parts: list[bytes] = []
    for done, (lead, name, index, batch) in enumerate(items):
        checked = None
        try:
            partition = _partition(node, name, index, acks)
            checked = check_batch(batch, partition.max_batch_bytes, version >= _ZSTD_FROM, True)
            result = _success(partition, partition.append(batch, checked), version)
        except Refused as refusal:
            result = _failure(index, refusal, version, acks)
        except (Backpressure, WouldBlock):
            return _finish(node, items[done:], checked, parts, ending, version, acks)
        parts += (lead, result)
    return b"".join(parts) + ending if acks else b""


async def _finish(
    node: Node,
    items: list[_Item],
    checked: Checked | None,
    parts: list[bytes],
    ending: bytes,
    version: int,
    acks: int,
) -> bytes:
    """`checked` is for the first item. Its batch may be stamped, so cannot be checked again."""
    for lead, name, index, batch in items:
        try:
            partition = _partition(node, name, index, acks)
            checked = checked or await _check(node, partition, batch, version)
            base_offset = await node.storage.with_room(partial(partition.append, batch, checked))
            result = _success(partition, base_offset, version)
        except Refused as refusal:
            result = _failure(index, refusal, version, acks)
        parts += (lead, result)
        checked = None
    return b"".join(parts) + ending if acks else b""


async def _check(node: Node, partition: Partition, batch: memoryview, version: int) -> Checked:
    check = partial(check_batch, batch, partition.max_batch_bytes, version >= _ZSTD_FROM)
    try:
        return check(True)
    except WouldBlock:
        return await node.storage.threads.work(partial(check, False))


def _partition(node: Node, name: str, index: int, acks: int) -> Partition:
    if not -1 <= acks <= 1:
        raise Refused(Code.INVALID_REQUIRED_ACKS, f"acks must be 0, 1 or all, not {acks}")
    return node.topics.named(name).partition(index)


def _parse(frame: memoryview, flexible: bool) -> tuple[int, list[_Item], bytes]:
    """Return acks, the items, and the response's last bytes.

    The response repeats the request's counts and names in the same encoding, so they are carried
    over as they are.
    """
    at = CLIENT_ID_AT + 2 + max(_INT16(frame, CLIENT_ID_AT)[0], 0)
    if flexible:
        at = _skip_tags(frame, at)
    size, at = _length(frame, at, flexible, 2)  # The transactional id.
    acks = _INT16(frame, at + size)[0]
    start = at + size + 6
    topics, at = _length(frame, start, flexible, 4)
    lead = bytes(frame[start:at])
    items: list[_Item] = []
    for _ in range(topics):
        start = at
        size, at = _length(frame, at, flexible, 2)
        name = str(frame[at : at + size], "utf-8")
        partitions, at = _length(frame, at + size, flexible, 4)
        if len(items) + partitions + topics > MAX_ELEMENTS:
            raise Malformed("a Produce request names too many partitions")
        lead += frame[start:at]
        for _ in range(partitions):
            index = _INT32(frame, at)[0]
            size, at = _length(frame, at + 4, flexible, 4)
            items.append((lead, name, index, frame[at : at + size]))
            lead = b""
            at = _skip_tags(frame, at + size) if flexible else at + size
        if flexible:
            at = _skip_tags(frame, at)
            lead += b"\0"
    if (_skip_tags(frame, at) if flexible else at) > len(frame):
        raise IndexError
    return acks, items, lead + (b"\0\0\0\0\0" if flexible else b"\0\0\0\0")


def _length(frame: memoryview, at: int, flexible: bool, width: int) -> tuple[int, int]:
    """Return a length, with null as 0, and the position after it."""
    if flexible:
        size, at = read_unsigned(frame, at)
        return size and size - 1, at
    size = (_INT16 if width == 2 else _INT32)(frame, at)[0]
    return max(size, 0), at + width


def _skip_tags(frame: memoryview, at: int) -> int:
    if not frame[at]:
        return at + 1
    cursor = Cursor(frame, at)
    cursor.skip_tags()
    return cursor.position


def _success(partition: Partition, base_offset: int, version: int) -> bytes:
    result = _RESULT.pack(partition.index, 0, base_offset, -1, partition.start_offset)
    return result + _NO_ERRORS[version] if version >= 5 else result[:-8]


def _failure(index: int, refusal: Refused, version: int, acks: int) -> bytes:
    if not acks:
        raise Unacknowledged(str(refusal))
    result = _RESULT.pack(index, refusal.code, -1, -1, -1)
    return result + _errors(str(refusal)[:500], version) if version >= 5 else result[:-8]


def _errors(message: str | None, version: int) -> bytes:
    """Encode an empty list of record errors, and the message."""
    text = b"" if message is None else message.encode()
    size = -1 if message is None else len(text)
    if version >= _FLEXIBLE_FROM:
        return b"\x01%b%b\0" % (encode_unsigned(size + 1), text)
    return struct.pack(">ih", 0, size) + text if version >= 8 else b""


_NO_ERRORS = [_errors(None, version) for version in LISTED_VERSIONS]
