"""Plans a spill round: the route of each channel's bytes, and slices of bounded size to write."""

from collections.abc import Iterable, Iterator

from headrace_broker.tiers.channel import MixChannel
from headrace_broker.tiers.device import PAGE_BYTES
from headrace_broker.tiers.spill import Route, SpillPiece
from headrace_broker.tuning import Tuning

SpillRange = tuple[MixChannel, Route, int, int]
"""A channel, a route, and the start and end positions of the bytes that take it."""


def to_make_durable(ends: dict[MixChannel, int], tuning: Tuning) -> list[SpillRange]:
    """Return the cheapest way to make each channel durable up to its position in `ends`."""
    ranges: list[SpillRange] = []
    for channel, end in ends.items():
        start = channel.durable_bytes
        if channel.sealed:
            ranges.append((channel, Route.FILE, channel.spilled_bytes, end))
            continue
        if end - start >= tuning.bulk_bytes:
            # A last, partial page would cost the file a second write, through the page cache, and
            # its next round a third. The journal's write is made in any case.
            start = end - end % PAGE_BYTES
            ranges.append((channel, Route.FILE, channel.spilled_bytes, start))
        if start < end:
            ranges.append((channel, Route.JOURNAL, start, end))
    return ranges


def slices(ranges: Iterable[SpillRange], slice_bytes: int) -> Iterator[list[SpillPiece]]:
    """Yield the ranges' bytes in order, split at block boundaries into slices.

    A slice may exceed `slice_bytes` by up to one block and a page. It never ends between two ranges
    of one channel, which may meet within a batch.
    """
    pieces: list[SpillPiece] = []
    room = slice_bytes
    for channel, route, position, end in ranges:
        if channel.dropped:
            continue
        parts: list[memoryview] = []
        for part in channel.unspilled(position, end):
            if room <= 0 and (parts or pieces[-1].channel is not channel):
                if parts:
                    pieces.append(SpillPiece(channel, route, position, parts, sum(map(len, parts))))
                    position = pieces[-1].end_position
                yield pieces
                pieces, parts, room = [], [], slice_bytes
            parts.append(part)
            room -= len(part)
        last = route is Route.FILE and channel.sealed and end == channel.size_bytes
        pieces.append(SpillPiece(channel, route, position, parts, end - position, last))
    if pieces:
        yield pieces
