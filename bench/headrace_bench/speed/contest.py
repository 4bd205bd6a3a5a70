"""The scenarios of `headrace bench broker`, and Headrace's target in each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from headrace.connection.bootstrap import Bootstrap
from headrace.connection.credentials import Credentials
from headrace.errors import InvalidArgument, did_you_mean
from headrace.units import GIB, KIB, MIB, format_size
from headrace_bench.harness import kafka
from headrace_bench.harness.certificate import self_signed
from headrace_bench.harness.headrace import Headrace
from headrace_bench.machine import describe_machine
from headrace_bench.speed import footprint, real_clients, tables, trials
from headrace_bench.speed.contenders import KAFKA_SETTINGS, Contender, own_mb
from headrace_bench.speed.limits import DISK_WRITE, measure_limits
from headrace_bench.speed.real_clients import ClientWorkload
from headrace_bench.speed.results import CONTROL, OURS, PEER, Entry, Scenario, SpeedResults, Target
from headrace_bench.speed.tools import PRODUCER_SETTINGS, perf_tools
from headrace_bench.speed.trials import Entries, Turns
from headrace_bench.speed.wide_fetch import APPENDS, wide_fetch
from headrace_bench.speed.workload import ProduceWorkload

PARTS = (
    *("burst", "shapes", "synced", "sustained", "read"),
    *("wide", "latency", "clients", "ramp", "tls", "tools", "tables", "start"),
)
_ANYWHERE = ("burst", "shapes", "synced", "read", "latency", "clients", "ramp", "tools")
"""The parts that need nothing of a broker but its address."""
_SLOW_PARTS = ("wide", "ramp", "tls", "tools")
_NOT_BEHIND = Target("mb_per_s", 1, within_spread=True)
_AHEAD = Target("mb_per_s", 1.1)
_P99 = Target("p99_ms", 1)
_RAMP_RECORDS_PER_S = (10_000, 20_000, 40_000, 80_000, 160_000, 320_000)
_SATURATED = 0.9
"""A broker is saturated when less than this share of the offered rate is delivered."""
_PEM = "loopback.pem"
_SHARED_MEMORY = Path("/dev/shm")


def check_parts(parts: Sequence[str], known: Sequence[str]) -> None:
    for part in (part for part in parts if part not in known):
        fix = did_you_mean(part, known) or f"use {', '.join(known)}"
        raise InvalidArgument(f"{part!r} is not a part of this benchmark; {fix}")


class SpeedPlan(NamedTuple):
    """The sizes, repeats and parts of one run of the benchmark."""

    hot_bytes: int
    warm_ups: int
    repeats: int
    many_partitions: int
    has_control: bool
    """Whether bursts also go to a Kafka on /dev/shm, to show what memory alone gains."""
    warming_bytes: int
    """A warm-up run's bytes in single-record batches. One of 16 KiB batches has 16 times this."""
    most_warming_runs: int
    clients_s: float
    """How long real clients offer records in each run."""
    parts: Sequence[str] = PARTS

    def only(self, parts: Sequence[str]) -> "SpeedPlan":
        check_parts(parts, PARTS)
        return self._replace(parts=parts or self.parts)


FULL = SpeedPlan(
    GIB,
    warm_ups=1,
    repeats=5,
    many_partitions=2000,
    has_control=True,
    warming_bytes=12 * MIB,
    most_warming_runs=15,
    clients_s=4,
)
QUICK = SpeedPlan(
    256 * MIB, 0, 3, 200, False, 8 * MIB, 4, 1, [part for part in PARTS if part not in _SLOW_PARTS]
)


