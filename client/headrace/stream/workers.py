"""What a stream and its copies in DataLoader workers tell each other, through shared memory."""

from ctypes import Structure, c_bool, c_int64
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from typing import Any

NOT_CHOSEN = -1
_MAX_WORKERS = 256


class Shared(Structure):
    """There is no lock. `progress.py` says who writes each field, and when."""

    _fields_ = (
        ("chosen_epoch", c_int64),  # The last argument of `set_epoch`.
        ("next_epoch", c_int64),  # The first that no loop has finished.
        ("loop_epoch", c_int64),  # The epoch of the loop that persistent workers are starting.
        ("loads", c_int64),  # How many states the main process has loaded, plus one.
        ("workers_moved", c_bool),  # Whether the main process's position is out of date.
        ("workers", c_int64),
        ("starts", c_int64 * _MAX_WORKERS),  # By worker: `loads` when one last started.
    )


class WorkerLink:
    def __init__(self) -> None:
        self.shared: Any = RawValue(Shared, NOT_CHOSEN, 0, 0, 1)

    def __getstate__(self) -> dict[str, Any]:
        # A copy that is not for a child process is a stream of its own.
        return {"shared": self.shared if get_spawning_popen() else bytes(self.shared)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.shared = state["shared"]
        if isinstance(self.shared, bytes):
            self.detach()

    def detach(self) -> None:
        """Go on with a copy of the fields, which other processes do not see."""
        data, self.shared = bytes(self.shared), RawValue(Shared)
        memoryview(self.shared).cast("B")[:] = data

    def claim_start(self, worker: int, workers: int) -> bool:
        """Say whether this is the first worker of its number to start from the main's position."""
        shared, slot = self.shared, worker % _MAX_WORKERS
        shared.workers = min(workers, _MAX_WORKERS)
        first, shared.starts[slot] = shared.starts[slot] != shared.loads, shared.loads
        return bool(first)

    def have_started(self) -> bool:
        """Say whether every worker has taken over from the main process's position."""
        return set(self.shared.starts[: self.shared.workers]) == {self.shared.loads}
