"""`StreamLoader`, which `accelerator.prepare` returns for a stream's DataLoader."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import send_to_device
from msgspec.structs import replace
from torch.utils.data import DataLoader

from headrace.errors import InvalidArgument
from headrace.stream.adapters import StreamControl
from headrace.stream.plan import RankShare

_KEPT_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class StreamLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """A replacement for Accelerate's loaders that neither shards nor reads a batch ahead.

    Accelerate reads ahead to detect an epoch's last batch, which would put the stream's state one
    step ahead of the trainer. This loader counts steps instead. With workers, it also reports each
    delivery to the stream in the main process, so that a state can be saved there.
    """

    use_stateful_dataloader = True
    """Makes `accelerator.save_state` and `load_state` include the stream's state."""

    def __init__(
        self,
        given: Any,
        control: StreamControl,
        collate: Callable[[Any], Any],
        *,
        device: Any,
        non_blocking: bool,
    ) -> None:
        self.dataset = given.dataset
        options = {name: getattr(given, name) for name in _KEPT_OPTIONS}
        self._loader = DataLoader(self.dataset, batch_size=None, collate_fn=collate, **options)
        self.device = device
        self._non_blocking = non_blocking
        self.gradient_state = GradientState()
        self.skip_batches = 0
        """How many batches the next loop skips. Ignored if a loaded state says where it starts."""
        self.short_batch_rows: int | None = None
        """The number of rows in the last delivered batch, or None if that batch was full."""
        self.reset()
        self.progress, self._cursor = control.progress, control.cursor
        if given.num_workers and self.progress.follows:
            raise InvalidArgument(
                "Accelerate cannot checkpoint workers that follow a topic; use num_workers=0, "
                "and give their work to the stream's transform"
            )
        self.progress.counts_for_workers = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    @property
    def rows_per_batch(self) -> int:
        return self.progress.position.shape.batch_size

    @property
    def total_batch_size(self) -> int:
        return self.rows_per_batch * self.progress.position.shape.world_size

    def __len__(self) -> int:
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        if not self.progress.follows:
            self.dataset.set_epoch(epoch)

    def state_dict(self) -> Any:
        return self.dataset.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dataset.load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:
        self.reset()
        self.gradient_state._add_dataloader(self)
        try:
            for batch in self._loader if self.progress.follows else self._epoch():
                if self.device is not None:
                    batch = send_to_device(batch, self.device, non_blocking=self._non_blocking)
                yield batch
        finally:
            self.end()

    def _epoch(self) -> Iterator[Any]:
        progress, cursor = self.progress, self._cursor
        skipped, self.skip_batches = self.skip_batches, 0
        if skipped and not progress.resumes:
            progress.skip(skipped)
        start = progress.next_start()
        share = RankShare(cursor.stage(start), cursor.rank)
        for step, batch in enumerate(self._loader, start.steps):
            self.end_of_dataloader = step == share.steps - 1
            rows = share.row_at(step + 1) - share.row_at(step)
            self.short_batch_rows = rows if rows < self.rows_per_batch else None
            if self._loader.num_workers:
                progress.arrive(replace(start, steps=step + 1), is_last=self.end_of_dataloader)
            yield batch
        progress.end_loop()
