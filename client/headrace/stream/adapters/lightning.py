"""Adapts Lightning, so that a stream's position is restored before Lightning asks for its length.

Lightning ends an epoch, and validates, when its own count of steps reaches that length. It loads a
loader's state only after asking, and not at all from a checkpoint of an epoch's end. The adapter
therefore wraps the function in which Lightning first takes a training loader.
"""

from collections.abc import Callable, Sized
from dataclasses import fields
from typing import Any

from headrace.errors import InvalidArgument
from headrace.stream.adapters import StreamControl, control_of, stream_states, wrap
from headrace.stream.position import SavedState


def adapt(fit_loop: Any) -> None:
    wrap(fit_loop, "_process_dataloader", _process_dataloader)


def _process_dataloader(original: Callable[..., Any], trainer: Any, *arguments: Any) -> Any:
    loader = original(trainer, *arguments)
    stream: Any = loader if control_of(loader) else getattr(loader, "dataset", None)
    if not (control := control_of(stream)) or control.progress.follows:
        return loader
    control.take_rank()
    loop = trainer.fit_loop
    epochs, steps = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    is_in_epoch = epochs.started > epochs.processed
    control.progress.catch_up(epochs.processed + (is_in_epoch and steps.is_last_batch))
    if is_in_epoch and steps.current.processed and not steps.is_last_batch:
        saved = stream_states(loop._combined_loader_states_to_load)
        ours = (s for s in saved if not SavedState.decode(s).identity.difference(control.identity))
        if state := next(ours, None):
            stream.load_state_dict(state)
            _recount(steps.current, stream, control)
        else:
            _skip(steps.current.processed, control)
    return loader


def _recount(counters: Any, stream: Sized, control: StreamControl) -> None:
    """Adjust Lightning's step counters after a change of world size or batch size.

    The counters must reach `len(stream)` exactly when the current stage runs out of steps.
    """
    position = control.progress.position
    if position.stages:
        steps_left = control.cursor.count_steps(position) - position.steps
        change = len(stream) - steps_left - counters.processed
        for field in fields(counters):
            setattr(counters, field.name, getattr(counters, field.name) + change)


def _skip(steps: int, control: StreamControl) -> None:
    """Resume by step count from a checkpoint with no stream state, such as a plain DataLoader's."""
    if control.progress.resumes:  # The user's code has loaded a state itself.
        return
    if not control.is_named:
        raise InvalidArgument(
            "this checkpoint is from the middle of an epoch, and lacks this stream's state; pass "
            "the stream itself or a StatefulDataLoader from the start, or, if the topic and the "
            'ranks are as they were, give the stream a snapshot="NAME"'
        )
    control.progress.skip(steps)
