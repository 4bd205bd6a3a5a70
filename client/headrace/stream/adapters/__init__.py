"""Adapting training frameworks to a dataset that shares itself out and keeps its own place.

Accelerate assumes that an iterable dataset yields all rows on every rank, Trainer and Lightning
find their place by counting steps, and torchdata holds a loaded state back until the next loop.
None has a hook by which a dataset can do otherwise. Once a program has both a stream and one of
these libraries, a few of its functions are therefore wrapped. For anything but a stream, each
wrapper only calls the original.

An adapter knows a stream by `control_of`, and uses only that control and the public methods.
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
"""By the module that each adapts."""


class StreamControl(NamedTuple):
    """The parts of a stream that adapters need, and that its public API leaves out."""

    progress: EpochProgress
    cursor: Cursor
    identity: StreamIdentity
    is_named: bool
    take_rank: Callable[[], None]
    """Makes the stream this process's own, with the rank that torch.distributed now gives it."""


class Adaptable:
    """The base of `Stream`, which loads the adapters, so that they need not import it in turn."""

    def _control(self) -> StreamControl:
        raise NotImplementedError


def control_of(dataset: object) -> StreamControl | None:
    """Return None unless the dataset is a stream."""
    return dataset._control() if isinstance(dataset, Adaptable) else None


def adapt_imported() -> None:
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
    """Yield the streams' states that lie anywhere within a framework's."""
    if isinstance(saved, Mapping) and saved.keys() >= {"identity", "position", "digest"}:
        yield saved
    elif isinstance(saved, Mapping | list):
        for part in saved.values() if isinstance(saved, Mapping) else saved:
            yield from stream_states(part)
