"""What a stream and its copies in DataLoader workers tell each other, through shared memory."""

from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any

from headrace.errors import InvalidArgument

_EPOCH, _LOADS, _WORKERS, _FIRST_WORKER = range(4)
_MAX_WORKERS = 256


class WorkerLink:
    def __init__(self) -> None:
        self._epoch_seen = 0
        self._loads_seen = 1
        self._shared: Any = None
        self._share()

    def _share(self) -> None:
        self._shared = RawArray("q", _FIRST_WORKER + _MAX_WORKERS)
        self._shared[:_WORKERS] = self._epoch_seen, self._loads_seen

    def __getstate__(self) -> dict[str, Any]:
        # A copy that is not for a child process is a stream of its own.
        return self.__dict__ | {"_shared": self._shared if get_spawning_popen() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        if self._shared is None:
            self._share()

    def announce(self, epoch: int, *, loaded: bool) -> None:
        """Only the main process calls this."""
        self._epoch_seen = epoch
        self._loads_seen += loaded
        self._shared[:_WORKERS] = self._epoch_seen, self._loads_seen

    def new_epoch(self) -> int | None:
        """Return the epoch that the main process has set since this worker last looked, if any."""
        epoch, loads = self._shared[:_WORKERS]
        if loads != self._loads_seen:
            raise InvalidArgument(
                "a state was loaded after these workers started; load it before the first loop"
            )
        changed, self._epoch_seen = epoch != self._epoch_seen, epoch
        return epoch if changed else None

    def claim_start(self, worker: int, workers: int) -> bool:
        """Say whether this is the first worker of its number to start from the main's position."""
        self._shared[_WORKERS] = min(workers, _MAX_WORKERS)
        slot = _FIRST_WORKER + worker % _MAX_WORKERS
        first, self._shared[slot] = self._shared[slot] != self._loads_seen, self._loads_seen
        return bool(first)

    def have_started(self) -> bool:
        """Say whether every worker has taken over from the main process's position."""
        starts = self._shared[_FIRST_WORKER : _FIRST_WORKER + self._shared[_WORKERS]]
        return set(starts) == {self._loads_seen}
