"""The migrator: the task that decides when hot bytes are written to disk.

A *round* makes durable all that has been appended so far: large amounts in their segment files, and
small ones in the journal. A round is written in slices, so that throttled producers can resume
before it ends.

Bytes that are in the journal but not in their segment file are *uncopied*. They are copied between
rounds, which lets the pool reuse their blocks. Durability does not depend on that copy, so under
load it waits until the pool needs the blocks, the disk is nearly full, or too much is uncopied.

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

from headrace.units import MIB
from headrace_broker.clock import current_clock
from headrace_broker.tiers.backlog import Backlog
from headrace_broker.tiers.channel import MixChannel
from headrace_broker.tiers.pool import Backpressure
from headrace_broker.tiers.slices import slices
from headrace_broker.tiers.space import Space, is_full
from headrace_broker.tiers.spill import Route, SpillPiece, route_of
from headrace_broker.tiers.threads import Offload
from headrace_broker.tuning import Tuning

log = logging.getLogger(__name__)

SLICE_BYTES = 32 * MIB
_MAX_UNCOPIED_BYTES = 512 * MIB
"""The most uncopied bytes to allow, which bounds what recovery has to replay."""
_MANY_FILES = 64
_MAX_COPY_DELAY_S = 2.0
_LULL_S = 0.25
_TICK_S = 0.05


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
        self.backlog = Backlog(max_unsynced_s)
        self.failure: OSError | None = None
        """The error of the latest write to disk, or None if that write succeeded."""
        self.waits = 0
        """A count of `when_durable` calls. Callers compare it to see if an append needs a sync."""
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
        self._slice_bytes = min(SLICE_BYTES, pool_bytes // 4)
        self._urgent_bytes = self._slice_bytes // 2
        self._dirty: dict[MixChannel, None] = {}
        """The channels appended to since the last round began, as an ordered set."""
        self._dirty_bytes = 0
        self._uncopied: dict[MixChannel, int] = {}
        """By channel, how many bytes are in the journal and not in its file."""
        self._uncopied_bytes = 0
        self._max_uncopied_bytes = min(_MAX_UNCOPIED_BYTES, pool_bytes // 2)
        self._copy_at = 0.0
        self._uncopied_since = self._active_at = 0.0
        self._needs_blocks = False
        self._seems_full = False
        """Whether the disk looks full while some bytes are uncopied.

        Before producers are refused, those bytes are copied and the disk is measured again, since a
        checkpoint can then free the journal's space.
        """
        self._next_round: list[Callable[[], None]] = []
        self._after_copying: list[Callable[[], None]] = []
        self._has_work = asyncio.Event()
        self._urgent = asyncio.Event()

    @property
    def unspilled_bytes(self) -> int:
        return self.backlog.size_bytes + self._uncopied_bytes

    @property
    def may_be_short(self) -> bool:
        """Whether the disk is full, or will be unless a checkpoint frees the journal's space."""
        return self.is_disk_short.is_set() or self._seems_full

    def admit(self) -> None:
        """Raise `Backpressure` if the disk is refusing writes or too much is unsynced."""
        if self.failure or not self.backlog.admits(self._now()):
            raise Backpressure

    def admit_from_reserve(self, size_bytes: int) -> None:
        if self.failure or not self.backlog.spend_reserve(size_bytes, self._now()):
            raise Backpressure

    def appended(self, channel: MixChannel, size_bytes: int) -> None:
        if not self._dirty:
            self._active_at = self._now()
            self.backlog.begin_waiting(self._active_at)
            self._has_work.set()
        self._dirty[channel] = None
        self.backlog.size_bytes += size_bytes
        self._dirty_bytes += size_bytes
        if self._dirty_bytes >= self._urgent_bytes:
            self._urgent.set()

    def hurry(self, *, needs_blocks: bool) -> None:
        """Start the next round at once. With `needs_blocks`, also copy journalled bytes."""
        self._needs_blocks |= needs_blocks and self.backlog.admits(self._now())
        if self._dirty or (self._uncopied and self._needs_blocks):
            self._urgent.set()

    def when_durable(self, callback: Callable[[], None]) -> None:
        """Call back once all that is appended by now is durable. Callbacks keep their order."""
        self.waits += 1
        if not self._next_round:
            self._has_work.set()
            self._urgent.set()
        self._next_round.append(callback)

    def when_spilled(self, callback: Callable[[], None]) -> None:
        """As `when_durable`, but also wait until the bytes are in their segment files."""
        self.when_durable(partial(self._after_copying.append, callback))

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
            room_bytes = max(room_bytes - self._uncopied_bytes, 1)
        self.backlog.room_bytes = room_bytes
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
        """Make all appended bytes durable, then do any copying that is due. Never overlap calls."""
        self._has_work.clear()
        self._urgent.clear()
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
        callbacks, self._next_round = self._next_round, []
        routes = ((each, route_of(each, self._tuning)) for each in self._dirty)
        work = list(slices(routes, self._slice_bytes))
        unsynced_bytes, self._dirty, self._dirty_bytes = self._dirty_bytes, {}, 0
        self.backlog.begin_spill()
        for pieces in work:
            elapsed_s = await self._write(pieces)
            size_bytes = sum(map(self._note_written, pieces))
            unsynced_bytes -= size_bytes
            self.backlog.synced(size_bytes, elapsed_s=elapsed_s)
            self._on_progress()
        self.backlog.end_spill(dropped_bytes=unsynced_bytes)
        self._on_progress()
        for callback in callbacks:
            callback()

    def _is_copying_due(self) -> bool:
        # Each file costs a sync however little is copied to it. So with many files, wait for a
        # pause in appends, or for up to `_MAX_COPY_DELAY_S` while more bytes accumulate.
        is_gathering = len(self._uncopied) >= _MANY_FILES and self._now() < min(
            self._active_at + _LULL_S, self._uncopied_since + _MAX_COPY_DELAY_S
        )
        is_busy = is_gathering or self._dirty_bytes >= self._slice_bytes // 4
        return (
            bool(self._after_copying)
            or self._needs_blocks
            or self._seems_full
            or self._uncopied_bytes >= min(self._max_uncopied_bytes, self.backlog.room_bytes)
            or (self._now() >= self._copy_at and not is_busy)
        )

    async def _copy(self) -> None:
        """Copy one slice to segment files, or more if all is needed or too much is uncopied."""
        self._needs_blocks = False
        while self._uncopied:
            channels = list(islice(self._uncopied, self._tuning.copies_per_slice))
            for channel in (each for each in channels if each.dropped):
                self._uncopied_bytes -= self._uncopied.pop(channel)
            pieces = next(slices(((each, Route.COPY) for each in channels), self._slice_bytes), [])
            await self._write(pieces)
            for piece in pieces:
                self._note_written(piece)
            self._on_progress()
            needs_all = self._after_copying or self._seems_full
            if not needs_all and self._uncopied_bytes < self._max_uncopied_bytes:
                return

    def _note_written(self, piece: SpillPiece) -> int:
        """Advance a channel's positions past a piece, and return how many bytes became durable."""
        channel, end = piece.channel, piece.end_position
        gained_bytes = max(end - channel.durable_bytes, 0)
        channel.durable_bytes += gained_bytes
        if piece.route is not Route.JOURNAL:
            channel.mark_spilled(end)
        uncopied_bytes = channel.durable_bytes - channel.spilled_bytes
        self._uncopied_bytes += uncopied_bytes - self._uncopied.get(channel, 0)
        if uncopied_bytes:
            self._uncopied[channel] = uncopied_bytes
        else:
            self._uncopied.pop(channel, None)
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
                if self.failure is None:
                    log.error("cannot spill to disk (%s); refusing writes until it works", error)
                self.failure = error
                if is_full(error):
                    self.is_disk_short.set()
                for callback in list(self.on_failure):
                    callback()
                await asyncio.sleep(self._tuning.spill_retry_s)
            else:
                if self.failure is not None:
                    log.info("spilling works again")
                self.failure = None
                return self._now() - started
