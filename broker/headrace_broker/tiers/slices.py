"""Splits a spill round into slices of bounded size, so that no one write delays others long."""

from collections.abc import Iterable, Iterator

from headrace_broker.tiers.channel import MixChannel
from headrace_broker.tiers.spill import Route, SpillPiece


def slices(
    work: Iterable[tuple[MixChannel, Route]], slice_bytes: int
) -> Iterator[list[SpillPiece]]:
    """Yield the channels' pending bytes in order, split at block boundaries into slices.

    Each channel's route decides which of its bytes are pending. A slice may exceed `slice_bytes` by
    up to one block.
    """
    pieces: list[SpillPiece] = []
    room = slice_bytes
    for channel, route in work:
        if channel.dropped:
            continue
        position = channel.durable_bytes if route is Route.JOURNAL else channel.spilled_bytes
        end = channel.durable_bytes if route is Route.COPY else channel.size_bytes
        parts: list[memoryview] = []
        for part in channel.unspilled(position, end):
            if room <= 0:
                if parts:
                    pieces.append(SpillPiece(channel, route, position, parts, sum(map(len, parts))))
                    position = pieces[-1].end_position
                yield pieces
                pieces, parts, room = [], [], slice_bytes
            parts.append(part)
            room -= len(part)
        last = channel.sealed and route is Route.FILE
        pieces.append(SpillPiece(channel, route, position, parts, end - position, last))
    if pieces:
        yield pieces
