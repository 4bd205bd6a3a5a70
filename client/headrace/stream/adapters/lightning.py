"""Adapts Lightning, where it takes a training loader and before it asks for its length.

Lightning ends an epoch, and validates, when its own count of steps reaches that length. It loads a
loader's state only afterwards, and not at all from a checkpoint of an epoch's end.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import msgspec
from msgspec.structs import replace

from headrace.errors import InvalidArgument
from headrace.stream.adapters import stream_states, wrap
from headrace.stream.stream import Stream


def adapt(fit_loop: Any) -> None:
    wrap(fit_loop, "_process_dataloader", _process_dataloader)


def _process_dataloader(original: Callable[..., Any], trainer: Any, *arguments: Any) -> Any:
    loader = original(trainer, *arguments)
    stream = loader if isinstance(loader, Stream) else getattr(loader, "dataset", None)
    if not isinstance(stream, Stream) or stream._progress.follows:
        return loader
    stream._enter_process()
    stream._join_group()
    loop, identity = trainer.fit_loop, msgspec.to_builtins(stream._identity)
    epochs, steps = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    is_in_epoch = epochs.started > epochs.processed
    stream._progress.catch_up(epochs.processed + (is_in_epoch and steps.is_last_batch))
    if is_in_epoch and steps.current.processed and not steps.is_last_batch:
        saved = stream_states(loop._combined_loader_states_to_load)
        if state := next((each for each in saved if each["identity"] == identity), None):
            stream.load_state_dict(state)
            _recount(steps.current, stream)
        else:
            _skip(steps.current.processed, stream)
    return loader


def _recount(counters: Any, stream: Stream) -> None:
    """Count the steps that are done as if they had been taken with today's ranks and batch size."""
    position = stream._progress.position
    if position.stages:
        steps_left = stream._cursor.count_steps(position) - position.steps
        change = len(stream) - steps_left - counters.processed
        for field in fields(counters):
            setattr(counters, field.name, getattr(counters, field.name) + change)


def _skip(steps: int, stream: Stream) -> None:
    """Go on from a checkpoint that lacks the stream's state, as one of a plain DataLoader does."""
    progress = stream._progress
    if progress.resumes:  # The trainer has loaded a state by itself.
        return
    if stream._name is None:
        raise InvalidArgument(
            "this checkpoint is from the middle of an epoch, and lacks this stream's state; pass "
            "the stream itself or a StatefulDataLoader from the start, or, if the topic and the "
            'ranks are as they were, give the stream a snapshot="NAME"'
        )
    progress.load(replace(progress.next_start(), steps=steps))
