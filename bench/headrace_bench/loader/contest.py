"""The cases of `headrace bench loader`, and running each loader on them.

The main cases are three datasets, shuffled and in order. The others mostly vary one setting at a
time from a baseline of shuffled 32 px images. `tiers.py` and `shapes.py` have the other parts.
"""

import shutil
import statistics
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import headrace
from headrace.units import GIB, MIB
from headrace_bench.events.contest import EventResults, compare_events
from headrace_bench.harness.headrace import Headrace
from headrace_bench.loader import data, ours, peers, tiers
from headrace_bench.loader.case import DatasetLocation, Loader, LoaderCase
from headrace_bench.loader.comparison import Comparison
from headrace_bench.loader.kafka_consumer import KafkaConsumer
from headrace_bench.loader.proxy import delaying_proxy
from headrace_bench.loader.shapes import Shapes
from headrace_bench.loader.trial import Trial, run_trial
from headrace_bench.machine import Machine, describe_machine

OURS, MAPPED, CONSUMER = "Headrace", "mapped file", "Kafka consumer"
LOADERS: dict[str, type[Loader]] = {
    OURS: ours.HeadraceStream,
    MAPPED: ours.MappedFile,
    "DataLoader": peers.TorchDataLoader,
    "mmap-ninja": peers.MmapNinja,
    "HF datasets": peers.HuggingFace,
    "LitData": peers.LitData,
    "WebDataset": peers.WebDataset,
    "Deep Lake": peers.DeepLake,
    CONSUMER: KafkaConsumer,
}
with suppress(ImportError):
    from headrace_bench.loader.mosaic import Mosaic

    LOADERS["Mosaic"] = Mosaic

_BASE = LoaderCase()
_MAIN = [
    replace(case, shuffle=shuffle)
    for case in (LoaderCase("flights", 4096), LoaderCase("224px"), _BASE)
    for shuffle in (True, False)
]
_AXES = [
    LoaderCase(workers=2),
    LoaderCase(filtered=True),
    LoaderCase(ranks=2),
    LoaderCase(model=True),
    *(LoaderCase(round_trip_ms=ms, model=model) for model in (False, True) for ms in (0, 59)),
    LoaderCase("jpeg"),
]


class LoaderPlan(NamedTuple):
    """The cases, durations and sizes of one run of the benchmark."""

    cases: list[LoaderCase]
    seconds: float
    repeats: int
    """The turns that each loader takes in each case."""
    scale: float
    hot_bytes: int


FULL = LoaderPlan(_MAIN + _AXES, seconds=0.4, repeats=3, scale=1, hot_bytes=2 * GIB)
QUICK = LoaderPlan(_MAIN, seconds=0.2, repeats=1, scale=0.1, hot_bytes=512 * MIB)


@dataclass(frozen=True)
class LoaderRow:
    case: str
    loaders: dict[str, dict[str, float]]


@dataclass
class LoaderResults:
    machine: Machine
    hot_tier: str = "unused"
    rows: list[LoaderRow] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    events: EventResults | None = None


def compare(
    plan: LoaderPlan,
    parts: Collection[str],
    folder: Path,
    images: Path | None,
    say: Callable[[str], None],
) -> LoaderResults:
    """Run some parts of the benchmark: peers, shapes, disk, network, objects and events."""
    results, scale, turns = LoaderResults(describe_machine()), plan.scale, plan.repeats
    from_files = {n: each for n, each in LOADERS.items() if n not in (OURS, MAPPED, CONSUMER)}
    for part in parts:
        say(f"Measuring {part}")
        (scratch := folder / part).mkdir()
        match part:
            case "peers" | "shapes":
                with Headrace(scratch / "broker", hot_size=plan.hot_bytes) as broker:
                    results.hot_tier = broker.report()["hot_tier"]["kind"]
                    if part == "peers":
                        results.rows += _compare_peers(plan, broker, scratch, images, say)
                    else:
                        results.comparisons += Shapes(broker, scale=scale, turns=turns).compare()
            case "disk":
                results.comparisons += tiers.compare_disk(
                    from_files, scratch, scale=scale, turns=turns
                )
            case "network":
                results.comparisons += tiers.compare_network(scratch, scale=scale, turns=turns)
            case "objects":
                results.comparisons += tiers.compare_objects(scratch, scale=scale, turns=turns)
            case "events":
                results.events = compare_events(scratch, quick=plan is QUICK, say=say)
        shutil.rmtree(scratch)
    return results


def _compare_peers(
    plan: LoaderPlan,
    broker: Headrace,
    folder: Path,
    images: Path | None,
    say: Callable[[str], None],
) -> Iterator[LoaderRow]:
    cases = [*plan.cases, *([LoaderCase("folder")] if images else [])]
    for name, of_data in groupby(cases, key=lambda case: case.data):
        say(f"Storing {name} for every loader")
        places = _store(data.make(name, scale=plan.scale, folder=images), broker, folder / name)
        for case, trials in _run_cases(list(of_data), plan, places, broker):
            yield LoaderRow(str(case), {name: trial._asdict() for name, trial in trials.items()})
            rates = (f"{name} {t.first_epoch_samples_per_s:,.0f}" for name, t in trials.items())
            say(f"{case}, first epoch: {', '.join(rates)}")
        shutil.rmtree(folder / name)
        for topic in (admin := headrace.Admin(broker.address)).list_topics():
            admin.delete_topic(topic.name)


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
    names = [n for n in LOADERS if not (case.workers and n in (MAPPED, CONSUMER))]
    trials: dict[str, list[Trial]] = {name: [] for name in names}
    for name in names * plan.repeats:
        trials[name].append(run_trial(LOADERS[name], places[name], case, plan.seconds))
    return {name: _median(each) for name, each in trials.items()}


def _median(trials: list[Trial]) -> Trial:
    return Trial(*map(statistics.median, zip(*trials, strict=True)))
