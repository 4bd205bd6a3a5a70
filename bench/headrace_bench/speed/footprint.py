"""How long a broker takes to start, and how much memory it uses while idle."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from headrace.units import format_size
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.kafka import Kafka
from headrace_bench.harness.process import ServerProcess
from headrace_bench.harness.wire import WireConnection
from headrace_bench.speed import load_generator
from headrace_bench.speed.contenders import KAFKA_SETTINGS, own_mb
from headrace_bench.speed.load_generator import Figures
from headrace_bench.speed.results import OURS, PEER, Entry
from headrace_bench.speed.topics import find_topic
from headrace_bench.speed.workload import ProduceWorkload

_IDLE_S = 1.0


def _start(broker: Callable[[], ServerProcess], *, idle_s: float = 0) -> Figures:
    with broker() as started:
        ready_s = time.perf_counter() - started.launched_at
        time.sleep(idle_s)
        return {"ready_s": ready_s} | ({"idle_mb": own_mb(started)} if idle_s else {})


def empty_starts(folder: Path, hot_bytes: int, repeats: int) -> dict[str, Entry]:
    """Measure starts with no data. The time to format Kafka's storage is not counted."""
    entries = {OURS: Entry(), PEER: Entry()}
    for number in range(repeats):
        ours, theirs = folder / f"ours-{number}", folder / f"theirs-{number}"
        entries[OURS].note(_start(partial(Headrace, ours, hot_size=hot_bytes), idle_s=_IDLE_S))
        entries[PEER].note(_start(partial(Kafka, theirs, KAFKA_SETTINGS), idle_s=_IDLE_S))
    return entries


def restarts(folder: Path, hot_bytes: int, load: ProduceWorkload, repeats: int) -> dict[str, Entry]:
    """Time Headrace's start after a clean stop, with all of `load` stored and with a hundredth."""
    loads = (load, replace(load, total_bytes=load.total_bytes // 100))
    starts = {}
    for each in loads:
        name = f"with {format_size(each.total_bytes)}"
        starts[name] = partial(Headrace, folder / name, hot_size=hot_bytes)
        with starts[name]() as broker, WireConnection(broker.address) as wire:
            wire.create_topic("kept", each.partitions)
            load_generator.write(find_topic(broker.address, "kept"), each)
    entries = {name: Entry() for name in starts}
    for _ in range(repeats):
        for name, start in starts.items():
            entries[name].note(_start(start))
    return entries