def compare(
    plan: SpeedPlan, folder: Path, say: Callable[[str], None], address: str | None = None
) -> SpeedResults:
    """Measure Headrace and Kafka or, given an `address`, only the cluster that runs there."""
    if address:
        Bootstrap(address).check()
    else:
        kafka.libraries()
    say("The machine's own limits")
    limits = measure_limits(folder, plan.hot_bytes)
    with _contenders(plan, folder, address) as (contenders, versions, hot_tier):
        results = SpeedResults(describe_machine(), versions, hot_tier, plan.hot_bytes, limits)
        turns = Turns(contenders[:2], plan.warm_ups, plan.repeats, say)
        contest = _SpeedRun(plan, folder, turns, contenders, results)
        contest.warm_up()
        for part in PARTS:
            if part in plan.parts and (part in _ANYWHERE or not address):
                say(part.capitalize())
                getattr(contest, part)()
    return results


@contextmanager
def _contenders(
    plan: SpeedPlan, folder: Path, address: str | None
) -> Iterator[tuple[list[Contender], dict[str, str], str]]:
    if address:
        yield [Contender(address, address)], {}, "none of its own"
        return
    with ExitStack() as stack:
        ours = stack.enter_context(Headrace(folder / "headrace", hot_size=plan.hot_bytes))
        kind = ours.report()["hot_tier"]["kind"]
        contenders = [Contender(OURS, ours.address, f"hot, {kind}", "1 s", ours, ours.data_dir)]
        pem = self_signed(folder / _PEM) if "tls" in plan.parts else None
        places = {PEER: (folder / "kafka", "page cache")}
        if plan.has_control and "burst" in plan.parts and _SHARED_MEMORY.is_dir():
            memory = stack.enter_context(TemporaryDirectory(".bench", "kafka-", _SHARED_MEMORY))
            places[CONTROL] = (Path(memory), "memory alone")
        for name, (place, durability) in places.items():
            peer = stack.enter_context(kafka.Kafka(place, KAFKA_SETTINGS, tls_pem=pem))
            contenders.append(Contender(name, peer.address, durability, "no bound", peer, place))
        yield contenders, {OURS: version("headrace"), PEER: kafka.VERSION}, kind


