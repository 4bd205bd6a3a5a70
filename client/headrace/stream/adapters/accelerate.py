"""Adapts Accelerate, so that each rank reads its own share and nothing is sharded twice."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pyarrow as pa
import torch
from accelerate.utils import gather, pad_across_processes, recursively_apply

from headrace.errors import InvalidArgument
from headrace.stream import callers
from headrace.stream.adapters import control_of, wrap
from headrace.stream.adapters.accelerate_loader import StreamLoader
from headrace.stream.arrays import ValuesAndLengths, ValuesAndOffsets
from headrace.stream.progress import EpochProgress

_MODEL_PARALLEL = {"tp", "cp", "sp"}
"""The dimensions of a device mesh along which processes need the same batch."""


def adapt(accelerator: Any) -> None:
    wrap(accelerator, "prepare_data_loader", _prepare)
    wrap(accelerator, "skip_first_batches", skip_first_batches)
    wrap(accelerator.Accelerator, "gather_for_metrics", _gather_for_metrics)


def _prepare(original: Callable[..., Any], given: Any, *arguments: Any, **options: Any) -> Any:
    """Wrap `prepare_data_loader`, to return a `StreamLoader` for a stream that shards itself."""
    if not (control := control_of(getattr(given, "dataset", None))):
        return original(given, *arguments, **options)
    asked = inspect.signature(original).bind(given, *arguments, **options).arguments
    control.take_rank()
    world_size, processes = control.progress.position.shape.world_size, asked["num_processes"]
    mesh = asked.get("torch_device_mesh")
    if mesh is not None and _MODEL_PARALLEL & {*mesh.mesh_dim_names}:
        if world_size == processes > 1:
            raise InvalidArgument(
                "processes that share a model need the same batches; give the stream the rank= "
                "and world_size= of the data-parallel group"
            )
    elif world_size == 1 < processes:  # The user has left the sharding to Accelerate.
        return original(given, *arguments, **options)
    if asked.get("split_batches"):
        raise InvalidArgument("a stream's batch_size is for one rank; leave out split_batches=True")
    return StreamLoader(
        given,
        control,
        _choose_collate(given, control.progress),
        device=asked.get("device") if asked.get("put_on_device") else None,
        non_blocking=asked.get("non_blocking", False),
    )


def _choose_collate(given: Any, progress: EpochProgress) -> Callable[[Any], Any]:
    """Return the function that turns one of the stream's batches into one of the loader's.

    Under Trainer, this also sets the stream's batch size to Trainer's.
    """
    ours, theirs = progress.position.shape.batch_size, given.batch_size
    collate: Callable[[Any], Any] = given.collate_fn
    if theirs is None:
        return collate
    if theirs == 1 and not (ours == 1 and callers.is_trainer()):
        return partial(_collate_alone, collate)
    if not callers.is_trainer():
        raise InvalidArgument(
            "a stream makes its own batches; write DataLoader(stream, batch_size=None)"
        )
    if ours not in (1, theirs):
        warnings.warn(
            f"Trainer's batch size of {theirs} replaces the stream's {ours}", stacklevel=1
        )
    progress.reshape(batch_size=theirs)
    return partial(_collate_rows, collate)


def _collate_alone(collate: Callable[[Any], Any], batch: Any) -> Any:
    return collate([batch])


def _collate_rows(collate: Callable[[Any], Any], batch: Any) -> Any:
    """Split a batch into rows for a Transformers data collator, and collate them.

    Scalars become Python numbers, because a collator tells class labels from regression targets by
    their Python type.
    """
    if isinstance(batch, pa.RecordBatch):
        return collate(batch.to_pylist())
    if not isinstance(batch, Mapping):
        raise InvalidArgument(
            f"Trainer needs a dict of columns, and the transform returned a {type(batch).__name__}"
        )
    if any(isinstance(each, ValuesAndOffsets | ValuesAndLengths) for each in batch.values()):
        raise InvalidArgument("Trainer's data collator takes rows, and pads them; leave out lists")
    columns = [each.tolist() if getattr(each, "ndim", 0) == 1 else each for each in batch.values()]
    return collate([dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)])


def skip_first_batches(original: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    """Make a `StreamLoader` seek past the batches, where the original would read and drop them."""
    if not isinstance(dataloader, StreamLoader):
        return original(dataloader, num_batches)
    dataloader.skip_batches = num_batches
    return dataloader


def _gather_for_metrics(
    original: Callable[..., Any], self: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    """Gather batches of unequal sizes from all ranks.

    Accelerate's own version needs equal sizes, which its loaders get by repeating rows.
    """
    loader = self.gradient_state.active_dataloader
    if not isinstance(loader, StreamLoader):
        return original(self, input_data, use_gather_object)

    def trim(values: Any) -> Any:
        """Trim to a short batch's size. Trainer repeats a loss once per row of a full batch."""
        is_full = values.ndim and len(values) == loader.rows_per_batch
        return values[: loader.short_batch_rows] if is_full else values

    try:
        trimmed = recursively_apply(trim, input_data, error_on_other_type=True)
    except TypeError:
        return original(self, input_data, True)
    if use_gather_object:
        return original(self, trimmed, True)
    return recursively_apply(_gather_uneven, trimmed)


def _gather_uneven(values: Any) -> Any:
    values = torch.atleast_1d(values)
    sizes = gather(torch.tensor([len(values)], device=values.device)).tolist()
    parts = gather(pad_across_processes(values)).tensor_split(len(sizes))
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
