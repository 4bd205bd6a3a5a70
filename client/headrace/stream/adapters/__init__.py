"""Adapts training frameworks to a dataset that shards itself and tracks its own position.

Accelerate assumes that an iterable dataset yields all rows on every rank, Trainer and Lightning
resume by counting steps, and torchdata holds a loaded state back until the next loop. None has a
hook by which a dataset can do otherwise. Once a program has both a stream and one of these
libraries, a few of the library's functions are therefore monkey-patched. For anything but a stream,
each wrapper only calls the original.

There is one module per library, and `torchdata.py` is the simplest to read first. An adapter
recognises a stream by `control_of`, and uses only that control and the public methods.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache, wraps
from importlib import import_module
from typing import Any, NamedTuple

from headrace.stream.cursor import Cursor
from headrace.stream.position import StreamIdentity
from headrace.stream.progress import EpochProgress

_ADAPTERS = {
    "accelerate.accelerator": "accelerate",
    "lightning.pytorch.loops.fit_loop": "lightning",
    "pytorch_lightning.loops.fit_loop": "lightning",
    "torchdata.stateful_dataloader.stateful_dataloader": "torchdata",
    "transformers.trainer": "transformers",
}
"""The name of each adapter, by the library module that it patches."""


class StreamControl(NamedTuple):
    """The parts of a stream that adapters need, and that its public API leaves out."""

    progress: EpochProgress
    cursor: Cursor
    identity: StreamIdentity
    is_named: bool
    take_rank: Callable[[], None]
    """Prepares the stream for this process, and adopts its rank from torch.distributed."""


class Adaptable:
    """The base class of `Stream`, by which adapters recognise one without a circular import."""

    def _control(self) -> StreamControl:
        raise NotImplementedError


def control_of(dataset: object) -> StreamControl | None:
    """Return a stream's control, or None if the dataset is not a stream."""
    return dataset._control() if isinstance(dataset, Adaptable) else None


def adapt_imported() -> None:
    """Patch each supported library that the program has imported, once."""
    for library in _ADAPTERS.keys() & sys.modules.keys():
        _adapt(library)


@cache
def _adapt(library: str) -> None:
    import_module(f"{__name__}.{_ADAPTERS[library]}").adapt(sys.modules[library])


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function with a wrapper, which is given the original as its first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, wrapped)


def stream_states(saved: Any) -> Iterator[Mapping[str, Any]]:
    """Yield every stream state that is nested within a framework's saved state."""
    if isinstance(saved, Mapping) and saved.keys() >= {"identity", "position", "digest"}:
        yield saved
    elif isinstance(saved, Mapping | list):
        for part in saved.values() if isinstance(saved, Mapping) else saved:
            yield from stream_states(part)
