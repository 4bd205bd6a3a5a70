"""Timing the waits on PyTorch's DataLoader.

A trainer that has one waits on it, and its stream may be in other processes. PyTorch has no hook
there, so the loaders' iterator is wrapped, once and for good.
"""

import sys
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

from headrace.profiling.probes import Stopwatch

_stopwatches: "WeakKeyDictionary[Any, Stopwatch]" = WeakKeyDictionary()


def watch_data_loaders() -> None:
    if kind := getattr(sys.modules.get("torch.utils.data.dataloader"), "_BaseDataLoaderIter", None):
        _watch(kind)


@cache
def _watch(kind: Any) -> None:
    advance = kind.__next__

    @wraps(advance)
    def timed(iterator: Any) -> Any:
        stopwatch = _stopwatches.pop(iterator, None) or Stopwatch()
        batch = stopwatch.time(partial(advance, iterator))
        _stopwatches[iterator] = stopwatch  # Not at an epoch's end: persistent workers start anew.
        return batch

    kind.__next__ = timed
