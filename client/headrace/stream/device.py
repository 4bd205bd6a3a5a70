"""Moving batches to a device ahead of the trainer."""

from collections.abc import Callable, Mapping
from typing import Any

from headrace.errors import InvalidArgument


class Mover:
    """On CUDA, copies go through pinned memory on a side stream, and overlap the trainer's work."""

    def __init__(self, device: Any) -> None:
        import torch

        self._torch = torch
        try:
            self._device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise InvalidArgument(
                f"cannot use device {device!r} ({cause}); choose another"
            ) from error
        self._side = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def start(self, batch: Any) -> tuple[Any, Any]:
        """Begin the copy. Any thread may call this."""
        if self._side is None:
            return self._each(batch, lambda tensor: tensor.to(self._device)), None
        with self._torch.cuda.stream(self._side):
            moved = self._each(batch, lambda t: t.pin_memory().to(self._device, non_blocking=True))
            return moved, self._side.record_event()

    def finish(self, started: tuple[Any, Any]) -> Any:
        """Make the calling thread's CUDA stream wait for the copy."""
        batch, copied = started
        if copied is not None:
            current = self._torch.cuda.current_stream(self._device)
            current.wait_event(copied)
            # Or the allocator could hand the memory back to the side stream while it is in use.
            self._each(batch, lambda tensor: tensor.record_stream(current))
        return batch

    def _each(self, value: Any, change: Callable[[Any], Any]) -> Any:
        if isinstance(value, self._torch.Tensor):
            return change(value)
        if isinstance(value, Mapping):
            return {key: self._each(item, change) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self._each(item, change) for item in value]
            return getattr(type(value), "_make", type(value))(items)
        return value
