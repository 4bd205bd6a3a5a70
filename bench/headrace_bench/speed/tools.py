"""Measuring with Kafka's own performance tools, as a check that is independent of our generator."""

import re
import subprocess

from headrace.errors import Error
from headrace.units import KIB
from headrace_bench.harness.kafka import java
from headrace_bench.speed.contenders import Contender
from headrace_bench.speed.load_generator import Figures
from headrace_bench.speed.trials import Entries, Turns

PRODUCER_SETTINGS = ("acks=all", "linger.ms=5", "batch.size=131072")
_PARTITIONS = 4
_PRODUCED = re.compile(r"([\d.]+) records/sec.* (\d+) ms 50th.* (\d+) ms 99th")


def perf_tools(turns: Turns, total_bytes: int) -> tuple[Entries, Entries]:
    """Return the results of `ProducerPerformance` and of `ConsumerPerformance`."""
    count = total_bytes // KIB
    with turns.topics(_PARTITIONS) as topics:

        def tool(name: str, contender: Contender, *arguments: str) -> str:
            where = ("--bootstrap-server", contender.address, "--topic", topics[contender].name)
            command = java(f"org.apache.kafka.tools.{name}", *where, f"--num-records={count}")
            done = subprocess.run([*command, *arguments], capture_output=True, text=True)
            if done.returncode or "WARNING" in done.stdout:
                raise Error(f"{name} failed: {' '.join((done.stdout + done.stderr).split())[:300]}")
            return done.stdout.strip().splitlines()[-1]

        def produce(contender: Contender) -> Figures:
            settings = ("--throughput=-1", "--command-property", *PRODUCER_SETTINGS)
            line = tool("ProducerPerformance", contender, f"--record-size={KIB}", *settings)
            if not (found := _PRODUCED.search(line)):
                raise Error(f"cannot make sense of ProducerPerformance's {line!r}")
            records_per_s, p50_ms, p99_ms = map(float, found.groups())
            return {"mb_per_s": records_per_s * KIB / 1e6, "p50_ms": p50_ms, "p99_ms": p99_ms}

        def consume(contender: Contender) -> Figures:
            # The last column is records a second, excluding the time taken to join the group.
            line = tool("ConsumerPerformance", contender)
            return {"mb_per_s": float(line.split(",")[-1]) * KIB / 1e6}

        return turns.take(produce, 2 * total_bytes), turns.take(consume)