@dataclass(frozen=True)
class _SpeedRun:
    """One run of the benchmark. `compare` calls the method named by each of `PARTS`.

    `turns` has the two main contenders, and `everyone` also has the Kafka on /dev/shm, if any.
    """

    plan: SpeedPlan
    folder: Path
    turns: Turns
    everyone: Sequence[Contender]
    results: SpeedResults

    @property
    def small(self) -> ProduceWorkload:
        return ProduceWorkload(total_bytes=self.plan.hot_bytes // 4)

    @property
    def large(self) -> ProduceWorkload:
        return ProduceWorkload(total_bytes=self.plan.hot_bytes // 2, batch_bytes=MIB)

    @property
    def many(self) -> ProduceWorkload:
        return replace(self.small, partitions=self.plan.many_partitions)

    @property
    def single(self) -> ProduceWorkload:
        return ProduceWorkload(
            total_bytes=self.plan.hot_bytes // 128, record_bytes=100, batch_bytes=0
        )

    @property
    def few_turns(self) -> Turns:
        return replace(self.turns, warm_ups=0, repeats=min(self.plan.repeats, 3))

    def _add(self, group: str, name: str, how: object, entries: Entries, *targets: Target) -> None:
        if isinstance(how, ProduceWorkload):
            how = f"{format_size(how.total_bytes)} of {how}"
        judged = targets if self.turns.contenders[0].process else ()
        self.results.add(Scenario(group, name, str(how), entries), *judged)

    def _find(self, name: str) -> Scenario | None:
        return next((each for each in self.results.scenarios if each.name == name), None)

    def warm_up(self) -> None:
        plan, turns = self.plan, replace(self.turns, contenders=self.everyone)
        turns.say("Warming up")
        for load, share in ((self.single, 1), (self.small, 16)):
            warming = replace(load, total_bytes=share * plan.warming_bytes)
            trials.warm(turns, warming, plan.most_warming_runs)
        if "shapes" in plan.parts:  # Kafka checks compressed batches with other code.
            warming = replace(self.small, total_bytes=16 * plan.warming_bytes, codec="lz4")
            trials.warm(self.turns, warming, plan.most_warming_runs)
        fetching = ProduceWorkload(total_bytes=5 * plan.warming_bytes)
        trials.latency(replace(turns, warm_ups=2, repeats=0), fetching, 30e6)

    def burst(self) -> None:
        turns = replace(self.turns, contenders=self.everyone)
        for name, load, target in (
            ("16 KiB batches", self.small, Target("mb_per_s", 3)),
            ("1 MiB batches", self.large, Target("mb_per_s", 2.5)),
            ("single records", self.single, Target("requests_per_s", 3)),
        ):
            self._add("Burst", name, load, trials.burst(turns, load), target, _P99)

    def shapes(self) -> None:
        small, many = self.small, self.many
        big_records = replace(self.large, record_bytes=100 * KIB, partitions=1, connections=1)
        for name, load, ratio in (
            ("100 KiB records", big_records, 1.5),
            ("idempotent", replace(small, record_bytes=100, partitions=100, idempotent=True), 1.5),
            (f"{many.partitions:,} partitions", many, 1.5),
            ("200 connections", replace(small, partitions=100, connections=200), 1.5),
            ("lz4", replace(small, codec="lz4"), 1.1),
            ("zstd", replace(small, codec="zstd", batch_bytes=MIB), 1.1),
        ):
            self.turns.say(f" {name}")
            entries = trials.burst(self.turns, load)
            self._add("Burst", name, load, entries, Target("mb_per_s", ratio), _P99)

    def synced(self) -> None:
        load = replace(self.single, record_bytes=KIB, partitions=32, connections=32, in_flight=1)
        entries = trials.burst(self.turns, load, synced=True)
        self._add("Every write synced", "32 producers", load, entries, Target("requests_per_s", 3))

    def sustained(self) -> None:
        load = replace(self.large, total_bytes=4 * self.plan.hot_bytes)
        entries = trials.sustained(self.few_turns, load)
        target = _AHEAD._replace(limit=DISK_WRITE)
        self._add("Sustained", "until on disk", load, entries, target, _P99)

    def read(self) -> None:
        load, rate = replace(self.small, total_bytes=self.large.total_bytes), 20e6
        self._add("Read", "tail", load, trials.tail_read(self.turns, load), _AHEAD)
        entries = trials.tail_read(self.few_turns, self.small, groups=3, after=self.many)
        how = f"{self.small}, written just after {self.many.partitions:,} other partitions"
        self._add("Read", "tail, by three groups", how, entries, _AHEAD)
        if self.turns.contenders[0].data_dir:
            entries = trials.catch_up(self.turns, self.large, self.plan.hot_bytes, rate)
            how = f"{self.large}, from disk; latency is of writers at {rate / 1e6:.0f} MB/s"
            self._add("Read", "catch-up", how, entries, _AHEAD, _P99)

    def wide(self) -> None:
        # Kafka makes at most 10,000 metadata records at once, and one of them is the topic's.
        partitions = 5 * self.plan.many_partitions - 1
        how = f"{APPENDS} appends of one record, each fetched by a consumer of all the partitions"
        group = f"Fetching {partitions:,} partitions"
        with_session, without = wide_fetch(self.turns, partitions)
        self._add(group, "with a session", how, with_session, Target("cpu_ms", 2))
        self._add(group, "without", how, without, Target("cpu_ms", 10))

    def latency(self) -> None:
        top = self._find("16 KiB batches")
        rates = top.entries if top else trials.burst(self.few_turns, self.small)
        mb_per_s = rates[self.turns.contenders[-1].name].median("mb_per_s") / 2
        entries = trials.latency(self.turns, self.small, mb_per_s * 1e6)
        how = f"{mb_per_s:,.0f} MB/s offered, half of Kafka's top rate: {self.small}"
        self._add("Latency", "produce to consume", how, entries, _P99)

    def clients(self) -> None:
        load = ClientWorkload(records_per_s=5000, duration_s=self.plan.clients_s, groups=2)
        turns = replace(self.turns, warm_ups=3 * self.plan.warm_ups)
        entries = real_clients.measure(turns, load)
        self._add("Real clients", "at a fixed rate", load, entries, Target("cores", 0.4), _P99)

    def ramp(self) -> None:
        """Double the offered rate until every broker is saturated."""
        for step, records_per_s in enumerate(_RAMP_RECORDS_PER_S):
            self.turns.say(f" {records_per_s:,} records/s")
            load = ClientWorkload(records_per_s=records_per_s, duration_s=self.plan.clients_s)
            turns = replace(self.few_turns, warm_ups=0 if step else self.plan.warm_ups)
            entries = real_clients.measure(turns, load)
            self._add("Latency against rate", f"{records_per_s:,} records/s", load, entries)
            offered_mb_per_s = records_per_s * load.record_bytes / 1e6
            best = max(entry.median("mb_per_s") for entry in entries.values())
            if best < _SATURATED * offered_mb_per_s:
                break

    def tls(self) -> None:
        """Offer more than TLS can carry. A broker with a certificate serves nothing else."""
        pem, peer = self.folder / _PEM, self.everyone[1]
        assert isinstance(peer.process, kafka.Kafka)
        load = ClientWorkload(
            records_per_s=125_000,
            duration_s=self.plan.clients_s / 16,
            record_bytes=16 * KIB,
            partitions=4,
        )
        with Headrace(self.folder / "tls", hot_size=self.plan.hot_bytes, tls_cert=pem) as broker:
            broker.credentials = Credentials(ca_file=pem)
            ours = replace(self.everyone[0], address=broker.address, process=broker)
            trust = {"security.protocol": "SSL", "ssl.ca.location": str(pem)}
            configs = {
                ours: trust | {"bootstrap.servers": ours.address},
                peer: trust | {"bootstrap.servers": peer.process.tls_address},
            }
            turns = replace(self.turns, contenders=[ours, peer], warm_ups=2 * self.plan.warm_ups)
            entries = real_clients.measure(turns, load, configs)
        self._add("Real clients", "with TLS, saturated", load, entries, _NOT_BEHIND)

    def tools(self) -> None:
        produced, consumed = perf_tools(self.few_turns, size_bytes := self.large.total_bytes)
        how = f"{format_size(size_bytes)} of 1 KiB records, 4 partitions"
        settings = f"{how}, {' '.join(PRODUCER_SETTINGS)}"
        self._add("Kafka's own tools", "producer", settings, produced, _NOT_BEHIND)
        self._add("Kafka's own tools", "consumer", how, consumed, _AHEAD)

    def tables(self) -> None:
        ours, table = self.everyone[0], tables.make_table(self.small.total_bytes)
        how = f"{format_size(table.nbytes)} in {table.num_columns} columns of floats"
        entries = tables.sending(ours, table, self.plan.repeats)
        self._add("Tables", "writing", how, entries, Target("mb_per_s", 0.7))
        entries = tables.second_epoch(ours, table, self.plan.hot_bytes)
        self._add("Tables", "spilled, then read twice", how, entries, Target("disk_share", 0.01))

    def start(self) -> None:
        hot_bytes, repeats = self.plan.hot_bytes, 3 if self.plan.warm_ups else 1
        entries = {
            each.name: Entry(runs={"busy_mb": [own_mb(each.process)]})
            for each in self.turns.contenders
            if each.process
        }
        how = "resident memory, outside the hot tier and the page cache"
        self._add("Memory", "after the other parts", how, entries, Target("busy_mb", 1 / 4))
        entries = footprint.empty_starts(self.folder, hot_bytes, repeats)
        targets = Target("ready_s", 1 / 4), Target("idle_mb", 1 / 4)
        self._add("Start", "empty", "resident memory, outside the hot tier", entries, *targets)
        load = replace(self.large, total_bytes=4 * hot_bytes)
        entries = footprint.restarts(self.folder, hot_bytes, load, self.plan.repeats)
        level = Target("ready_s", 1, within_spread=True)
        self._add("Start", "again", "Headrace, after a clean stop", entries, level)
