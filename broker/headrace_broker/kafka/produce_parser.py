"""A zero-copy parser for Produce requests. kio would copy each batch, and takes far longer."""

import struct
from typing import Final

from headrace.records.varint import read_unsigned
from headrace_broker.kafka.bounds import MAX_ELEMENTS, BoundedReader, Malformed
from headrace_broker.kafka.messages import CLIENT_ID_AT

FLEXIBLE_FROM: Final = 9

_NO_TAGS: Final = bytes(3)
"""The three empty tag sections that end a one-batch request: partition, topic and request."""
_INT16: Final = struct.Struct(">h").unpack_from
_INT32: Final = struct.Struct(">i").unpack_from
_INDEX_AND_SIZE: Final = struct.Struct(">ii").unpack_from

Item = tuple[bytes, str, int, memoryview]
"""One batch: (the response's bytes that precede its result, topic, partition index, the batch)."""
Parsed = tuple[int, list[Item], bytes]
"""A request: (acks, items, the response's last bytes). A response repeats its request's counts and
topic names in the same encoding, so those bytes are copied from the request."""


class ProduceParser:
    """One connection's Produce parser.

    Most clients send one batch per request, and begin each request with the same bytes as the last.
    The parser caches that prefix, so the next request costs one comparison and two integers.
    """

    def __init__(self) -> None:
        self._version = -1
        self._prefix = b""
        """The prefix of the last one-batch request, from its client id up to its partition
        index."""
        self._parsed_prefix = (0, b"", "", b"")
        """The parsed prefix: (acks, the response's first bytes, topic, its last bytes)."""

    def parse(self, frame: memoryview, version: int) -> Parsed:
        """Parse a whole frame. The batches are views of it. Raises `Malformed`."""
        try:
            at = CLIENT_ID_AT + len(self._prefix)
            if version == self._version and frame[CLIENT_ID_AT:at].tobytes() == self._prefix:
                if version < FLEXIBLE_FROM:
                    index, size = _INDEX_AND_SIZE(frame, at)
                    batch = frame[at + 8 :]
                    whole = size == len(batch)
                else:
                    index = _INT32(frame, at)[0]
                    size, at = read_unsigned(frame, at + 4)
                    batch = frame[at:-3]
                    whole = size and frame[at + size - 1 :].tobytes() == _NO_TAGS
                if whole:
                    acks, lead, name, ending = self._parsed_prefix
                    return acks, [(lead, name, index, batch)], ending
            return self._parse_in_full(frame, version)
        except (IndexError, struct.error, UnicodeDecodeError):
            raise Malformed("a Produce request is cut short or garbled") from None

    def _parse_in_full(self, frame: memoryview, version: int) -> Parsed:
        flexible = version >= FLEXIBLE_FROM
        tags = BoundedReader(frame)  # One reader for all tag sections, so they share one limit.
        size, at = _length(frame, CLIENT_ID_AT, False, 2, nullable=True)
        at = _skip_tags(tags, at + size) if flexible else at + size
        size, at = _length(frame, at, flexible, 2, nullable=True)  # The transactional id.
        acks = _INT16(frame, at + size)[0]
        start = at + size + 6
        topics, at = _length(frame, start, flexible, 4)
        lead = bytearray(frame[start:at])
        items: list[Item] = []
        for _ in range(topics):
            start = at
            size, at = _length(frame, at, flexible, 2)
            name = str(frame[at : at + size], "utf-8")
            partitions, at = _length(frame, at + size, flexible, 4)
            if len(items) + partitions + topics > MAX_ELEMENTS:
                raise Malformed("a Produce request names too many partitions")
            lead += frame[start:at]
            prefix_end = at
            for _ in range(partitions):
                index = _INT32(frame, at)[0]
                size, at = _length(frame, at + 4, flexible, 4, nullable=True)
                items.append((bytes(lead), name, index, frame[at : at + size]))
                lead.clear()
                at = _skip_tags(tags, at + size) if flexible else at + size
            if flexible:
                at = _skip_tags(tags, at)
                lead += b"\0"
        if (_skip_tags(tags, at) if flexible else at) > len(frame):
            raise IndexError
        ending = bytes(lead) + bytes(4 + flexible)  # No throttling, and no tags.
        if topics == len(items) == 1:
            self._version, self._prefix = version, bytes(frame[CLIENT_ID_AT:prefix_end])
            self._parsed_prefix = (acks, items[0][0], name, ending)
        return acks, items, ending


def _length(
    frame: memoryview, at: int, flexible: bool, width: int, nullable: bool = False
) -> tuple[int, int]:
    """Return a length, with null as 0, and the position after it."""
    if flexible:
        size, at = read_unsigned(frame, at)
        size -= 1
    else:
        size = (_INT16 if width == 2 else _INT32)(frame, at)[0]
        at += width
    if size >= 0 and (width == 4 or size < 2**15):
        return size, at
    if size == -1 and nullable:
        return 0, at
    raise Malformed("a length is negative, or a string is too long")


def _skip_tags(cursor: BoundedReader, at: int) -> int:
    if not cursor.data[at]:
        return at + 1
    cursor.position = at
    cursor.skip_tags()
    return cursor.position
