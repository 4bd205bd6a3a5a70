"""The migrator: the task that decides when hot bytes are written to disk.

A *round* makes the backlog's oldest appends durable, which is usually all of them: large amounts in
their segment files, and small ones in the journal. A round is written in slices, so that the
backlog, which paces producers, shrinks in small steps.

Bytes that are in the journal but not in their segment file are *uncopied*. They are copied between
rounds, which lets the pool reuse their blocks. Durability does not depend on that copy, so under
load it waits until the pool needs the blocks, the disk is nearly full, or the bytes are old: half
of the pool, or 512 MiB, has been written after them.

Invariants:
- Rounds never overlap, and durability callbacks run in the order in which they were registered.
- A write that the disk refuses is retried until it succeeds. No append is admitted meanwhile.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Final

from headrace.units import MIB
from headrace_broker.clock import current_clock
from headrace_broker.tiers.backlog import Backlog
from headrace_broker.tiers.channel import MixChannel
from headrace_broker.tiers.slices import SpillRange, slices, to_make_durable
from headrace_broker.tiers.space import Space, is_full
from headrace_broker.tiers.spill import Route, SpillPiece
from headrace_broker.tiers.threads import Offload
from headrace_broker.tuning import Tuning

log = logging.getLogger(__name__)

_MAX_SLICE_BYTES: Final = 32 * MIB
_MIN_SLICE_BYTES: Final = 4 * MIB
_SLICE_S: Final = 0.05
_MAX_UNCOPIED_BYTES: Final = 512 * MIB
"""The most uncopied bytes to allow, which bounds what recovery has to replay."""
_MANY_FILES: Final = 64
_MAX_COPY_DELAY_S: Final = 2.0
_LULL_S: Final = 0.25
_TICK_S: Final = 0.05


class Migrator:
    """The scheduler of spill rounds. It runs on the event loop, and does I/O through `offload`."""

    def __init__(
        self,
        space: Space,
        offload: Offload,
        tuning: Tuning,
        *,
        pool_bytes: int,
        max_unsynced_s: float | None,
        on_progress: Callable[[], None],
    ) -> None:
        self.backlog: Backlog[MixChannel] = Backlog(max_unsynced_s, pool_bytes)
        self.on_failure: set[Callable[[], None]] = set()
        """Callbacks that run each time the disk refuses a write."""
        self.is_disk_short = asyncio.Event()
        """Set while the disk has no room for producers."""
        self._is_reclaiming = False
        self._space = space
        self._tuning = tuning
        self._now = current_clock().monotonic
        self._offload = offload
        self._on_progress = on_progress
        self._tick_s = min(_TICK_S, (max_unsynced_s or 1) / 10)
        self._max_slice_bytes = min(_MAX_SLICE_BYTES, pool_bytes // 4)
        self._synced_bytes = 0
        """How many bytes this run has made durable."""
        self._uncopied: dict[MixChannel, int] = {}
        """By channel, oldest first, what `_synced_bytes` was before its first uncopied byte."""
        self._max_uncopied_bytes = min(_MAX_UNCOPIED_BYTES, pool_bytes // 2)
        self._copy_at = 0.0
        self._uncopied_since = 0.0
        self._needs_blocks = False
        self._seems_full = False
        """Whether the disk looks full while some bytes are uncopied.

        Before producers are refused, those bytes are copied and the disk is measured again, since a
        checkpoint can then free the journal's space.
        """
        self._after_copying: list[Callable[[], None]] = []
        self._has_work, self._urgent = self.backlog.has_work, self.backlog.is_urgent

    @property
    def unspilled_bytes(self) -> int:
        return self.backlog.size_bytes + self.backlog.uncopied_bytes

    @property
    def may_be_short(self) -> bool:
        """Whether the disk is full, or will be unless a checkpoint frees the journal's space."""
        return self.is_disk_short.is_set() or self._seems_full

    @property
    def _slice_bytes(self) -> int:
        timely_bytes = max(int(self.backlog.throttle.bytes_per_s * _SLICE_S), _MIN_SLICE_BYTES)
        return min(timely_bytes, self._max_slice_bytes)

    def hurry(self, *, needs_blocks: bool) -> None:
        """Start the next round at once. With `needs_blocks`, also copy journalled bytes."""
        self._needs_blocks |= needs_blocks and self.backlog.admits()
        if self._has_work.is_set() and (self.backlog.size_bytes or self._needs_blocks):
            self._urgent.set()

    def when_spilled(self, callback: Callable[[], None]) -> None:
        """As `Backlog.when_durable`, but also wait until the bytes are in their segment files."""
        self.backlog.when_durable(partial(self._after_copying.append, callback))

    async def run(self) -> None:
        while True:
            while self.backlog.room_bytes <= 0 and not self._has_work.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._tuning.spill_retry_s):
                        await self._has_work.wait()
                await self.measure()
            await self._has_work.wait()
            if not self._urgent.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._tick_s):
                        await self._urgent.wait()
            await self.spill_round()

    async def measure(self) -> None:
        """Measure the disk's free space, and stop or resume producers accordingly."""
        with suppress(OSError):
            room_bytes = await self._offload(self._space.measure)
            self._note_room(room_bytes, is_final=not self._uncopied)

    def _note_room(self, room_bytes: int, *, is_final: bool = False) -> None:
        self._seems_full = room_bytes <= 0 and not is_final
        if self._seems_full:
            return
        # Uncopied bytes will take room in their segment files. The journal then frees as much, so
        # they alone never make the disk count as full.
        if room_bytes > 0:
            room_bytes = max(room_bytes - self.backlog.uncopied_bytes, 1)
        self.backlog.room_bytes = float(room_bytes)
        if room_bytes <= 0:
            self.is_disk_short.set()
            if not self._is_reclaiming:
                self.refuse_producers()
        elif self.is_disk_short.is_set():
            if self.backlog.is_full:
                log.info("the disk has room again")
            self.backlog.is_full = False
            self.is_disk_short.clear()
            self._on_progress()

    @contextmanager
    def reclaiming(self) -> Iterator[None]:
        """Make producers wait on a full disk, rather than fail, while the caller frees space.

        The wait lasts until the caller calls `refuse_producers`, or the `with` block ends.
        """
        self._is_reclaiming = True
        try:
            yield
        finally:
            self._is_reclaiming = False
            self.refuse_producers()

    def refuse_producers(self) -> None:
        """If the disk is still full, fail producers' writes rather than keep them waiting."""
        if self.backlog.room_bytes <= 0 and not self.backlog.is_full:
            log.error("the disk is full (min_free_disk); refusing producers until there is room")
            self.backlog.is_full = True
            self._on_progress()

    async def spill_round(self) -> None:
        """Make the oldest round durable, then do any copying that is due. Never overlap calls."""
        if not self._uncopied:
            self._uncopied_since = self._now()
        await self._make_durable()
        if self._uncopied and self._is_copying_due():
            await self._copy()
        if self._seems_full:
            await self.measure()
        while self._after_copying:
            self._after_copying.pop(0)()
        if self._uncopied:
            self._has_work.set()
            if self._is_copying_due():
                self._urgent.set()
        else:
            self._needs_blocks, self._copy_at = False, self._now() + self._tick_s

    async def _make_durable(self) -> None:
        backlog = self.backlog
        round = backlog.begin_round()
        for pieces in list(slices(to_make_durable(round.ends, self._tuning), self._slice_bytes)):
            elapsed_s = await self._write(pieces)
            backlog.synced(sum(map(self._note_written, pieces)), elapsed_s=elapsed_s)
            self._on_progress()
        backlog.end_round()
        self._on_progress()
        for callback in round.callbacks:
            callback()

    @property
    def _has_old_uncopied(self) -> bool:
        oldest = next(iter(self._uncopied.values()), self._synced_bytes)
        return self._synced_bytes - oldest >= self._max_uncopied_bytes

    def _is_copying_due(self) -> bool:
        # Each file costs a sync however little is copied to it. So with many files, wait for a
        # pause in appends, or for up to `_MAX_COPY_DELAY_S` while more bytes accumulate.
        is_gathering = len(self._uncopied) >= _MANY_FILES and self._now() < min(
            self.backlog.appended_at + _LULL_S, self._uncopied_since + _MAX_COPY_DELAY_S
        )
        is_busy = is_gathering or self.backlog.size_bytes >= self._slice_bytes // 4
        return (
            bool(self._after_copying)
            or self._needs_blocks
            or self._seems_full
            or self._has_old_uncopied
            or self.backlog.uncopied_bytes >= self.backlog.room_bytes
            or (self._now() >= self._copy_at and not is_busy)
        )

    async def _copy(self) -> None:
        """Copy one slice to segment files, or more if all is needed or some bytes are old."""
        self._needs_blocks = False
        while self._uncopied:
            ranges: list[SpillRange] = []
            for channel in list(islice(self._uncopied, self._tuning.copies_per_slice)):
                if channel.dropped:
                    del self._uncopied[channel]
                    self.backlog.uncopied_bytes -= channel.durable_bytes - channel.spilled_bytes
                else:
                    ranges.append(
                        (channel, Route.COPY, channel.spilled_bytes, channel.durable_bytes)
                    )
            pieces = next(slices(ranges, self._slice_bytes), [])
            elapsed_s = await self._write(pieces)
            for piece in pieces:
                self._note_written(piece)
            if self.backlog.size_bytes >= self._slice_bytes:
                self.backlog.throttle.note_delay(elapsed_s)
            self._on_progress()
            if not (self._after_copying or self._seems_full or self._has_old_uncopied):
                return

    def _note_written(self, piece: SpillPiece) -> int:
        """Advance a channel's positions past a piece, and return how many bytes became durable."""
        channel, end = piece.channel, piece.end_position
        self.backlog.uncopied_bytes -= channel.durable_bytes - channel.spilled_bytes
        gained_bytes = max(end - channel.durable_bytes, 0)
        channel.durable_bytes += gained_bytes
        if piece.route is not Route.JOURNAL:
            channel.spilled_bytes = end
        if uncopied_bytes := channel.durable_bytes - channel.spilled_bytes:
            self._uncopied.setdefault(channel, self._synced_bytes)
        else:
            self._uncopied.pop(channel, None)
        self.backlog.uncopied_bytes += uncopied_bytes
        self._synced_bytes += gained_bytes
        return gained_bytes

    async def _write(self, pieces: list[SpillPiece]) -> float:
        """Write a slice, retrying until it succeeds, and return the last attempt's seconds.

        The bytes stay in their hot blocks meanwhile.
        """
        while True:
            started = self._now()
            try:
                self._note_room(await self._offload(partial(self._space.spill, pieces)))
            except OSError as error:
                if self.backlog.failure is None:
                    log.error("cannot spill to disk (%s); refusing writes until it works", error)
                self.backlog.failure = error
                if is_full(error):
                    self.is_disk_short.set()
                for callback in list(self.on_failure):
                    callback()
                await asyncio.sleep(self._tuning.spill_retry_s)
            else:
                if self.backlog.failure is not None:
                    log.info("spilling works again")
                self.backlog.failure = None
                return self._now() - started
