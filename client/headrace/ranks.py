"""Finds this process's rank and DataLoader worker id, and shares values from rank 0.

This module never imports PyTorch. It uses PyTorch only if the trainer has imported it.
"""

import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from headrace.errors import Error, InvalidArgument

T = TypeVar("T")

_agreements: Counter[str] = Counter()
"""How often each subject has been shared, so that every call uses a new key in the store."""


def process_group_module() -> Any:
    """Return torch.distributed, if it has been initialised."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def find_rank(
    rank: int | None, world_size: int | None, *, may_be_unknown: bool = False
) -> tuple[int, int]:
    """Return the rank and world size: as given, or from torch.distributed or the environment.

    With `may_be_unknown`, a missing `RANK` counts as 0, because Lightning sets only `WORLD_SIZE`.
    """
    if distributed := process_group_module():
        found = distributed.get_rank(), distributed.get_world_size()
    else:
        try:
            default = 0 if may_be_unknown else -1
            found = int(os.environ.get("RANK", default)), int(os.environ.get("WORLD_SIZE", 1))
        except ValueError:
            raise InvalidArgument("RANK and WORLD_SIZE must be whole numbers") from None
    world_size = found[1] if world_size is None else world_size
    rank = rank if rank is not None else 0 if world_size == 1 else found[0]
    if not (
        hasattr(rank, "__index__") and hasattr(world_size, "__index__") and 0 <= rank < world_size
    ):
        raise InvalidArgument(
            f"rank {rank!r} is not among a world_size of {world_size!r}; give both"
        )
    return int(rank), int(world_size)


def may_join_later(rank: int | None, world_size: int | None) -> bool:
    """Return whether a process group that is yet to be initialised could decide the rank."""
    if rank is not None or world_size is not None or process_group_module():
        return False
    # With `WORLD_SIZE` but no `MASTER_ADDR`, no group is expected, so ranks that cannot agree on a
    # snapshot get their error at once.
    return "WORLD_SIZE" not in os.environ or "MASTER_ADDR" in os.environ


def from_first_rank(subject: str, make: Callable[[], T]) -> T:
    """Call `make` on rank 0, and return its result or raise its `Error` on every rank.

    The result travels through the process group's key-value store. A broadcast would need each
    rank's GPU to be chosen already under NCCL, and would have to be ordered among the trainer's
    collectives. Every rank must make its calls for a given `subject` in the same order.
    """
    if (distributed := process_group_module()) is None:
        raise no_agreement()
    _agreements[subject] += 1
    key = f"headrace/{subject}/{_agreements[subject]}"
    made: T | Error
    if distributed.get_rank() == 0:
        try:
            made = make()
        except Error as error:
            made = error
        _store().set(key, pickle.dumps(made))
    else:
        made = pickle.loads(_store().get(key))
    if isinstance(made, Error):
        raise made
    return made


def first_offered(subject: str, value: str, *, each_time: bool) -> str:
    """Return the value of whichever rank called first with this subject, without waiting for any.

    With `each_time`, every rank makes the same calls, and each is compared with its counterparts.
    Otherwise only a rank's first call is.
    """
    _agreements[subject := f"offered/{subject}"] += 1
    if _agreements[subject] > 1 and not each_time:
        return value
    key = f"headrace/{subject}/{_agreements[subject]}"
    first: bytes = _store().compare_set(key, "", value)
    return first.decode()


def _store() -> Any:
    return process_group_module().distributed_c10d._get_default_store()


def no_agreement() -> InvalidArgument:
    return InvalidArgument(
        "ranks must read the same rows; give them one snapshot name, as in "
        'snapshot="run-1", or initialise torch.distributed first'
    )


def find_worker() -> tuple[int, int] | None:
    """Return this DataLoader worker's id and the number of workers, or None outside a worker."""
    module = sys.modules.get("torch.utils.data")
    info = module.get_worker_info() if module else None
    return (info.id, info.num_workers) if info else None


def register_as_dataset(kind: type) -> None:
    """Make a class a virtual subclass of `IterableDataset`, if PyTorch has been imported."""
    if dataset := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
        dataset.register(kind)
