"""Tracks a stream's position and epoch, in the main process and in DataLoader workers.

A *loop* is one `for batch in stream`. A loop *resumes* from the current position if a state has
been loaded since the last loop, or if the stream follows its topic. Any other loop starts an epoch
from the beginning: the one given to `set_epoch` or, if that has never been called, the first that
no loop has finished. A loop is finished once its last batch is delivered.

DataLoader workers take a rank's steps round-robin, each with its own copy of `EpochProgress`. All
the workers of one loop must choose the same epoch, although the first may finish before the last
has started. They do so through `SharedProgress`, without a lock, by these rules:

- The worker that has the epoch's last step advances `next_epoch`, and no other worker writes it.
- New workers use the `next_epoch` that the main process read before it started them.
- Persistent workers use `loop_epoch`. The worker that advanced `next_epoch` copies it there in
  `iter`, and all read it at their first `next`. A DataLoader waits for every worker in between.
"""

import os
from collections.abc import Callable
from ctypes import Structure, c_bool, c_int64
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from typing import Any
from weakref import WeakSet

from msgspec.structs import replace

from headrace import ranks
from headrace.errors import InvalidArgument
from headrace.stream.position import Position

_all: "WeakSet[EpochProgress]" = WeakSet()
NOT_CHOSEN = -1
_MAX_WORKERS = 256


class SharedProgress(Structure):
    """The fields that a stream shares with its DataLoader workers.

    There is no lock. This module's docstring says who writes the epoch fields, and when.
    """

    _fields_ = (
        ("chosen_epoch", c_int64),  # The last argument of `set_epoch`.
        ("next_epoch", c_int64),  # The first epoch that no loop has finished.
        ("loop_epoch", c_int64),  # The epoch of the loop that persistent workers are starting.
        ("loads", c_int64),  # How many states the main process has loaded, plus one.
        ("workers_moved", c_bool),  # Whether the main process's position is out of date.
        ("workers", c_int64),  # How many entries of `starts` are in use.
        ("starts", c_int64 * _MAX_WORKERS),  # Per worker id: `loads` at its last start.
    )


