"""How each kind of scenario is measured. All brokers stay running, and are loaded one at a time."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from time import perf_counter

from headrace_bench.speed import load_generator
from headrace_bench.speed.contenders import SYNC_EVERY_WRITE, Contender, settle
from headrace_bench.speed.load_generator import Figures
from headrace_bench.speed.results import UNITS, Entry
from headrace_bench.speed.topics import BenchTopic, scratch_topic
from headrace_bench.speed.workload import ProduceWorkload

Entries = dict[str, Entry]
_LEVEL_RUNS = 3
_LEVEL_GAIN = 1.05


def is_level(rates: Sequence[float]) -> bool:
    """Say whether none of the last few runs has beaten the earlier ones by more than a little."""
    earlier, latest = rates[:-_LEVEL_RUNS], rates[-_LEVEL_RUNS:]
    return bool(earlier) and max(latest) <= _LEVEL_GAIN * max(earlier)


@dataclass(frozen=True)
class Turns:
    """A schedule of warm-up runs and measured runs, interleaved across the contenders."""

    contenders: Sequence[Contender]
    warm_ups: int
    repeats: int
    say: Callable[[str], None]

    def take(
        self, trial: Callable[[Contender], Figures], needed_bytes: int = 0, *, synced: bool = False
    ) -> Entries:
        """Run a trial repeatedly on every contender, reversing their order in each round.

        `needed_bytes` is the memory to pre-fault before each run, and `synced` labels the entries.
        """
        entries = {each.name: each.entry(synced=synced) for each in self.contenders}
        for turn in range(-self.warm_ups, self.repeats):
            for contender in self.contenders[:: 1 if turn % 2 else -1]:
                settle(self.contenders, needed_bytes)
                figures = trial(contender)
                name, value = next(iter(figures.items()))
                label = "warm-up" if turn < 0 else f"run {turn + 1} of {self.repeats}"
                self.say(f"  {label}: {contender.name}, {value:,.4g} {UNITS[name]}")
                if turn >= 0:
                    entries[contender.name].note(figures)
        return entries

    def warm_until_level(self, trial: Callable[[Contender], Figures], most_runs: int) -> None:
        """Repeat a trial on each contender until its rate has stopped rising.

        A JVM compiles code only after many thousands of calls, and later compiles it again.
        """
        for contender in self.contenders:
            rates: list[float] = []
            while len(rates) < most_runs and not is_level(rates):
                rates.append(trial(contender)["mb_per_s"])
            shown = ", ".join(f"{rate:,.3g}" for rate in rates)
            self.say(f"  warm-up: {contender.name}, {shown} {UNITS['mb_per_s']}")

    @contextmanager
    def topics(
        self, partitions: int, config: Mapping[str, str] | None = None
    ) -> Iterator[dict[Contender, BenchTopic]]:
        """Create a temporary topic on each contender."""
        with ExitStack() as stack:
            yield {
                each: stack.enter_context(scratch_topic(each.address, partitions, config))
                for each in self.contenders
            }


def write(
    contender: Contender, topic: BenchTopic, load: ProduceWorkload
) -> tuple[load_generator.Written, Figures]:
    """Write a workload once. The CPU time includes Headrace's spill after it acknowledges."""
    before_s: list[float] = []
    written = load_generator.write(topic, load, lambda: before_s.append(contender.cpu_s()))
    contender.finish()
    cpu_s_per_gb = (contender.cpu_s() - before_s[0]) / written.size_bytes * 1e9
    return written, written.figures() | (
        {"cpu_s_per_gb": cpu_s_per_gb} if contender.process else {}
    )


def burst(turns: Turns, load: ProduceWorkload, *, synced: bool = False) -> Entries:
    """Measure the rate of acknowledgements, after one uncounted run that is read back."""
    with turns.topics(load.partitions, SYNC_EVERY_WRITE if synced else None) as topics:
        for topic in topics.values():
            load_generator.write(topic, load)
            topic.read_back(load)
        return turns.take(
            lambda each: write(each, topics[each], load)[1], 2 * load.total_bytes, synced=synced
        )


