"""Adapts torchdata's StatefulDataLoader, which gives a dataset its state only at the next loop.

By then the trainer has read `stream.epoch` and `len(stream)`, and with workers the main process
would never see the state. So the stream adopts the state's snapshot and epoch as soon as the loader
is given it. The position within the epoch still arrives at the next loop.
"""

from collections.abc import Callable, Mapping
from typing import Any

from headrace.stream.adapters import control_of, stream_states, wrap


def adapt(module: Any) -> None:
    wrap(module.StatefulDataLoader, "load_state_dict", _load_state_dict)


def _load_state_dict(
    original: Callable[..., None], self: Any, state_dict: Mapping[str, Any]
) -> None:
    stream, state = self.dataset, next(stream_states(state_dict), None)
    if state and (control := control_of(stream)) and not control.progress.follows:
        stream.load_state_dict(state)
        is_finished = state_dict.get("_iterator_finished") and state["position"]["steps"]
        control.progress.restart(stream.epoch + bool(is_finished))
    original(self, state_dict)
