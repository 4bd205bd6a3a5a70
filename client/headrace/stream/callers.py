"""Detects which framework is calling a stream, by inspecting the call stack.

PyTorch gives a dataset no way to ask who reads it, and some frameworks need a stream to behave
differently than it does for a plain loop. The stack is inspected when a loop starts or a state is
loaded, for example, but never per batch. A forked DataLoader worker still has the frames that
started it.
"""

import sys
from collections.abc import Iterator

_SHARING_LOADERS = ("DataLoaderDispatcher.", "IterableDatasetShard.")
_SKIPPING_LOADERS = ("SkipDataLoader.",)


def _functions(*packages: str) -> Iterator[str]:
    """Yield the qualified names of the callers that are in any of these packages."""
    frame = sys._getframe()
    while caller := frame.f_back:
        frame = caller
        if str(frame.f_globals.get("__name__")).startswith(packages):
            yield frame.f_code.co_qualname


def is_data_loader() -> bool:
    """Detect a DataLoader, which makes writable tensors even of read-only NumPy arrays."""
    return any(_functions("torch.utils.data.", "torchdata."))


def is_stateful_data_loader() -> bool:
    """Detect torchdata, which passes on a loaded state only at `iter`, after `set_epoch`."""
    return any(_functions("torchdata."))


def is_lightning() -> bool:
    """Detect Lightning, which takes `len` batches and so never exhausts the iterator."""
    return any(_functions("lightning.pytorch.", "pytorch_lightning."))


def is_trainer() -> bool:
    """Detect Transformers' Trainer, which makes its own DataLoader and expects single rows."""
    return any(_functions("transformers.trainer"))


def is_accelerate_sharing() -> bool:
    """Detect Accelerate's own loaders, which would shard one rank's batches a second time."""
    return any(name.startswith(_SHARING_LOADERS) for name in _functions("accelerate."))


def is_accelerate_skipping() -> bool:
    """Detect Accelerate's own `skip_first_batches`, which reads batches and discards them."""
    return any(name.startswith(_SKIPPING_LOADERS) for name in _functions("accelerate."))
