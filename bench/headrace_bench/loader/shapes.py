"""`Stream` alone, on data of awkward shapes, and with each option that changes a batch's rows."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa

import headrace
from headrace_bench.harness.headrace import Headrace
from headrace_bench.loader.comparison import Comparison, in_turns
from headrace_bench.processes import in_processes


class _Epoch(NamedTuple):
    """One epoch's measurements, which include opening the stream."""

    first_batch_s: float
    elapsed_s: float
    cpu_s: float
    size_bytes: int
    classes: float
    """The mean number of distinct labels in a batch."""
    memory_mb: float = 0


class Shapes:
    """The cases, each of which writes its topics and deletes them."""

    def __init__(self, broker: Headrace, *, scale: float, turns: int) -> None:
        self._broker, self._scale, self._turns = broker, scale, turns
        self._random = np.random.default_rng(0)

    def compare(self) -> Iterator[Comparison]:
        cases = (self._sorted, self._small_tables, self._wide_tables, self._options, self._tokens)
        for case in (*cases, self._clustered):
            yield from case()
            for topic in (admin := headrace.Admin(self._broker.address)).list_topics():
                admin.delete_topic(topic.name)

    def _store(self, topic: str, tables: Iterator[Any] | list[Any]) -> None:
        with headrace.Producer(self._broker.address) as producer:
            for table in tables:
                producer.send_table(topic, table)
        self._broker.wait_until_spilled()

    def _epoch(self, topic: Any, **options: Any) -> _Epoch:
        """Read an epoch in a new process. Its CPU time includes the broker's and its workers'."""
        before_s = _cpu_s(self._broker)
        [epoch], memory_mb = in_processes(_read, [(self._broker.address, topic, options)])
        broker_s = _cpu_s(self._broker) - before_s
        return epoch._replace(cpu_s=epoch.cpu_s + broker_s, memory_mb=memory_mb)

    def _sorted(self) -> Iterator[Comparison]:
        """Rows of 3 KB sorted into 100 classes, and then ten and twenty times as many."""
        pixels = self._random.integers(256, size=(500, 3000), dtype=np.uint8)
        for tables in (round(count * self._scale) for count in (100, 1000, 2000)):
            rows, topic = 500 * tables, f"sorted-{tables}"
            labels = np.arange(rows) * 100 // rows
            self._store(topic, ({"x": pixels, "label": each} for each in np.split(labels, tables)))
            full = self._random.permutation(labels)[: rows // 256 * 256].reshape(-1, 256)
            ideal = statistics.mean(len(set(batch)) for batch in full.tolist())
            for transport in ("local", "network"):
                epoch = self._epoch(topic, batch_size=256, shuffle=True, transport=transport)
                yield Comparison(f"memory for {rows:,} rows, {transport}", "MB", epoch.memory_mb)
            less = {"shuffle_memory": "32MiB", "transport": "network"}
            memory_mb = self._epoch(topic, batch_size=256, shuffle=True, **less).memory_mb
            yield Comparison(f"memory for {rows:,} rows, network, at 32MiB", "MB", memory_mb)
            case = f"classes in a batch, of {rows:,} sorted rows"
            yield Comparison(case, "classes", epoch.classes, "a full shuffle", ideal)
            headrace.Admin(self._broker.address).delete_topic(topic)

    def _small_tables(self) -> Iterator[Comparison]:
        count = int(200_000 * self._scale)
        users = self._random.integers(10**6, size=5 * count)
        table = pa.table({"user": users, "x": self._random.random(5 * count), "click": users % 2})
        self._store("small", (table.slice(at, 5) for at in range(0, 5 * count, 5)))
        case = f"{count:,} tables of 5 rows"
        epoch = self._epoch("small", shuffle=True)
        yield Comparison(f"{case}: first shuffled batch", "s", epoch.first_batch_s)
        yield Comparison(f"{case}: first shuffled epoch", "s", epoch.elapsed_s)
        epoch = self._epoch("small", filters=[("click", "==", 1)], opens_only=True)
        yield Comparison(f"{case}: opening with a filter", "CPU s", epoch.cpu_s)

    def _wide_tables(self) -> Iterator[Comparison]:
        values = self._random.random(int(40_000 * self._scale), np.float32)
        for width in (2000, 200):
            self._store(f"wide-{width}", [{f"c{n}": values for n in range(width)}])

        def cpu_s(width: int, *, shuffle: bool) -> float:
            return self._epoch(f"wide-{width}", batch_size=1024, shuffle=shuffle).cpu_s

        for order, shuffle in (("shuffled", True), ("in order", False)):
            measures = {str(width): partial(cpu_s, width, shuffle=shuffle) for width in (2000, 200)}
            wide, narrow = in_turns(measures, self._turns).values()
            yield Comparison(f"2,000 columns, {order}", "CPU s", wide, "200 columns", narrow)

    def _options(self) -> Iterator[Comparison]:
        rows = int(65_536 * self._scale)
        images = self._random.integers(256, size=(rows, 3, 32, 32), dtype=np.uint8)
        for topic in ("a", "b"):
            self._store(topic, [{"image": images, "user": np.arange(rows)}])
        bounds = iter(np.linspace(0.9, 0.89, 10))  # The broker reuses counts only for `resplit`.
        yield from self._beside_plain(
            "images",
            partial(self._epoch, "a", batch_size=64, shuffle=True),
            split=lambda: self._epoch(
                "a", batch_size=64, shuffle=True, split=("user", 0, next(bounds))
            ),
            resplit=partial(self._epoch, "a", batch_size=64, shuffle=True, split=("user", 0, 0.9)),
            mix=partial(self._epoch, {"a": 0.7, "b": 0.3}, batch_size=64, shuffle=True),
        )

    def _tokens(self) -> Iterator[Comparison]:
        ends = np.cumsum([0, *self._random.integers(1, 1000, int(100_000 * self._scale))])
        tokens = self._random.integers(50_000, size=ends[-1], dtype=np.int32)
        self._store("text", [{"tokens": pa.ListArray.from_arrays(ends, tokens)}])
        read, stored_bytes = partial(self._epoch, "text", shuffle=True), tokens.nbytes
        pack = headrace.Pack("tokens", length=4096, eos=2)
        yield from self._beside_plain(
            "tokens",
            lambda: read(batch_size=256)._replace(size_bytes=stored_bytes),
            offsets=lambda: read(batch_size=256, lists="offsets")._replace(size_bytes=stored_bytes),
            pack=lambda: read(batch_size=32, pack=pack)._replace(size_bytes=stored_bytes),
        )

    def _beside_plain(
        self, data: str, plain: Callable[[], _Epoch], **others: Callable[[], _Epoch]
    ) -> Iterator[Comparison]:
        def mb_per_s(read: Callable[[], _Epoch]) -> float:
            return (epoch := read()).size_bytes / epoch.elapsed_s / 1e6

        reads = {"plain": plain} | others
        rates = in_turns(
            {name: partial(mb_per_s, each) for name, each in reads.items()}, self._turns
        )
        for name in others:
            yield Comparison(
                f"{name}, of {data}", "MB/s", rates[name], "a plain stream", rates["plain"]
            )

    def _clustered(self) -> Iterator[Comparison]:
        """A filter that statistics can answer, which keeps a hundredth of the blocks."""
        rows = 8000 * (blocks := int(1000 * self._scale))
        ids = np.split(np.arange(rows), blocks)
        self._store("clustered", ({f"c{n}": each for n in range(14)} for each in ids))
        starts = iter(range(0, rows, rows // 16))

        def filtered() -> float:
            filters = [("c0", ">=", start := next(starts)), ("c0", "<", start + rows // 100)]
            return self._epoch("clustered", filters=filters).elapsed_s

        measures = {"some": filtered, "all": lambda: self._epoch("clustered").elapsed_s}
        some, every = in_turns(measures, self._turns).values()
        yield Comparison(
            "a filter that keeps 1% of a sorted column", "s", some, "a full scan", every
        )


def _cpu_s(broker: Headrace) -> float:
    root = psutil.Process(broker.process.pid)
    return sum(sum(each.cpu_times()[:4]) for each in (root, *root.children(recursive=True)))


def _read(address: str, topic: Any, options: dict[str, Any]) -> _Epoch:
    started, cpu_before_s = time.perf_counter(), time.process_time()
    first_s, size_bytes, classes, opens_only = 0.0, 0, [], options.pop("opens_only", False)
    options.setdefault("batch_size", 4096)
    with headrace.Stream(address, topic, **options) as stream:
        for batch in () if opens_only else stream:
            first_s = first_s or time.perf_counter() - started
            size_bytes += sum(map(_consume, batch.values()))
            if "label" in batch:
                classes.append(len(set(batch["label"].tolist())))
        elapsed_s, cpu_s = time.perf_counter() - started, time.process_time() - cpu_before_s
    return _Epoch(first_s, elapsed_s, cpu_s, size_bytes, statistics.fmean(classes[:-1] or [0]))


def _consume(column: Any) -> int:
    """Read every byte of a batch's column, and return how many there are."""
    if isinstance(column, tuple) or column.dtype == object:
        return sum(map(_consume, column))
    column.max()
    return int(column.nbytes)
