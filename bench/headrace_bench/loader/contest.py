"""The cases of `headrace bench loader`, and running each loader on them.

The main cases are three datasets, shuffled and in order. The others mostly vary one setting at a
time from a baseline of shuffled 32 px images.
"""

import shutil
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import headrace
from headrace.units import GIB, MIB
from headrace_bench.events.contest import EventResults, compare_events
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.seaweed import Seaweed
from headrace_bench.loader import data, ours, peers
from headrace_bench.loader.case import DatasetLocation, Loader, LoaderCase
from headrace_bench.loader.cold import measure_cold
from headrace_bench.loader.kafka_consumer import KafkaConsumer
from headrace_bench.loader.proxy import delaying_proxy
from headrace_bench.loader.scaling import Scaling, measure_scaling
from headrace_bench.loader.trial import Trial, run_trial
from headrace_bench.machine import Machine, describe_machine

OURS, CEILING = "Headrace", "mapped file"
"""`CEILING` is the upper bound for `Stream`: the same blocks, read from a mapped file."""
LOADERS: dict[str, type[Loader]] = {
    OURS: ours.HeadraceStream,
    CEILING: ours.MappedFile,
    "DataLoader": peers.TorchDataLoader,
    "WebDataset": peers.WebDataset,
    "LitData": peers.LitData,
    "mmap-ninja": peers.MmapNinja,
    "HF datasets": peers.HuggingFace,
    "Deep Lake": peers.DeepLake,
    "Kafka consumer": KafkaConsumer,
}

_BASE = LoaderCase()
_MAIN = [
    replace(case, shuffle=shuffle)
    for case in (LoaderCase("flights", 4096), LoaderCase("224px"), _BASE)
    for shuffle in (True, False)
]
_AXES = [
    *(LoaderCase(batch_size=size) for size in (16, 128)),
    *(LoaderCase(workers=workers) for workers in (1, 2)),
    LoaderCase(filtered=True),
    LoaderCase(ranks=2),
    LoaderCase(model=True),
    *(LoaderCase(round_trip_ms=ms, model=model) for model in (False, True) for ms in (0, 17, 59)),
    LoaderCase("mnist"),
    LoaderCase("jpeg"),
]


class LoaderPlan(NamedTuple):
    """The cases, durations and sizes of one run of the benchmark."""

    cases: list[LoaderCase]
    seconds: float
    repeats: int
    """The trials of Headrace and the mapped file, which are close enough for noise to matter."""
    scale: float
    blocks: int
    hot_bytes: int


FULL = LoaderPlan(_MAIN + _AXES, seconds=1.0, repeats=3, scale=1, blocks=1000, hot_bytes=2 * GIB)
QUICK = LoaderPlan(_MAIN, seconds=0.3, repeats=1, scale=0.25, blocks=100, hot_bytes=512 * MIB)


@dataclass(frozen=True)
class LoaderRow:
    case: str
    loaders: dict[str, dict[str, float]]


@dataclass(frozen=True)
class LoaderResults:
    machine: Machine
    hot_tier: str
    rows: list[LoaderRow]
    scaling: Scaling | None
    events: EventResults | None = None


def compare(
    plan: LoaderPlan, folder: Path, images: Path | None, say: Callable[[str], None]
) -> LoaderResults:
    """Measure every loader in each of the plan's cases, and then how `Stream` scales."""
    cases = [*plan.cases, *([LoaderCase("folder")] if images else [])]
    rows = []
    with Headrace(folder / "broker", hot_size=plan.hot_bytes) as broker:
        for name, of_data in groupby(cases, key=lambda case: case.data):
            say(f"Storing {name} for every loader")
            places = _store(data.make(name, scale=plan.scale, folder=images), broker, folder / name)
            for case, trials in _run_cases(list(of_data), plan, places, broker):
                rows.append(
                    LoaderRow(str(case), {name: trial._asdict() for name, trial in trials.items()})
                )
                say(
                    f"{case}: "
                    + ", ".join(f"{n} {t.samples_per_s:,.0f}" for n, t in trials.items())
                )
            shutil.rmtree(folder / name)
            for topic in (admin := headrace.Admin(broker.address)).list_topics():
                admin.delete_topic(topic.name)
        say(f"Scanning {plan.blocks} blocks")
        scaling = measure_scaling(broker.address, plan.blocks)
        hot_tier = broker.report()["hot_tier"]["kind"]
    events = compare_events(folder / "events", quick=plan is QUICK, say=say)
    return LoaderResults(describe_machine(), hot_tier, rows, scaling, events)


def compare_cold(plan: LoaderPlan, folder: Path, say: Callable[[str], None]) -> LoaderResults:
    """Measure `Stream` alone, reading from object storage and from segment files."""
    say("Starting SeaweedFS, and storing 32px in it")
    trials: dict[LoaderCase, list[Trial]] = {}
    sizes = {"scale": plan.scale, "seconds": plan.seconds}
    with Seaweed(folder / "seaweed") as seaweed:
        for case, trial in measure_cold(seaweed, folder, **sizes, repeats=plan.repeats):
            trials.setdefault(case, []).append(trial)
            say(f"{case}: {trial.samples_per_s:,.0f}")
    rows = [LoaderRow(str(case), {OURS: _median(each)._asdict()}) for case, each in trials.items()]
    return LoaderResults(describe_machine(), "unused", rows, None)


def _store(columns: data.Columns, broker: Headrace, folder: Path) -> dict[str, DatasetLocation]:
    places = {}
    for number, (name, loader) in enumerate(LOADERS.items()):
        place = places[name] = DatasetLocation(
            folder / str(number), broker.address, f"{folder.name}-{number}"
        )
        place.folder.mkdir(parents=True)
        loader.store(columns, place)
    broker.wait_until_spilled()
    return places


def _run_cases(
    cases: list[LoaderCase], plan: LoaderPlan, places: dict[str, DatasetLocation], broker: Headrace
) -> Iterator[tuple[LoaderCase, dict[str, Trial]]]:
    for case in cases:
        if case.round_trip_ms is None:
            yield case, _run_locally(case, plan, places)
    # Only Headrace is measured with a network delay, since the loaders that read local files have
    # none. The delays are interleaved across the repeats.
    far: dict[LoaderCase, list[Trial]] = {
        case: [] for case in cases if case.round_trip_ms is not None
    }
    for case in [*far] * plan.repeats:
        with ExitStack() as stack:
            place = places[OURS]
            if case.round_trip_ms:
                proxy = delaying_proxy([broker.port, broker.http_port], case.round_trip_ms)
                place = replace(place, address=stack.enter_context(proxy))
            far[case].append(run_trial(LOADERS[OURS], place, case, plan.seconds))
    yield from ((case, {OURS: _median(trials)}) for case, trials in far.items())


def _run_locally(
    case: LoaderCase, plan: LoaderPlan, places: dict[str, DatasetLocation]
) -> dict[str, Trial]:
    # The mapped file and the Kafka consumer have no DataLoader workers to vary.
    names = [n for n in LOADERS if not (case.workers and n in (CEILING, "Kafka consumer"))]
    trials: dict[str, list[Trial]] = {name: [] for name in names}
    for name in [*names, *[n for n in (OURS, CEILING) if n in names] * (plan.repeats - 1)]:
        trials[name].append(run_trial(LOADERS[name], places[name], case, plan.seconds))
    return {name: _median(each) for name, each in trials.items()}


def _median(trials: list[Trial]) -> Trial:
    return Trial(*map(statistics.median, zip(*trials, strict=True)))
