"""The configuration of one benchmark case, and the interface that every loader implements."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from headrace_bench.loader.data import ENCODED, Columns, decode

WANTED_LABEL = 0


@dataclass(frozen=True)
class LoaderCase:
    """One combination of a dataset and loader settings to measure."""

    data: str = "32px"
    batch_size: int = 64
    workers: int = 0
    shuffle: bool = True
    filtered: bool = False
    """Whether to keep only the rows with `WANTED_LABEL`, which is one label of ten."""
    ranks: int = 1
    model: bool = False
    """Whether each batch goes through a small model's forward and backward passes."""
    round_trip_ms: int | None = None
    """The simulated network delay. None uses shared memory, and 0 loopback with no delay."""

    def __str__(self) -> str:
        network = {None: "", 0: "loopback"}.get(self.round_trip_ms, f"{self.round_trip_ms} ms away")
        parts = [
            self.data,
            "shuffled" if self.shuffle else "in order",
            f"batch {self.batch_size}" * (self.batch_size not in (64, 4096)),
            f"{self.workers} worker(s)" * bool(self.workers),
            "filtered" * self.filtered,
            f"{self.ranks} ranks" * (self.ranks > 1),
            "model" * self.model,
            network,
        ]
        return ", ".join(filter(None, parts))

    def finish(self, batch: Columns) -> Columns:
        """Decode a batch's images, if the dataset holds encoded ones."""
        return decode(batch) if self.data in ENCODED else batch


@dataclass(frozen=True)
class DatasetLocation:
    """Where a loader keeps one dataset."""

    folder: Path
    address: str
    topic: str
    rank: int = 0


class Loader(Protocol):
    """A data loader under test.

    The constructor opens the dataset that `store` wrote, and counts towards the time to the first
    batch. A loader that must clean up has a `close` method too.
    """

    def __init__(self, place: DatasetLocation, case: LoaderCase) -> None: ...

    @staticmethod
    def store(columns: Columns, place: DatasetLocation) -> None: ...

    def epoch(self, number: int) -> Iterable[dict[str, Any]]: ...
