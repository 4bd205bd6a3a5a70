"""`headrace bench tenants`: what a steady producer's latency loses to each of three neighbours.

Every turn measures the producer alone and then beside one neighbour, on the same broker.
"""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import confluent_kafka
import msgspec
import numpy as np

import headrace
from headrace.cli.cluster import wait_for_moves
from headrace.cli.output import print_table
from headrace.connection.bootstrap import Bootstrap
from headrace.records.batch import build_batch
from headrace.units import KIB, MIB
from headrace_bench.harness.cluster import HeadraceCluster
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.wire import PRODUCE, WireConnection, produce_fields
from headrace_bench.machine import Machine, describe_machine

_STEADY_PER_S = 500
_FLOOD_QUOTA, _TRAINER_QUOTA, _MOVE_RATE = 5 * MIB, 100 * MIB, 64 * MIB
_FLOOD_FACTOR = 10
_WARM_UP_S = 1.5
_REASSIGN = 45
_TRAINER = "headrace-trainer"


@dataclass(frozen=True)
class NeighbourRow:
    """The medians over the turns. `limit` is the neighbour's quota or rate, in bytes a second."""

    neighbour: str
    alone_p99_ms: float
    p99_ms: float
    bytes_per_s: float
    limit: float | None


@dataclass(frozen=True)
class TenantResults:
    machine: Machine
    hot_tier: str
    rows: list[NeighbourRow]


def measure(folder: Path, *, quick: bool, say: Callable[[str], None]) -> TenantResults:
    turns, steady_s = (1, 0.5) if quick else (3, 4.0)
    busy_s, spawn = steady_s + 2 * _WARM_UP_S, multiprocessing.get_context("spawn")
    settings = {"hot_size": 64 * MIB, "replication_factor": 1, "move_rate": _MOVE_RATE}
    with HeadraceCluster(folder, 1, **settings) as cluster, ProcessPoolExecutor(1, spawn) as pool:
        broker, admin = cluster.brokers[0], headrace.Admin(cluster.address)
        for topic in ("steady", "flood", "old"):
            admin.create_topic(topic)
        old_bytes = _fill(broker, round(busy_s * _MOVE_RATE / MIB))
        cluster.start(1)
        _set_quota(broker, "flood", "producer_byte_rate", _FLOOD_QUOTA)
        pool.submit(int).result()

        def replay(quota: int | None) -> Future[float]:
            _set_quota(broker, _TRAINER, "consumer_byte_rate", quota)
            return pool.submit(_replay, broker.address, broker.data_dir, busy_s)

        neighbours: dict[str, tuple[Callable[[], Future[float]], int | None]] = {
            "a tenant at ten times its quota": (
                lambda: pool.submit(_flood, broker.address, busy_s),
                _FLOOD_QUOTA,
            ),
            "a trainer replaying from disk": (lambda: replay(_TRAINER_QUOTA), _TRAINER_QUOTA),
            "that trainer with no quota": (lambda: replay(None), None),
            "a replica being moved": (
                lambda: pool.submit(_move, broker.address, old_bytes),
                _MOVE_RATE,
            ),
        }
        rows = []
        for name, (begin, limit) in neighbours.items():
            say(f"Measuring beside {name}")
            found = [_turn(broker.address, begin, steady_s) for _ in range(turns)]
            alone_ms, beside_ms, rate = map(statistics.median, zip(*found, strict=True))
            rows.append(NeighbourRow(name, alone_ms, beside_ms, rate, limit))
        return TenantResults(describe_machine(), broker.report()["hot_tier"]["kind"], rows)


def _turn(
    address: str, begin: Callable[[], Future[float]], steady_s: float
) -> tuple[float, float, float]:
    alone_ms, neighbour = _steady_p99_ms(address, steady_s), begin()
    time.sleep(_WARM_UP_S)
    return alone_ms, _steady_p99_ms(address, steady_s), neighbour.result()


