"""The cases for events, their results, and printing them."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

import headrace
from headrace.cli.output import print_table
from headrace.units import GIB, format_size
from headrace_bench.events import latencies, rates
from headrace_bench.events.formats import FORMATS, Format, codec_of, encoded_events, write_events
from headrace_bench.harness.headrace import Headrace
from headrace_bench.machine import Machine, describe_machine
from headrace_bench.processes import in_processes

Say = Callable[[str], None]


class _Plan(NamedTuple):
    records: int
    """The size of a topic whose epochs are timed. Ten times this shows how that scales."""
    consumed_records: int
    repeats: int
    json_bytes: int
    following_s: float


_FULL = _Plan(1_000_000, 100_000, repeats=3, json_bytes=10**9, following_s=15)
_QUICK = _Plan(50_000, 10_000, repeats=1, json_bytes=10**7, following_s=1)


@dataclass(frozen=True)
class FormatRates:
    """Medians, in rows a second."""

    format: str
    consumer: float
    first_epoch: float
    later_epochs: float
    table: float
    """The later epochs of the same rows, stored as a table."""


@dataclass(frozen=True)
class Size:
    """What a first epoch of so many Avro records takes."""

    records: int
    seconds: float
    trainer_mb: float
    """The growth of the trainer's private memory."""
    broker_mb: float
    """The private memory of the broker and its child processes afterwards."""


@dataclass(frozen=True)
class EventResults:
    machine: Machine
    hot_tier: str
    formats: list[FormatRates]
    follower_p50_ms: float
    follower_p99_ms: float
    opened_json_bytes: int
    opening_s: float
    worst_acknowledgement_ms: float
    worst_acknowledgement_alone_ms: float
    sizes: list[Size]


def compare_events(folder: Path, *, quick: bool, say: Say) -> EventResults:
    plan = _QUICK if quick else _FULL
    with Headrace(folder / "broker", hot_size=GIB) as broker:
        contest = _Contest(broker, plan)
        formats = []
        for format in FORMATS:
            say(f"Events: {format}")
            formats.append(contest.rates(format))
        say("Events: following")
        codec = codec_of("avro", contest.registry_url, "live")
        p50, p99 = latencies.follower_delays_ms(broker.address, "live", codec, plan.following_s)
        say(f"Events: opening {format_size(plan.json_bytes)} of JSON")
        opening = contest.opening()
        say("Events: ten times the records")
        sizes = [contest.size(plan.records * times) for times in (1, 10)]
        hot_tier = broker.report()["hot_tier"]["kind"]
    return EventResults(
        describe_machine(), hot_tier, formats, p50, p99, plan.json_bytes, *opening, sizes
    )


class _Contest:
    """Each measurement has a new topic, so that nothing of it has been decoded before."""

    def __init__(self, broker: Headrace, plan: _Plan) -> None:
        self.registry_url = f"http://{broker.host}:{broker.http_port}/registry"
        self._broker = broker
        self._address = broker.address
        self._admin = headrace.Admin(broker.address)
        self._plan = plan

    def _values(self, format: Format) -> list[bytes]:
        return encoded_events(codec_of(format, self.registry_url, format))

    def _write(self, format: Format, values: list[bytes], count: int) -> None:
        write_events(self._address, format, values, count)
        self._broker.wait_until_spilled()

    def rates(self, format: Format) -> FormatRates:
        address, plan, values, trials = self._address, self._plan, self._values(format), []
        for _ in range(plan.repeats):
            self._write(format, values, plan.records)
            ours = rates.time_stream(address, format, format)
            peer = rates.time_consumer(
                address, self.registry_url, format, format, plan.consumed_records
            )
            with headrace.Producer(address) as producer:
                producer.send_table("table", headrace.read_table(address, format, decode=format))
            self._broker.wait_until_spilled()
            trials.append((peer, *ours, rates.time_stream(address, "table", None).later))
            for topic in (format, "table"):
                self._admin.delete_topic(topic)
        return FormatRates(format, *map(statistics.median, zip(*trials, strict=True)))

    def opening(self) -> tuple[float, float, float]:
        """Return the time to open, and the worst acknowledgement then and for as long after."""
        values = self._values("json")
        self._write("json", values, self._plan.json_bytes * len(values) // sum(map(len, values)))

        def open_stream() -> None:
            headrace.Stream(self._address, "json", batch_size=1, decode="json").close()

        started = time.perf_counter()
        worst_ms = latencies.worst_acknowledgement_ms(self._address, open_stream)
        opening_s = time.perf_counter() - started
        alone_ms = latencies.worst_acknowledgement_ms(self._address, partial(time.sleep, opening_s))
        self._admin.delete_topic("json")
        return opening_s, worst_ms, alone_ms

    def size(self, records: int) -> Size:
        self._write("avro", self._values("avro"), records)
        first_epoch = partial(rates.time_stream, once=True)
        [epochs], trainer_mb = in_processes(first_epoch, [(self._address, "avro", "avro")])
        broker = psutil.Process(self._broker.process.pid)
        usages = (each.memory_info() for each in (broker, *broker.children()))
        broker_mb = sum(each.rss - each.shared for each in usages) / 1e6
        self._admin.delete_topic("avro")
        return Size(records, records / epochs.first, trainer_mb, broker_mb)


def print_events(results: EventResults) -> None:
    headings = ["events", "consumer", "first epoch", "ratio", "later epochs", "as a table", "ratio"]
    lines = [
        [
            each.format,
            round(each.consumer),
            round(each.first_epoch),
            f"{each.first_epoch / each.consumer:.1f}x",
            round(each.later_epochs),
            round(each.table),
            f"{each.later_epochs / each.table:.2f}x",
        ]
        for each in results.formats
    ]
    print_table(headings, lines)
    print(
        f"\nAt {latencies.EVENTS_PER_S:,} events/s, one reaches a following trainer in "
        f"{results.follower_p50_ms:.0f} ms, or {results.follower_p99_ms:.0f} ms at p99."
        f"\nA stream opens on {results.opened_json_bytes / 1e6:,.0f} MB of JSON in "
        f"{results.opening_s:.1f} s. Another producer's worst acknowledgement is then "
        f"{results.worst_acknowledgement_ms:.0f} ms, and otherwise "
        f"{results.worst_acknowledgement_alone_ms:.0f} ms."
    )
    for size in results.sizes:
        print(
            f"A first epoch of {size.records:,} Avro records takes {size.seconds:.1f} s, "
            f"{size.trainer_mb:,.0f} MB in the trainer and {size.broker_mb:,.0f} MB in the broker."
        )
    print(f"{results.machine}. Rates are rows/s, and the hot tier is {results.hot_tier}.")
