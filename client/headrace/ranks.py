"""This process's place in its job. PyTorch is used only if the trainer has imported it."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from headrace.errors import Error, InvalidArgument

T = TypeVar("T")


def process_group_module() -> Any:
    """Return torch.distributed, if it has been initialised."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if distributed := process_group_module():
        found = distributed.get_rank(), distributed.get_world_size()
    else:
        try:
            found = int(os.environ.get("RANK", -1)), int(os.environ.get("WORLD_SIZE", 1))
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


def from_first_rank(make: Callable[[], T]) -> T:
    """Return what the job's first process makes, or raise what it raises, in every process."""
    if (distributed := process_group_module()) is None:
        raise InvalidArgument(
            "ranks must read the same rows; give them one snapshot name, as in "
            'snapshot="run-1", or initialise torch.distributed first'
        )
    box: list[Any] = [None]
    if distributed.get_rank() == 0:
        try:
            box[0] = make()
        except Error as error:
            box[0] = error
    distributed.broadcast_object_list(box, src=0)
    if isinstance(box[0], Error):
        raise box[0]
    made: T = box[0]
    return made


def find_worker() -> tuple[int, int] | None:
    """Return this DataLoader worker's number and how many there are, if this process is one."""
    module = sys.modules.get("torch.utils.data")
    info = module.get_worker_info() if module else None
    return (info.id, info.num_workers) if info else None


def register_as_dataset(kind: type) -> None:
    if dataset := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
        dataset.register(kind)
