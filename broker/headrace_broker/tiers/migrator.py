"""The migrator: decides when hot bytes go to disk, and frees their blocks once they are there.

A *round* takes all that has been appended so far. It is written in slices, so that blocks come free
and throttled producers go on while the rest is still on its way.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from time import monotonic

from headrace.units import MIB
from headrace_broker.tiers.backlog import Backlog
from headrace_broker.tiers.channel import MixChannel
from headrace_broker.tiers.pool import Backpressure
from headrace_broker.tiers.space import Space
from headrace_broker.tiers.spill import Piece
from headrace_broker.tiers.threads import Offload

log = logging.getLogger(__name__)

SLICE_BYTES = 32 * MIB
_TICK_S = 0.05
_RETRY_S = 0.5


class Migrator:
    def __init__(
        self,
        space: Space,
        offload: Offload,
        *,
        pool_bytes: int,
        max_unsynced_s: float | None,
        on_progress: Callable[[], None],
    ) -> None:
        self.backlog = Backlog(max_unsynced_s)
        self.failure: OSError | None = None
        """Why the disk refuses writes, while it does."""
        self.waits = 0
        """How often anything has waited to be durable."""
        self.on_failure: set[Callable[[], None]] = set()
        """Called at each write that the disk refuses."""
        self._space = space
        self._offload = offload
        self._on_progress = on_progress
        self._tick_s = min(_TICK_S, (max_unsynced_s or 1) / 10)
        self._slice_bytes = min(SLICE_BYTES, pool_bytes // 4)
        self._dirty: dict[MixChannel, None] = {}
        self._dirty_bytes = 0
        self._next_round: list[Callable[[], None]] = []
        self._has_work = asyncio.Event()
        self._urgent = asyncio.Event()

    def admit(self) -> None:
        if self.failure or not self.backlog.admits(monotonic()):
            raise Backpressure

    def appended(self, channel: MixChannel, size_bytes: int) -> None:
        self.backlog.add(size_bytes, monotonic())
        if not self._dirty:
            self._has_work.set()
        self._dirty[channel] = None
        self._dirty_bytes += size_bytes
        if self._dirty_bytes >= self._slice_bytes // 2:
            self._urgent.set()

    def hurry(self) -> None:
        """Start the next round without waiting for the tick."""
        if self._dirty:
            self._urgent.set()

    def when_durable(self, callback: Callable[[], None]) -> None:
        """Call back once all that is appended by now is durable. Callbacks keep their order."""
        self.waits += 1
        self._next_round.append(callback)
        self._has_work.set()
        self._urgent.set()

    async def run(self) -> None:
        while True:
            while self.backlog.room_bytes <= 0 and not self._has_work.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY_S):
                        await self._has_work.wait()
                await self.measure()
            await self._has_work.wait()
            if not self._urgent.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._tick_s):
                        await self._urgent.wait()
            await self.spill_round()

    async def measure(self) -> None:
        with suppress(OSError):
            self._note_room(await self._offload(self._space.measure))

    def _note_room(self, room_bytes: int) -> None:
        if room_bytes <= 0 < self.backlog.room_bytes:
            log.error("the disk is full (min_free_disk); refusing producers until there is room")
        elif self.backlog.room_bytes <= 0 < room_bytes:
            log.info("the disk has room again")
        self.backlog.room_bytes = room_bytes

    async def spill_round(self) -> None:
        """Make all that is appended by now durable. Rounds must not overlap."""
        self._has_work.clear()
        self._urgent.clear()
        callbacks, self._next_round = self._next_round, []
        slices = list(_slices(self._dirty, self._slice_bytes))
        unsynced_bytes, self._dirty, self._dirty_bytes = self._dirty_bytes, {}, 0
        self.backlog.begin_spill()
        for pieces in slices:
            elapsed_s = await self._write(pieces)
            for piece in pieces:
                piece.channel.mark_spilled(piece.position + piece.size_bytes)
            size_bytes = sum(piece.size_bytes for piece in pieces)
            unsynced_bytes -= size_bytes
            self.backlog.synced(size_bytes, elapsed_s=elapsed_s)
            self._on_progress()
        self.backlog.end_spill(dropped_bytes=unsynced_bytes)
        self._on_progress()
        for callback in callbacks:
            callback()

    async def _write(self, pieces: list[Piece]) -> float:
        """Write a slice, for as long as that takes: its bytes are safe in their blocks."""
        while True:
            started = monotonic()
            try:
                self._note_room(await self._offload(partial(self._space.spill, pieces)))
            except OSError as error:
                if self.failure is None:
                    log.error("cannot spill to disk (%s); refusing writes until it works", error)
                self.failure = error
                for callback in list(self.on_failure):
                    callback()
                await asyncio.sleep(_RETRY_S)
            else:
                if self.failure is not None:
                    log.info("spilling works again")
                self.failure = None
                return monotonic() - started


def _slices(channels: Iterable[MixChannel], slice_bytes: int) -> Iterator[list[Piece]]:
    """Cut the channels' unspilled bytes into slices, in order and at block boundaries."""
    pieces: list[Piece] = []
    room = slice_bytes
    for channel in channels:
        if channel.dropped:
            continue
        position = channel.spilled_bytes
        parts: list[memoryview] = []
        for part in channel.unspilled():
            if room <= 0:
                if parts:
                    pieces.append(Piece(channel, position, parts, sum(map(len, parts)), False))
                    position += pieces[-1].size_bytes
                yield pieces
                pieces, parts, room = [], [], slice_bytes
            parts.append(part)
            room -= len(part)
        pieces.append(Piece(channel, position, parts, sum(map(len, parts)), channel.sealed))
    if pieces:
        yield pieces
