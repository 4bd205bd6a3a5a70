"""The record formats of `__consumer_offsets`. A key begins with its 16-bit type.

Offsets are in Kafka's own format (key version 1, value version 4), so that its tools and lag
monitors can read them. A group and each of its members have a record of a type that Kafka lacks,
`HR`, whose value is a version byte followed by msgpack.
"""

import struct
from typing import NamedTuple
from uuid import UUID

import msgspec

from headrace.records.varint import encode_unsigned, read_unsigned
from headrace_broker.errors import require_version
from headrace_broker.groups.offsets import Committed, Key
from headrace_broker.metadata.internal_topics import Record

VERSION = 1
_OFFSET, _GROUP = b"\0\1", b"HR"
_OFFSET_VERSION = 4
_POSITION = struct.Struct(">hqi")
_TOPIC_ID_TAG, _EXPIRY_TAG = b"\0\x10", b"\1\x08"
"""The headers of the value's two tagged fields: the tag, then the field's size."""


class OffsetRecord(NamedTuple):
    """A decoded offset commit. A value of None is a tombstone."""

    group_id: str
    key: Key
    value: Committed | None


class GroupRecord(NamedTuple):
    """A decoded record of a group or one of its members. A value of None is a tombstone."""

    group_id: str
    member_id: str
    """The member's id, or empty in the record of the group itself."""
    value: bytes | None


def offset_record(group_id: str, key: Key, value: Committed | None) -> Record:
    names = b"".join(len(text).to_bytes(2) + text for text in (group_id.encode(), key[0].encode()))
    return _OFFSET + names + key[1].to_bytes(4, signed=True), value and _encode_offset(value)


def _encode_offset(value: Committed) -> bytes:
    metadata, tags = value.metadata.encode(), [_TOPIC_ID_TAG + value.topic_id.bytes]
    if value.expire_ms >= 0:
        tags.append(_EXPIRY_TAG + value.expire_ms.to_bytes(8))
    position = _POSITION.pack(_OFFSET_VERSION, value.offset, value.leader_epoch)
    text = encode_unsigned(len(metadata) + 1) + metadata
    return b"".join([position, text, value.commit_ms.to_bytes(8), bytes([len(tags)]), *tags])


def group_record(group_id: str, member_id: str, value: bytes | None) -> Record:
    return _GROUP + msgspec.msgpack.encode([group_id, member_id]), value and bytes(
        [VERSION]
    ) + value


def decode(key: bytes, value: bytes | None, record_offset: int) -> OffsetRecord | GroupRecord:
    if key.startswith(_GROUP):
        require_version(value[0] if value else VERSION, VERSION, of="a group's record")
        group_id, member_id = msgspec.msgpack.decode(key[2:])
        return GroupRecord(group_id, member_id, value and value[1:])
    middle = 4 + int.from_bytes(key[2:4])
    partition = key[middle + 2 : -4].decode(), int.from_bytes(key[-4:], signed=True)
    committed = _decode_offset(value, record_offset) if value else None
    return OffsetRecord(key[4:middle].decode(), partition, committed)


def _decode_offset(value: bytes, record_offset: int) -> Committed:
    version, offset, leader_epoch = _POSITION.unpack_from(value)
    require_version(version, _OFFSET_VERSION, of="a committed offset")
    size, at = read_unsigned(memoryview(value), _POSITION.size)
    metadata, rest = value[at : at + size - 1].decode(), value[at + size - 1 :]
    commit_ms, topic_id = int.from_bytes(rest[:8]), UUID(bytes=rest[11:27])
    expire_ms = int.from_bytes(rest[29:37]) if rest[8] > 1 else -1
    return Committed(offset, leader_epoch, metadata, commit_ms, topic_id, expire_ms, record_offset)