def _steady_p99_ms(address: str, seconds: float) -> float:
    """Send records of 1 KiB on a schedule. A late send counts from when it was due."""
    latencies_s, began = [], time.perf_counter()
    fields = produce_fields(
        "steady", 0, build_batch([bytes(KIB)], timestamp=int(time.time() * 1e3))
    )
    with WireConnection(address) as wire:
        for number in range(int(seconds * _STEADY_PER_S)):
            due_at = began + number / _STEADY_PER_S
            if (early_s := due_at - time.perf_counter()) > 0:
                time.sleep(early_s)
                due_at = time.perf_counter()
            wire.call(PRODUCE, 9, **fields)
            latencies_s.append(time.perf_counter() - due_at)
    return 1000 * statistics.quantiles(latencies_s, n=100)[98]


def _fill(broker: Headrace, size_mib: int) -> int:
    rows = np.random.default_rng(0).integers(256, size=(256, 4 * KIB), dtype=np.uint8)
    with headrace.Producer(broker.address) as producer:
        for _ in range(size_mib):
            producer.send_table("old", {"x": rows})
    broker.wait_until_spilled()
    return size_mib * MIB


def _set_quota(broker: Headrace, client_id: str, key: str, value: int | None) -> None:
    quota = {"entity": {"client-id": client_id}, "values": {key: value}}
    Bootstrap(broker.address).call("PATCH", "quotas", body=msgspec.json.encode(quota))


def _flood(address: str, seconds: float) -> float:
    """Offer ten times the quota. Return the bytes a second that are stored, after the warm-up."""
    value, began, stored_at = bytes(10 * KIB), time.perf_counter(), []
    producer = confluent_kafka.Producer(
        {
            "bootstrap.servers": address,
            "client.id": "flood",
            "log_level": 0,
            "queue.buffering.max.kbytes": 16 * KIB,
        }
    )

    def note(error: object, _: object) -> None:
        if not error:
            stored_at.append(time.perf_counter() - began)

    offered = 0
    while (elapsed_s := time.perf_counter() - began) < seconds:
        while offered * len(value) < elapsed_s * _FLOOD_FACTOR * _FLOOD_QUOTA:
            offered += 1
            with suppress(BufferError):
                producer.produce("flood", value, on_delivery=note)
        time.sleep(0.005)
        producer.poll(0)
    count = sum(at >= _WARM_UP_S for at in stored_at)
    producer.purge()
    producer.poll(0)
    return count * len(value) / (seconds - _WARM_UP_S)


def _replay(address: str, data_dir: Path, seconds: float) -> float:
    """Read epochs over the network, each from a cold page cache. Return the bytes a second."""
    with headrace.Stream(address, "old", batch_size=256, transport="network") as stream:
        began, size_bytes = time.perf_counter(), 0
        while True:
            for path in data_dir.rglob("*.log"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            for batch in stream:
                if (elapsed_s := time.perf_counter() - began) >= seconds:
                    return size_bytes / (seconds - _WARM_UP_S)
                size_bytes += batch["x"].nbytes * (elapsed_s >= _WARM_UP_S)


def _move(address: str, size_bytes: int) -> float:
    """Copy a partition to the other broker, as a drain does, and drop the copy again."""
    began = time.perf_counter()
    with WireConnection(address) as wire, Bootstrap(address).web() as web:
        for replicas in ((0, 1), (0,)):
            elapsed_s = time.perf_counter() - began
            partitions = [{"partition_index": 0, "replicas": replicas}]
            wire.call(_REASSIGN, 0, topics=[{"name": "old", "partitions": partitions}])
            wait_for_moves(web)
    return size_bytes / elapsed_s


def print_results(results: TenantResults) -> None:
    rows = [
        (
            each.neighbour,
            f"{each.alone_p99_ms:.2f}",
            f"{each.p99_ms:.2f}",
            f"{each.p99_ms / each.alone_p99_ms:.2f}x",
            f"{each.bytes_per_s / MIB:.1f}",
            f"{each.bytes_per_s / each.limit:.0%}" if each.limit else "",
        )
        for each in results.rows
    ]
    print_table(["beside", "p99 alone, ms", "p99, ms", "ratio", "its MiB/s", "of its limit"], rows)
    print(f"\n{results.machine}. The hot tier is {results.hot_tier}.")
