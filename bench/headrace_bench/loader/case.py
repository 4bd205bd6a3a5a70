"""One point in the benchmark's space, and what a loader must offer to be measured there."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from headrace_bench.loader.data import ENCODED, Columns, decode

WANTED_LABEL = 0


@dataclass(frozen=True)
class LoaderCase:
    data: str = "32px"
    batch_size: int = 64
    workers: int = 0
    shuffle: bool = True
    filtered: bool = False
    """Keep one label of ten."""
    ranks: int = 1
    model: bool = False
    round_trip_ms: int | None = None
    """None is the same host, and 0 is loopback."""
    source: str = ""
    """Where the broker reads it, if not in the hot tier."""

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
            f"from {self.source}" * bool(self.source),
        ]
        return ", ".join(filter(None, parts))

    def finish(self, batch: Columns) -> Columns:
        return decode(batch) if self.data in ENCODED else batch


@dataclass(frozen=True)
class DatasetLocation:
    """Where a loader keeps one dataset."""

    folder: Path
    address: str
    topic: str
    rank: int = 0


class Loader(Protocol):
    """Making one opens its data, and counts towards the time to the first batch."""

    def __init__(self, place: DatasetLocation, case: LoaderCase) -> None: ...

    @staticmethod
    def store(columns: Columns, place: DatasetLocation) -> None: ...

    def epoch(self, number: int) -> Iterable[dict[str, Any]]: ...