def warm(turns: Turns, load: ProduceWorkload, most_runs: int) -> None:
    with turns.topics(load.partitions) as topics:
        turns.warm_until_level(
            lambda each: load_generator.write(topics[each], load).figures(), most_runs
        )


def sustained(turns: Turns, load: ProduceWorkload) -> Entries:
    """Measure throughput from the first write until all the data is on disk."""
    timelines = {}

    def trial(contender: Contender) -> Figures:
        with scratch_topic(contender.address, load.partitions) as topic:
            written, figures = write(contender, topic, load)
            os.sync()
            mb_per_s = written.size_bytes / (perf_counter() - written.started) / 1e6
        timelines[contender.name] = written.timeline()
        del figures["requests_per_s"]
        return figures | {"mb_per_s": mb_per_s}

    entries = turns.take(trial, load.total_bytes)
    for name, entry in entries.items():
        entry.timeline.extend(timelines[name])
    return entries


def tail_read(
    turns: Turns, load: ProduceWorkload, *, groups: int = 1, after: ProduceWorkload | None = None
) -> Entries:
    """Measure fetching data that has just been written, and so is still in memory.

    `after` is a workload for another topic, which each run writes first.
    """
    with ExitStack() as stack:
        topics = stack.enter_context(turns.topics(load.partitions))
        others = stack.enter_context(turns.topics(after.partitions)) if after else {}

        def trial(contender: Contender) -> Figures:
            if after:
                load_generator.write(others[contender], after)
            starts = topics[contender].end_offsets()
            written = load_generator.write(topics[contender], load)
            settle(turns.contenders)
            before_s = contender.cpu_s()
            figures = load_generator.read(topics[contender], load, starts, groups)
            cpu_s_per_gb = (contender.cpu_s() - before_s) / (groups * written.size_bytes) * 1e9
            return figures | ({"cpu_s_per_gb": cpu_s_per_gb} if contender.process else {})

        return turns.take(trial)


def catch_up(turns: Turns, load: ProduceWorkload, hot_bytes: int, bytes_per_s: float) -> Entries:
    """Measure fetching old data from disk, and its effect on the latency of paced writers.

    The data has left both the hot tier and the page cache. Each run continues from where the last
    stopped, as a consumer would.
    """
    writing = ProduceWorkload(total_bytes=int(60 * bytes_per_s), partitions=2, connections=2)
    alone = replace(writing, total_bytes=int(bytes_per_s))
    places = {each: count(0, load.rounds * load.records_per_batch) for each in turns.contenders}
    with (
        turns.topics(load.partitions) as old,
        turns.topics(writing.partitions) as new,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as reader_process,
    ):
        for topic in old.values():
            unread_bytes = (turns.warm_ups + turns.repeats) * load.total_bytes
            load_generator.write(
                topic, replace(load, total_bytes=unread_bytes + hot_bytes * 5 // 4)
            )

        def trial(contender: Contender) -> Figures:
            quiet = load_generator.offer(new[contender], alone, bytes_per_s, consumed=False)
            contender.drop_cached_files()
            settle(turns.contenders, load.total_bytes)
            starts = dict.fromkeys(range(load.partitions), next(places[contender]))
            reading = reader_process.submit(load_generator.read, old[contender], load, starts)
            busy = load_generator.offer(
                new[contender], writing, bytes_per_s, consumed=False, until=reading.done
            )
            return reading.result() | busy | {"slowdown": busy["p99_ms"] / quiet["p99_ms"]}

        # Start the reader's process before anything is timed.
        reader_process.submit(load_generator.percentiles, [0]).result()
        return turns.take(trial)


def latency(turns: Turns, load: ProduceWorkload, bytes_per_s: float) -> Entries:
    """Measure the time from producing to fetching, at a fixed rate."""
    with turns.topics(load.partitions) as topics:
        return turns.take(
            lambda each: load_generator.offer(topics[each], load, bytes_per_s, consumed=True),
            load.total_bytes,
        )
