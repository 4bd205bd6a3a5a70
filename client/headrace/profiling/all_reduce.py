"""Times DDP's gradient all-reduces, through its communication hook.

DDP launches a bucket's all-reduce as soon as its gradients are ready. Once the last is launched,
the backward pass has nothing left to compute, and waits for the buckets in order. A model with
buffers, such as BatchNorm's, broadcasts them before the forward pass. The wait for a straggler then
happens in that broadcast, so it is timed too.

With NCCL a future completes when its work is queued on the GPU, so the host's clock measures
nothing useful. Timestamps are then CUDA events, and a stall is time for which the compute stream
was idle.
"""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

from headrace.errors import InvalidArgument
from headrace.profiling import recorder
from headrace.profiling.clocks import HostClock, ProfilerClock, clock_of, recording_on
from headrace.profiling.records import ALL_REDUCE, BROADCAST, Transfer

_timers: "WeakKeyDictionary[Any, _Timer]" = WeakKeyDictionary()


@dataclass
class GradientBucket:
    """One bucket's all-reduce: its size, and clock stamps of its start, launch and completion."""

    size_bytes: int
    started: Any
    launched: Any = None
    arrived: Any = None


def attach(model: Any) -> None:
    """Install the timing hook on a DDP model, unless it is there already.

    Raises `InvalidArgument` if the model is not DDP, or already has another hook.
    """
    model = getattr(model, "_orig_mod", model)  # Unwrap a model made by torch.compile.
    if not isinstance(model, _model_types()):
        raise InvalidArgument(
            f"cannot attach a {type(model).__name__}; give the DistributedDataParallel around it"
        )
    ddp: Any = model
    if ddp not in _timers:
        backend = sys.modules["torch.distributed"].get_backend(ddp.process_group)
        timer = _Timer(partial(_average, ddp.process_group), on_host=backend == "gloo")
        try:
            ddp.register_comm_hook(timer, _timed)
        except RuntimeError as error:
            raise InvalidArgument(
                "this model has a communication hook already, and DDP allows one; "
                "register yours after attaching"
            ) from error
        _timers[ddp] = timer
        _wrap_methods(_model_types()[0])


@cache
def _wrap_methods(kind: Any) -> None:
    """Patch DDP so that a user's later hook runs inside ours, and buffer broadcasts are timed.

    The class is patched, not the instance, because a copy of a model would share the patches.
    """
    register, sync_buffers = kind.register_comm_hook, kind._sync_buffers

    @wraps(register)
    def register_comm_hook(ddp: Any, state: Any, hook: Any) -> None:
        if timer := _timers.get(ddp):
            timer.exchange = partial(hook, state)
        else:
            register(ddp, state, hook)

    @wraps(sync_buffers)
    def timed(ddp: Any) -> None:
        if recorder.active and (timer := _timers.get(ddp)):
            timer.broadcast(partial(sync_buffers, ddp), ddp.modules_buffers)
        else:
            sync_buffers(ddp)

    kind.register_comm_hook, kind._sync_buffers = register_comm_hook, timed


def find_models() -> list[Any]:
    """Return every DDP model in this process. Slow, because it scans the whole heap."""
    kinds = _model_types()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds] if kinds else []


def _model_types() -> tuple[type, ...]:
    module = sys.modules.get("torch.nn.parallel")
    if module is None:
        return ()
    return (module.DistributedDataParallel, *module.DistributedDataParallel.__subclasses__())


def _average(group: Any, bucket: Any) -> Any:
    """Average a bucket's gradients over the ranks, exactly as DDP does without a hook."""
    # Multiply by the reciprocal, as DDP does. Dividing changes the last bit with three ranks.
    gradients = bucket.buffer().mul_(1.0 / group.size())
    return group.allreduce([gradients]).get_future()


class _Timer:
    """The state of one model's communication hook. `exchange` starts the actual all-reduce."""

    def __init__(self, exchange: Callable[[Any], Any], *, on_host: bool) -> None:
        self.exchange = exchange
        self._on_host = on_host
        self._buckets: list[GradientBucket] = []
        self._step = 0

    def __getstate__(self) -> None:
        """Pickle no state: a copy of a model gets a copy of this object, but not the hook."""

    def reduce(self, bucket: Any) -> Any:
        gradients = bucket.buffer()
        active = recording_on(gradients.device)
        clock = HostClock() if self._on_host or not active else clock_of(gradients.device)
        dense = gradients._values() if gradients.is_sparse else gradients
        timed = GradientBucket(dense.nbytes, clock.stamp())

        def arrive(future: Any) -> Any:
            timed.arrived = clock.stamp()
            value = future.value()
            return value[0] if isinstance(value, list) else value

        future = self.exchange(bucket).then(arrive)
        timed.launched = clock.stamp()
        self._buckets.append(timed)
        if bucket.is_last():
            buckets, self._buckets = self._buckets, []
            self._step += 1
            if active:
                active.add_later(partial(settle, clock, buckets, self._step))
        return future

    def broadcast(self, send: Callable[[], None], buffers: list[Any]) -> None:
        if not (buffers and (active := recording_on(buffers[0].device))):
            send()
            return
        clock = HostClock() if self._on_host else clock_of(buffers[0].device)
        stamps, step = [clock.stamp()], self._step + 1
        send()
        stamps.append(clock.stamp())
        size_bytes = sum(buffer.nbytes for buffer in buffers)

        def settled() -> list[Transfer] | None:
            if (times := clock.read(stamps)) is None:
                return None
            return [Transfer(BROADCAST, times[0], times[0], times[0], times[1], size_bytes, step)]

        active.add_later(settled)


def _timed(state: _Timer, bucket: Any) -> Any:
    return state.reduce(bucket)


# DDP rejects a hook that is annotated with any types but its own, and naming those would mean
# importing torch.
_timed.__annotations__ = {}


def settle(clock: ProfilerClock, buckets: list[GradientBucket], step: int) -> list[Transfer] | None:
    """Return one backward pass's transfers, or None while any all-reduce is unfinished."""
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
