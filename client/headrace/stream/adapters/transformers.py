"""Adapts Transformers' `Trainer`, so that its checkpoints resume a stream.

Trainer finds its place by arithmetic on its step count and the dataset's length. That is wrong for
a topic that has grown, so the stream's state goes into `trainer_state.json`, and is loaded before
Trainer asks for the length.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from headrace.errors import InvalidArgument
from headrace.stream.adapters import control_of, wrap
from headrace.stream.adapters.accelerate import skip_first_batches
from headrace.stream.adapters.accelerate_loader import StreamLoader


def adapt(trainer: Any) -> None:
    wrap(trainer.Trainer, "train", _train)
    wrap(trainer, "skip_first_batches", skip_first_batches)


class HeadraceStreamCallback(TrainerCallback, ExportableState):  # type: ignore[misc]
    """The callback that saves a stream's state in Trainer's checkpoints.

    The state is stored under this class's name, so renaming the class would break resuming.
    """

    def __init__(self) -> None:
        self._loader: StreamLoader | None = None
        self._accumulation = 1

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {})
        if not isinstance(loader := parts["train_dataloader"], StreamLoader):
            return
        self._loader, self._accumulation = loader, args.gradient_accumulation_steps
        progress = loader.progress
        if not saved.get("stream") or args.ignore_data_skip or progress.follows:
            return
        world_size, batch_size, _ = saved["stream"]["position"]["shape"]
        was = (world_size, batch_size, saved["accumulation"])
        if was != (*progress.position.shape[:2], self._accumulation):
            raise InvalidArgument(
                "Trainer resumes by counting steps, and took those with {} process(es), batches of "
                "{} and {} accumulation step(s); resume with the same, or load only the "
                "weights".format(*was)
            )

    def state(self) -> dict[str, Any]:
        stream = None if self._loader is None else self._loader.state_dict()
        return {"args": {}, "attributes": {}, "stream": stream, "accumulation": self._accumulation}


def _train(
    original: Callable[..., Any],
    self: Any,
    resume_from_checkpoint: Any = None,
    *arguments: Any,
    **options: Any,
) -> Any:
    if control := control_of(stream := self.train_dataset):
        self.remove_callback(HeadraceStreamCallback)
        self.add_callback(HeadraceStreamCallback)
        if self.args.dataloader_drop_last:
            control.progress.reshape(drop_last=True)
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder and not self.args.ignore_data_skip and (state := _saved_state(Path(folder))):
            stream.load_state_dict(state)
    return original(self, resume_from_checkpoint, *arguments, **options)


def _saved_state(checkpoint: Path) -> Any:
    try:
        saved = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except FileNotFoundError:  # Trainer then loads only the weights, or reports the problem.
        return None
    return (
        saved.get("stateful_callbacks", {}).get(HeadraceStreamCallback.__name__, {}).get("stream")
    )
