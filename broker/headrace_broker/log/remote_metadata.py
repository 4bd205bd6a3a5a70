"""The `.remote` file beside a segment, which says that object storage has all of it.

    label  magic, version, and a CRC-32C of these
    body   MessagePack: the upload, the summary and the producers as of its end; and a CRC-32C

Unlike a sidecar, a receipt cannot be made again, so it is synced, and every later Headrace must
read it. It holds all that a start needs of the segment, so a start needs no sidecar or bucket.
"""

import struct
from pathlib import Path

import msgspec

from headrace_broker.errors import require_version
from headrace_broker.log.index import SegmentSummary
from headrace_broker.tiers.bucket import Upload
from headrace_broker.tiers.crc import CRC_BYTES, verify_crc, with_crc
from headrace_broker.tiers.device import Disk
from headrace_broker.tiers.layout import draft_path

VERSION = 1
"""The version also rises with any change to how producers are encoded."""
SUFFIX = ".remote"
_MAGIC = b"HRRM"
_LABEL = struct.Struct("<4sI")
LABEL_BYTES = _LABEL.size
BODY_AT = LABEL_BYTES + CRC_BYTES


class RemoteSegmentMetadata(msgspec.Struct, frozen=True):
    upload: Upload
    summary: SegmentSummary
    producers: bytes


def write(disk: Disk, segment: Path, receipt: RemoteSegmentMetadata) -> None:
    data = with_crc(_LABEL.pack(_MAGIC, VERSION)) + with_crc(msgspec.msgpack.encode(receipt))
    draft = draft_path(segment)
    try:
        disk.write(draft, 0, [memoryview(data)])
        disk.sync(draft)
        disk.rename(draft, segment.with_suffix(SUFFIX))
    finally:
        disk.remove(draft)
    disk.sync(segment.parent)


def read(disk: Disk, segment: Path) -> RemoteSegmentMetadata | None:
    """Raises `ValueError` if the receipt is damaged or misplaced, and `StartupError` if newer."""
    path = segment.with_suffix(SUFFIX)
    try:
        data = disk.read(path, 0, disk.size(path))
    except FileNotFoundError:
        return None
    if label := verify_crc(data, LABEL_BYTES):
        require_version(_LABEL.unpack(label)[1], VERSION, of=path)
        if body := verify_crc(data[BODY_AT:], max(len(data) - BODY_AT - CRC_BYTES, 0)):
            receipt = msgspec.msgpack.decode(body, type=RemoteSegmentMetadata)
            if receipt.upload.key.startswith(f"{segment.parent.name}/{segment.stem}-"):
                return receipt
    raise ValueError(f"{path} is damaged")


def remove(disk: Disk, segment: Path) -> None:
    disk.remove(segment.with_suffix(SUFFIX))
    disk.sync(segment.parent)
