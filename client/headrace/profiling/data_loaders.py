"""Timing the waits on a DataLoader whose workers run a stream.

The trainer then waits on the loader, and the stream is in other processes. PyTorch has no hook
there, so the loaders' iterators are wrapped, once and for good.
"""

import sys
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

from headrace.profiling.probes import Stopwatch

_ITERATORS = {
    "torch.utils.data.dataloader": "_MultiProcessingDataLoaderIter",
    "torchdata.stateful_dataloader.stateful_dataloader": "_StatefulMultiProcessingDataLoaderIter",
}
_wrapped: set[type] = set()
_stopwatches: "WeakKeyDictionary[Any, Stopwatch]" = WeakKeyDictionary()


def watch_data_loaders() -> None:
    for module, name in _ITERATORS.items():
        kind = getattr(sys.modules.get(module), name, None)
        if kind and kind not in _wrapped:
            _wrapped.add(kind)
            kind.__next__ = _timed(kind.__next__)


def _timed(advance: Any) -> Any:
    @wraps(advance)
    def timed(iterator: Any) -> Any:
        streams = sys.modules.get("headrace.stream.stream")
        if not (streams and isinstance(getattr(iterator, "_dataset", None), streams.Stream)):
            return advance(iterator)
        stopwatch = _stopwatches.pop(iterator, None) or Stopwatch()
        batch = stopwatch.time(partial(advance, iterator))
        _stopwatches[iterator] = stopwatch  # Not at an epoch's end: persistent workers start anew.
        return batch

    return timed
