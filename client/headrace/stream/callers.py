"""Which framework is calling a stream.

PyTorch gives a dataset no way to ask who reads it, and some frameworks need a stream to behave
differently than it does for a plain loop. So it looks at the call stack, once per loop. A forked
DataLoader worker still has the frames that started it.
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
    """A DataLoader makes writable tensors of NumPy arrays, even of read-only ones."""
    return any(_functions("torch.utils.data.", "torchdata."))


def is_stateful_data_loader() -> bool:
    """torchdata hands over a loaded state only at `iter`, which is after the user's `set_epoch`."""
    return any(_functions("torchdata."))


def is_lightning() -> bool:
    """Lightning takes `len` batches and asks for no more, so it never sees a loop end."""
    return any(_functions("lightning.pytorch.", "pytorch_lightning."))


def is_trainer() -> bool:
    """Transformers' Trainer makes the DataLoader itself, and expects a dataset of single rows."""
    return any(_functions("transformers.trainer"))


def is_accelerate_sharing() -> bool:
    """Accelerate's own loaders share out among the ranks whatever one rank reads."""
    return any(name.startswith(_SHARING_LOADERS) for name in _functions("accelerate."))


def is_accelerate_skipping() -> bool:
    """Accelerate's own `skip_first_batches` reads batches and throws them away."""
    return any(name.startswith(_SKIPPING_LOADERS) for name in _functions("accelerate."))
