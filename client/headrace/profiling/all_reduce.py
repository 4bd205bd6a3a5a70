"""Timing DDP's gradient all-reduces, through its one communication hook.

DDP launches a bucket as soon as its gradients are ready. Once the last is launched, the backward
pass has nothing left to compute, and waits for the buckets in order.

With NCCL a future completes when its work is queued, so the host's clock says nothing. The stamps
are then CUDA events, and a stall is time for which the compute stream stood still.
"""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from headrace.errors import InvalidArgument
from headrace.profiling import recorder
from headrace.profiling.clocks import Clock, HostClock, clock_of
from headrace.profiling.records import ALL_REDUCE, Transfer

Hook = Callable[[Any, Any], Any]

_hooks: "WeakKeyDictionary[Any, Hook | None]" = WeakKeyDictionary()
"""The models that are timed, and the user's own hook on each."""


@dataclass
class Bucket:
    size_bytes: int
    started: Any
    launched: Any = None
    arrived: Any = None


def attach(model: Any, hook: Hook | None, state: Any) -> None:
    model = getattr(model, "_orig_mod", model)  # Through torch.compile.
    if not isinstance(model, _model_types()):
        raise InvalidArgument(
            f"cannot attach a {type(model).__name__}; give the DistributedDataParallel around it"
        )
    ddp: Any = model
    if ddp in _hooks and hook in (None, _hooks[ddp]):
        return
    backend = sys.modules["torch.distributed"].get_backend(ddp.process_group)
    reduce = partial(hook, state) if hook else partial(_average, ddp.process_group)
    try:
        ddp.register_comm_hook(_Timer(reduce, on_host=backend == "gloo"), _timed)
    except RuntimeError as error:
        raise InvalidArgument(
            "this model has a communication hook already, and DDP allows one; "
            "give it to attach(model, hook=..., state=...) in place of register_comm_hook"
        ) from error
    _hooks[ddp] = hook


def find_models() -> list[Any]:
    """Return every DDP model in this process. It walks the heap, so call it seldom."""
    kinds = _model_types()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds] if kinds else []


def _model_types() -> tuple[type, ...]:
    module = sys.modules.get("torch.nn.parallel")
    if module is None:
        return ()
    return (module.DistributedDataParallel, *module.DistributedDataParallel.__subclasses__())


def _average(group: Any, bucket: Any) -> Any:
    # DDP multiplies by the reciprocal. Dividing would change the last bit on three ranks.
    gradients = bucket.buffer().mul_(1.0 / group.size())
    return group.allreduce([gradients]).get_future()


class _Timer:
    def __init__(self, reduce: Callable[[Any], Any], *, on_host: bool) -> None:
        self._reduce = reduce
        self._on_host = on_host
        self._buckets: list[Bucket] = []
        self._step = 0

    def __getstate__(self) -> None:
        """A copy of a model has no hook, though it has a copy of this."""

    def reduce(self, bucket: Any) -> Any:
        gradients, active = bucket.buffer(), recorder.active
        clock = HostClock() if self._on_host or not active else clock_of(gradients.device)
        dense = gradients._values() if gradients.is_sparse else gradients
        timed = Bucket(dense.nbytes, clock.stamp())

        def arrive(future: Any) -> Any:
            timed.arrived = clock.stamp()
            value = future.value()
            return value[0] if isinstance(value, list) else value

        future = self._reduce(bucket).then(arrive)
        timed.launched = clock.stamp()
        self._buckets.append(timed)
        if bucket.is_last():
            buckets, self._buckets = self._buckets, []
            self._step += 1
            if active:
                active.add_later(partial(settle, clock, buckets, self._step))
        return future


def _timed(state: _Timer, bucket: Any) -> Any:
    return state.reduce(bucket)


_timed.__annotations__ = {}  # DDP refuses any but its own types, which would mean importing it.


def settle(clock: Clock, buckets: list[Bucket], step: int) -> list[Transfer] | None:
    """Return one backward pass's transfers, once all have arrived."""
    stamps = [stamp for b in buckets for stamp in (b.started, b.launched, b.arrived)]
    if any(stamp is None for stamp in stamps) or (times := clock.read(stamps)) is None:
        return None
    transfers, waited = [], times[-2]
    for number, bucket in enumerate(buckets):
        started, launched, arrived = times[3 * number : 3 * number + 3]
        ended = max(waited, arrived)
        transfers.append(
            Transfer(ALL_REDUCE, started, launched, waited, ended, bucket.size_bytes, step)
        )
        waited = ended
    return transfers
