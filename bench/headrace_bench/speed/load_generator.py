"""The load generator's operations on a topic: writing or reading flat out, and paced writing."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import perf_counter

from headrace.errors import Error
from headrace_bench.harness.wire import WireConnection
from headrace_bench.speed.clients import FetchClient, ProduceClient, run
from headrace_bench.speed.topics import BenchTopic
from headrace_bench.speed.workload import ProduceWorkload

Figures = dict[str, float]
"""One run's measurements, by the names in `results.UNITS`."""
TIMELINE_STEP_S = 0.1


@dataclass(frozen=True)
class Written:
    """The raw timings of one `write`."""

    started: float
    elapsed_s: float
    size_bytes: int
    answered_at: Sequence[float]
    latencies_s: Sequence[float]

    def figures(self) -> Figures:
        return {
            "mb_per_s": self.size_bytes / self.elapsed_s / 1e6,
            "requests_per_s": len(self.answered_at) / self.elapsed_s,
            **percentiles(self.latencies_s),
        }

    def timeline(self) -> list[float]:
        """Return the acknowledged MB/s in each interval of `TIMELINE_STEP_S`."""
        counts = Counter(int((at - self.started) / TIMELINE_STEP_S) for at in self.answered_at)
        mb_per_s_each = self.size_bytes / len(self.answered_at) / TIMELINE_STEP_S / 1e6
        return [counts[step] * mb_per_s_each for step in range(max(counts))]


def percentiles(latencies_s: Sequence[float]) -> Figures:
    ordered = sorted(latencies_s)
    shares = {"p50_ms": 0.5, "p99_ms": 0.99, "p999_ms": 0.999}
    return {name: ordered[int(len(ordered) * share)] * 1000 for name, share in shares.items()}


@contextmanager
def _writers(
    topic: BenchTopic, load: ProduceWorkload, interval_s: float = 0
) -> Iterator[list[ProduceClient]]:
    with ExitStack() as stack:
        yield [
            ProduceClient(
                stack.enter_context(WireConnection(lane.address)),
                topic.name,
                lane,
                load,
                interval_s,
            )
            for lane in topic.lanes(load.connections)
        ]


@contextmanager
def _readers(
    topic: BenchTopic, load: ProduceWorkload, starts: Mapping[int, int]
) -> Iterator[list[FetchClient]]:
    """Open a client for each partition, to fetch the records that one run of `load` adds to it."""
    records = load.rounds * load.records_per_batch
    with ExitStack() as stack:
        yield [
            FetchClient(
                wire, topic.name, index, load, range(starts[index], starts[index] + records)
            )
            for address, (index,) in topic.lanes(load.partitions)
            for wire in [stack.enter_context(WireConnection(address))]
        ]


def write(
    topic: BenchTopic, load: ProduceWorkload, on_start: Callable[[], object] = lambda: None
) -> Written:
    """Write as fast as the broker answers, and check the end offsets against what was sent."""
    before = sum(topic.end_offsets().values())
    with _writers(topic, load) as writers:
        on_start()
        started = perf_counter()
        for writer in writers:
            writer.started = started
        run(writers)
        elapsed_s = perf_counter() - started
    batches = sum(writer.batches for writer in writers)
    if sum(topic.end_offsets().values()) - before != batches * load.records_per_batch:
        raise Error(f"{topic.name} does not have as many records as were acknowledged")
    return Written(
        started,
        elapsed_s,
        batches * load.plain_bytes,
        [at for writer in writers for at in writer.answered_at],
        [each for writer in writers for each in writer.latencies_s()],
    )


def read(
    topic: BenchTopic, load: ProduceWorkload, starts: Mapping[int, int], groups: int = 1
) -> Figures:
    """Fetch one run of `load` as fast as possible, from each partition's offset in `starts`.

    Each of the `groups` reads all of it, at the same time.
    """
    with ExitStack() as stack:
        readers = [
            reader
            for _ in range(groups)
            for reader in stack.enter_context(_readers(topic, load, starts))
        ]
        started = perf_counter()
        run(readers)
        elapsed_s = perf_counter() - started
    size_bytes = sum(len(reader.arrived_at) for reader in readers) * load.plain_bytes
    return {"mb_per_s": size_bytes / elapsed_s / 1e6}


def offer(
    topic: BenchTopic,
    load: ProduceWorkload,
    bytes_per_s: float,
    *,
    consumed: bool,
    until: Callable[[], bool] = lambda: False,
) -> Figures:
    """Write at a fixed rate, and return latency percentiles.

    A batch's latency runs from when it was due until it is acknowledged or, with `consumed`,
    fetched. So a stall counts against every batch that it delays, which avoids coordinated
    omission. The run ends early once `until` returns True.
    """
    gap_s = load.plain_bytes / bytes_per_s
    with ExitStack() as stack:
        writers = stack.enter_context(_writers(topic, load, gap_s * load.connections))
        readers = (
            stack.enter_context(_readers(topic, load, topic.end_offsets())) if consumed else []
        )
        started = perf_counter() + 0.01
        for number, writer in enumerate(writers):
            writer.started = started + number * gap_s

        def tick() -> float:
            if until():
                for writer in writers:
                    writer.count = max(writer.due(), 1)
            return (started - perf_counter()) % gap_s

        run([*writers, *readers], tick)
    if not consumed:
        return percentiles([each for writer in writers for each in writer.latencies_s()])
    return percentiles(
        [
            at - writer.due_at(number)
            for writer, reader in zip(writers, readers, strict=True)
            for number, at in enumerate(reader.arrived_at)
        ]
    )
