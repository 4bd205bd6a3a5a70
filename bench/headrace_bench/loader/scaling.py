"""How `Stream` behaves as a topic grows, and when a filter rules most of it out."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

import headrace
from headrace_bench.processes import in_processes

_COLUMNS = 14
_ROWS_PER_BLOCK = 8000
_REPEATS = 5


@dataclass(frozen=True)
class Scaling:
    """The times of a full and a filtered scan, and how start-up and memory grow with a topic.

    Each pair is for a topic of a tenth of the blocks, and then for one of all of them. The shuffle
    window is small enough that both topics fill it many times.
    """

    blocks: int
    full_scan_s: float
    one_percent_s: float
    first_batch_s: tuple[float, float]
    peak_memory_mb: tuple[float, float]


def measure_scaling(address: str, blocks: int) -> Scaling:
    with headrace.Producer(address) as producer:
        for topic, count in (("tenth", blocks // 10), ("whole", blocks)):
            for block in range(count):
                ids = np.arange(block * _ROWS_PER_BLOCK, (block + 1) * _ROWS_PER_BLOCK)
                producer.send_table(topic, {f"c{n}": ids for n in range(_COLUMNS)})
    hundredth = blocks * _ROWS_PER_BLOCK // 100
    # Each repeat has a different filter, so that the broker cannot reuse its cached row counts.
    filters = [
        [("c0", ">=", at), ("c0", "<", at + hundredth)]
        for at in range(hundredth, 100 * hundredth, 16 * hundredth)
    ]
    [scans], _ = in_processes(
        _scans, [(address, [f for each in filters[: _REPEATS + 1] for f in (None, each)])]
    )
    full_s, filtered_s = (statistics.median(scans[first::2][1:]) for first in (0, 1))
    starts, memory = [], []
    for topic in ("tenth", "whole"):
        runs = [
            in_processes(_epoch, [(address, topic, {"shuffle": True, "shuffle_memory": "8MiB"})])
            for _ in range(3)
        ]
        starts.append(statistics.median(times[0][0] for times, _ in runs))
        memory.append(statistics.median(peak_mb for _, peak_mb in runs))
    for topic in ("tenth", "whole"):
        headrace.Admin(address).delete_topic(topic)
    return Scaling(blocks, full_s, filtered_s, (starts[0], starts[1]), (memory[0], memory[1]))


def _scans(address: str, filters: list[Any]) -> list[float]:
    return [_epoch(address, "whole", {"filters": each})[1] for each in filters]


def _epoch(address: str, topic: str, options: dict[str, Any]) -> tuple[float, float]:
    """Return the seconds to the first batch and to the last, opening included."""
    started, first_s = time.perf_counter(), 0.0
    with headrace.Stream(address, topic, batch_size=4096, **options) as stream:
        for batch in stream:
            first_s = first_s or time.perf_counter() - started
            for values in batch.values():
                values.max()
        return first_s, time.perf_counter() - started
