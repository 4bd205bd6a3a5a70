"""Gathering the blocks that a trainer asked for: by lease where it can, and by copy otherwise."""

import os
from collections.abc import Sequence
from functools import partial

from headrace.formats import feed
from headrace.formats.batch import CODEC_BITS, HEADER_BYTES, read_records, split_batches
from headrace.formats.feed import INLINE, Answer, Place, Range, Read
from headrace.formats.kernel import list_records
from headrace.units import MIB
from headrace_broker.cluster.node import Node
from headrace_broker.errors import Code, Refused
from headrace_broker.log.segment import Batches

MAX_ANSWER_BYTES = 8 * MIB


class Delivery:
    """An answer in the making. Its descriptors are open until `close`."""

    def __init__(self) -> None:
        self.files: list[int] = []
        self.stored_bytes = 0
        self._places: list[Place] = []
        self._inline: list[bytes | memoryview] = []
        self._inline_bytes = 0
        self._error: str | None = None

    def close(self) -> None:
        while self.files:
            os.close(self.files.pop())

    def parts(self) -> list[bytes | memoryview]:
        return [feed.framed(Answer(self._places, self._error)), *self._inline]

    def fail(self, cause: str) -> None:
        if not self._places:  # Otherwise the good blocks go first, and the next read fails.
            self._error = cause

    def add_copies(self, values: Sequence[memoryview]) -> None:
        for value in values:
            self._places.append(Place(INLINE, self._inline_bytes, len(value)))
            self._inline += filter(None, (value, feed.padding(len(value))))
            self._inline_bytes += feed.padded(len(value))

    def add_lease(self, batches: Batches, wanted: range) -> bool:
        """Lease the hot block that holds `batches`, unless they cannot be used as they lie."""
        spans = _value_spans(batches.data, wanted) if batches.source else None
        if spans is None or batches.source is None:
            return False
        channel, position = batches.source
        if (lease := channel.lease(position)) is None:
            return False
        fd, start = lease
        self._places += [Place(len(self.files), start + at, size) for at, size in spans]
        self.files.append(fd)
        return True


async def deliver(node: Node, read: Read, delivery: Delivery, *, lease: bool) -> None:
    try:
        topic = node.topics.with_id(read.topic_id)
        for index, offset, end_offset in map(_unpack, read.ranges):
            partition = topic.partition(index)
            while offset < end_offset:
                room = MAX_ANSWER_BYTES - delivery.stored_bytes
                if room <= 0 or len(delivery.files) == feed.MAX_FILES:
                    return
                if offset >= partition.high_watermark:
                    raise Refused(Code.OFFSET_OUT_OF_RANGE, f"partition {index} ends at {offset}")
                batches = await partition.read(offset, max_bytes=room, end_offset=end_offset)
                wanted = range(offset, end_offset)
                if not (lease and delivery.add_lease(batches, wanted)):
                    data = memoryview(bytes(batches.data)) if batches.source else batches.data
                    copy = partial(_copy_values, data, wanted, read.columns)
                    delivery.add_copies(await node.storage.threads.work(copy))
                delivery.stored_bytes += len(batches.data)
                offset = batches.end_offset
    except Refused as refusal:
        delivery.fail(str(refusal))


def _unpack(wanted: Range) -> tuple[int, int, int]:
    return wanted.partition, wanted.start_offset, wanted.end_offset


def _value_spans(data: memoryview, wanted: range) -> list[tuple[int, int]] | None:
    """Return where the wanted values are in `data`, or None if any is compressed."""
    spans = []
    position = 0
    for header, batch in split_batches(data):
        if header.attributes & CODEC_BITS:
            return None
        spans += [
            (position + HEADER_BYTES + at, max(size_bytes, 0))
            for offset_delta, _, at, size_bytes in list_records(batch[HEADER_BYTES:])
            if header.base_offset + offset_delta in wanted
        ]
        position += len(batch)
    return spans


def _copy_values(data: memoryview, wanted: range, columns: list[str] | None) -> list[memoryview]:
    values = [
        record.value or memoryview(b"")
        for header, batch in split_batches(data)
        for record in read_records(header, batch)
        if record.offset in wanted
    ]
    if columns is None:
        return values
    # Here, so that a broker that never cuts a table never pays for pyarrow.
    from headrace_broker.feed.cutting import cut

    return [cut(value, columns) for value in values]