class WorkerLink:
    """The shared memory that connects a stream with its copies in DataLoader workers."""

    def __init__(self) -> None:
        self.shared: Any = RawValue(SharedProgress, NOT_CHOSEN, 0, 0, 1)

    def __getstate__(self) -> dict[str, Any]:
        # Share the memory only with a process that is being spawned. Any other pickled copy is an
        # independent stream.
        return {"shared": self.shared if get_spawning_popen() else bytes(self.shared)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.shared = state["shared"]
        if isinstance(self.shared, bytes):
            self.detach()

    def detach(self) -> None:
        """Switch to a private copy of the fields, which other processes do not see."""
        data, self.shared = bytes(self.shared), RawValue(SharedProgress)
        memoryview(self.shared).cast("B")[:] = data

    def claim_start(self, worker: int, workers: int) -> bool:
        """Record that a worker has started from the main process's position.

        Returns False if a worker with the same id has already done so since the last state was
        loaded.
        """
        shared, slot = self.shared, worker % _MAX_WORKERS
        shared.workers = min(workers, _MAX_WORKERS)
        first, shared.starts[slot] = shared.starts[slot] != shared.loads, shared.loads
        return bool(first)

    def have_started(self) -> bool:
        """Return whether every worker has started from the main process's position."""
        return set(self.shared.starts[: self.shared.workers]) == {self.shared.loads}


class EpochProgress:
    """One process's position in a stream, and the rules for where its next loop starts."""

    def __init__(
        self, position: Position, link: WorkerLink, count_steps: Callable[[Position], int] | None
    ) -> None:
        """`count_steps` returns the steps in a position's stage. It is None with `follow=True`."""
        self.position = position
        """The position after the last batch that this process delivered."""
        self.link = link
        self.ends_at_last_batch = False
        """Whether the trainer stops after an epoch's last batch, never exhausting the iterator."""
        self.counts_for_workers = False
        """Whether a loader calls `arrive` in the main process for each batch from its workers."""
        self._count_steps = count_steps
        self._has_loaded = False
        """Whether a state has been loaded that the next loop must resume from."""
        self._was_loaded = False
        """Whether the loop that a worker has opened starts from a loaded state."""
        self._loads_seen = 1
        self._is_inherited = False
        """Whether this is a worker that still has the position that it was started with."""
        self._epoch_for_workers = 0
        """`next_epoch` as the main process read it just before forking or pickling."""
        self._is_epoch_settled = True
        """False if a persistent worker must still read `loop_epoch`, at its first `next`."""
        self._raised_next_epoch = False
        _all.add(self)

    @property
    def follows(self) -> bool:
        return self._count_steps is None

    @property
    def is_behind_workers(self) -> bool:
        """Whether this is a main process that does not know how far its workers have come."""
        is_unseen = self.link.shared.workers_moved and not self.counts_for_workers
        return is_unseen and ranks.find_worker() is None

    @property
    def has_last_step(self) -> bool:
        """Whether `position` is after its epoch's last step."""
        return bool(self._count_steps and self.position.steps >= self._count_steps(self.position))

    @property
    def resumes(self) -> bool:
        """Whether the next loop continues from `position`, rather than starting an epoch."""
        return self.follows or (self._has_loaded and not self.is_behind_workers)

    @property
    def epoch(self) -> int:
        return self._fresh_epoch() if self.is_behind_workers else self.position.epoch

    def _fresh_epoch(self, automatic: int | None = None) -> int:
        """Return the epoch for a loop that does not resume. `set_epoch` overrides the count."""
        shared = self.link.shared
        if shared.chosen_epoch != NOT_CHOSEN:
            return int(shared.chosen_epoch)
        return int(shared.next_epoch if automatic is None else automatic)

    def _start_of(self, epoch: int) -> Position:
        """Return this process's first position in an epoch. Worker N starts at step N."""
        worker, _ = ranks.find_worker() or (0, 1)
        return replace(self.position, epoch=epoch, steps=worker, stages=())

    def next_start(self) -> Position:
        """Return where a loop would start now."""
        return self.position if self.resumes else self._start_of(self._fresh_epoch())

    def set_epoch(self, epoch: int) -> None:
        if self.follows:
            if epoch != self.epoch:
                raise InvalidArgument(
                    "a stream that follows its topic has no epochs; leave out set_epoch"
                )
            return
        if not (self.resumes and epoch == self.position.epoch):
            self.position, self._has_loaded = self._start_of(epoch), False
        self.link.shared.chosen_epoch = epoch
        if ranks.find_worker() is None:
            self.link.shared.workers_moved = False

    def catch_up(self, epoch: int) -> None:
        """Count the epochs before this one as finished, because a framework's counter says so."""
        if epoch > self.link.shared.next_epoch and not self.resumes:
            self._set_next_epoch(epoch)
            self.position = self._start_of(self._fresh_epoch())

    def reshape(self, **changes: Any) -> None:
        """Continue with another world size, batch size or `drop_last`."""
        self.position = self.position.reshaped(self.position.shape._replace(**changes))

    def skip(self, steps: int) -> None:
        """Start the next loop after this many steps of its epoch."""
        self.load(replace(self.next_start(), steps=steps))

    def restart(self, epoch: int) -> None:
        """Discard the position that was just loaded, and make the next loop start this epoch."""
        self.load(self._start_of(epoch))
        self._has_loaded = False

    def load(self, position: Position, *, is_deferred: bool = False) -> None:
        """Make the next loop resume from a position.

        `is_deferred` means that the user loaded the state before the last `set_epoch`, although it
        reaches the stream only now. If that call chose a later epoch, it overrides the state.

        A StatefulDataLoader defers every load to its next loop. Its adapter loads the state early
        as well, but only for a stream that is the loader's own dataset, not one nested within it.
        """
        shared, worker = self.link.shared, ranks.find_worker()
        self.position, self._has_loaded, self._is_inherited = position, True, False
        if worker is None:
            shared.loads = self._loads_seen = shared.loads + 1
            shared.workers_moved = False
        if self._count_steps is None:
            return
        stride = worker[1] if worker else 1
        past_last_step = position.steps - (self._count_steps(position) - 1)
        # Among workers, only the one that takes the epoch's last step writes `next_epoch`.
        if past_last_step % stride == 0:
            self._set_next_epoch(position.epoch + (past_last_step > 0))
        if not is_deferred and shared.chosen_epoch != NOT_CHOSEN:
            shared.chosen_epoch = position.epoch
        elif is_deferred and shared.chosen_epoch > position.epoch:
            self.position, self._has_loaded = self._start_of(shared.chosen_epoch), False

    def enter_process(self) -> None:
        """Adapt to a new process. Call this on first use after a fork or after unpickling."""
        if worker := ranks.find_worker():
            self._is_inherited = True
            self.position = replace(self.position, steps=self.position.steps + worker[0])
        else:
            self.link.detach()  # Ranks started by one parent process must not share their epochs.

    def open_loop(self) -> None:
        """Choose the position of a new loop.

        Call this in `iter`, because a StatefulDataLoader takes a state before the first batch.
        """
        if worker := ranks.find_worker():
            self._open_in_worker(*worker)
            return
        self.position, self._has_loaded = self.next_start(), self.resumes
        self.link.shared.workers_moved = False
        # From a finished state, a StatefulDataLoader makes one iterator and then another. The
        # second must start a new epoch.
        if self._has_loaded and self._count_steps:
            self._has_loaded = self.position.steps < self._count_steps(self.position)

    def _open_in_worker(self, worker: int, workers: int) -> None:
        shared = self.link.shared
        if shared.loads != self._loads_seen:
            raise InvalidArgument(
                "a state was loaded after these workers started; load it before the first loop"
            )
        shared.workers_moved = True
        is_new, self._is_inherited = self._is_inherited, False
        if (is_new or self.follows) and not self.link.claim_start(worker, workers) and is_new:
            if self.follows:
                raise InvalidArgument(
                    "new workers would repeat what this stream has followed so far; "
                    "give the DataLoader persistent_workers=True"
                )
            self._has_loaded = False
        if is_new:
            shared.loop_epoch = self._epoch_for_workers
        elif self._raised_next_epoch:
            shared.loop_epoch, self._raised_next_epoch = shared.next_epoch, False
        self._is_epoch_settled = is_new or self.follows
        if not self.resumes:
            epoch = self._fresh_epoch(self._epoch_for_workers if is_new else None)
            self.position = self._start_of(epoch)
            self._is_epoch_settled |= shared.chosen_epoch != NOT_CHOSEN
        self._was_loaded, self._has_loaded = self._has_loaded, False

    def start_loop(self) -> Position:
        """Return where the loop starts. Call this at the first `next`, when `loop_epoch` is set."""
        self._has_loaded = False
        if self._is_epoch_settled or self._count_steps is None:
            return self.position
        position, loop_epoch = self.position, self.link.shared.loop_epoch
        if not self._was_loaded:
            self.position = self._start_of(loop_epoch)
        elif self.ends_at_last_batch and loop_epoch > position.epoch:
            # The DataLoader continues its round-robin order, so each worker starts as far into the
            # new epoch as it was past the end of the old one.
            steps = position.steps - self._count_steps(position)
            self.position = replace(self._start_of(self._fresh_epoch(loop_epoch)), steps=steps)
        return self.position

    def arrive(self, position: Position, *, is_last: bool) -> None:
        """Record the position after a batch that is being delivered."""
        self.position, self._has_loaded = position, False
        if is_last:
            self._set_next_epoch(position.epoch + 1)
            if self.ends_at_last_batch:
                self.end_loop()

    def end_loop(self) -> None:
        """Move to the next loop's start, where appropriate. Call this when a loop is exhausted.

        A worker keeps its position, because other workers may still be in this epoch.
        """
        moves_on = self.link.shared.chosen_epoch == NOT_CHOSEN or self.ends_at_last_batch
        if moves_on and not self.follows and ranks.find_worker() is None:
            self.position, self._has_loaded = self._start_of(self._fresh_epoch()), False

    def _set_next_epoch(self, epoch: int) -> None:
        self.link.shared.next_epoch = epoch
        if ranks.find_worker():
            self._raised_next_epoch = True
        else:
            self.link.shared.loop_epoch = epoch

    def _before_starting_workers(self) -> None:
        self._epoch_for_workers = self.link.shared.next_epoch

    def __getstate__(self) -> dict[str, Any]:
        self._before_starting_workers()
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _all.add(self)


def _before_fork() -> None:
    for progress in list(_all):
        progress._before_starting_workers()


os.register_at_fork(before=_before_fork)
