"""The `.remote` file beside a segment, which records that object storage has all of the segment.

    label  magic, version, and a CRC-32C of these
    body   MessagePack: the upload, the summary and the producer state at its end; and a CRC-32C

Unlike an index file, this file cannot be rebuilt, so it is synced, and every later release must be
able to read it. It holds all that start-up needs of the segment, so start-up needs neither the
index file nor the bucket. Messages to the user call it the upload's "receipt".
"""

import struct
from pathlib import Path

import msgspec

from headrace_broker.errors import require_version
from headrace_broker.log.summary import SegmentSummary
from headrace_broker.tiers.bucket import Upload
from headrace_broker.tiers.crc import CRC_BYTES, verify_crc, with_crc
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.layout import draft_path

VERSION = 1
"""The format's version, which must also rise with any change to `ProducerStates.encode`."""
SUFFIX = ".remote"
_MAGIC = b"HRRM"
_LABEL = struct.Struct("<4sI")
LABEL_BYTES = _LABEL.size
BODY_AT = LABEL_BYTES + CRC_BYTES


class RemoteSegmentMetadata(msgspec.Struct, frozen=True):
    """An uploaded segment's location and summary, like Kafka's `RemoteLogSegmentMetadata`."""

    upload: Upload
    summary: SegmentSummary
    producers: bytes


def write(disk: Disk, segment: Path, metadata: RemoteSegmentMetadata) -> None:
    """Write a segment's `.remote` file, atomically and durably."""
    data = with_crc(_LABEL.pack(_MAGIC, VERSION)) + with_crc(msgspec.msgpack.encode(metadata))
    draft = draft_path(segment)
    try:
        disk.write(draft, 0, [memoryview(data)])
        disk.sync(draft)
        disk.rename(draft, segment.with_suffix(SUFFIX))
    finally:
        disk.remove(draft)
    disk.sync(segment.parent)


def read(disk: Disk, segment: Path) -> RemoteSegmentMetadata | None:
    """Return a segment's remote metadata, or None if it has none.

    Raises `ValueError` if the file is damaged or belongs to another segment, and `StartupError` if
    it is of a newer version.
    """
    path = segment.with_suffix(SUFFIX)
    try:
        data = disk.read(path, 0, disk.size(path))
    except FileNotFoundError:
        return None
    if label := verify_crc(data, LABEL_BYTES):
        require_version(_LABEL.unpack(label)[1], VERSION, of=path)
        if body := verify_crc(data[BODY_AT:], max(len(data) - BODY_AT - CRC_BYTES, 0)):
            metadata = msgspec.msgpack.decode(body, type=RemoteSegmentMetadata)
            if metadata.upload.key.startswith(f"{segment.parent.name}/{segment.stem}-"):
                return metadata
    raise ValueError(f"{path} is damaged")


def remove(disk: Disk, segment: Path) -> None:
    disk.remove(segment.with_suffix(SUFFIX))
    disk.sync(segment.parent)
