"""Round after round of kill -9, under clients that never stop, while the broker reshapes its logs.

`make kill-rounds` runs 200. The seed fixes each round's settings and delays, but not the scheduler.
"""

import os
import random
import socket
import time
from collections import Counter

import pytest

import headrace
from headrace_bench.harness.process import ServerProcess
from tests.faults.rounds.audit import Record, faults
from tests.faults.rounds.clients import (
    PARTITIONS,
    PATIENCE_S,
    PLACES,
    RETENTION_BYTES,
    TOPICS,
    Ledger,
    Reader,
    TransactionalWriter,
    Writer,
)
from tests.support.commands import eventually

SETTINGS = {"hot_size": "4MiB", "segment_size": "256KiB", "retention_check_interval": "50ms"}


@pytest.fixture
def port():
    """A port that is kept from other programs while the broker is down."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Upkeep:
    """What one run of the broker has done since it recovered, going by its files."""

    def __init__(self, broker):
        self._root = broker.data_dir / "partitions"
        with headrace.Admin(broker.address) as admin:
            self._ids = {topic.name: topic.id.replace("-", "") for topic in admin.list_topics()}
        self._before = {topic: self._files(topic) for topic in TOPICS}

    def _files(self, topic, *suffixes):
        """With their inodes, since a compacted segment keeps its name."""
        folders = self._root.glob(f"{self._ids[topic]}-*")
        files = [file for folder in folders for file in os.scandir(folder)]
        return {(f.path, f.inode()) for f in files if f.name.endswith(suffixes or ".log")}

    def counts(self):
        return {
            "segments spilled": len(self._files("kept") - self._before["kept"]),
            "segments compacted": len(self._before["compacted"] - self._files("compacted")),
            "segments expired": len(self._before["trimmed"] - self._files("trimmed")),
        }

    def is_compacting(self):
        return bool(self._files("compacted", ".draft", ".swap"))


def wait_for(condition, broker, clients):
    def holds():
        for client in clients:
            client.check()
        return condition()

    broker.wait_for(holds, "reach the moment of its kill", PATIENCE_S)


def kill_under_load(broker, clients, number, rng):
    """Kill it at any time, in the midst of a compaction, or just after one, by turns."""
    upkeep, steps = Upkeep(broker), {client: client.steps for client in clients}
    wait_for(lambda: all(client.steps > steps[client] + 1 for client in clients), broker, clients)
    moment, max_delay_s = [
        (lambda: True, 1),
        (upkeep.is_compacting, 0.02),
        (lambda: all(upkeep.counts().values()), 0.1),
    ][number % 3]
    wait_for(moment, broker, clients)
    time.sleep(rng.uniform(0, max_delay_s))
    broker.kill()
    assert broker.process.returncode == -9
    assert not [line for line in broker.log.splitlines() if "ERROR" in line or "WARN" in line]
    return upkeep.counts() | {"rounds": 1, "kills in compaction": upkeep.is_compacting()}


def kill_in_recovery(last, rng):
    """Start it again, and kill it soon after it listens, which it does before it recovers."""

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", last.port)) == 0

    with ServerProcess(last.process.args, last.data_dir.with_name("cut-short.log")) as broker:
        eventually(listens, PATIENCE_S)
        time.sleep(rng.uniform(0, 0.1))
        broker.kill()
    return {"more kills in recovery": "is ready" not in broker.log}


def audit(reader, ledger, start_offsets, end_offsets):
    reader.finish_at(end_offsets)
    for at in PLACES:
        found = faults(
            reader.read[at],
            committed=ledger.committed[at],
            aborted=ledger.aborted[at],
            start_offset=start_offsets[at],
            compacted=at[0] == "compacted",
        )
        assert list(found)[:10] == [], at


@pytest.mark.timeout(0)  # It grows with the rounds, and each wait has a deadline of its own.
def test_no_kill_makes_a_reader_see_a_wrong_history(start, port, pytestconfig, tally):
    rng, ledger, counts = random.Random(0), Ledger(), Counter()
    broker = start(port=port, **SETTINGS)
    with headrace.Admin(broker.address) as admin:
        for topic, config in TOPICS.items():
            admin.create_topic(topic, partitions=PARTITIONS, config=config)

    zeros = dict.fromkeys(PLACES, 0)
    with (
        Reader(broker.address, zeros) as live,
        Writer(broker.address, ledger, live) as plain,
        TransactionalWriter(broker.address, ledger, live) as transactional,
    ):
        for number in range(pytestconfig.getoption("--rounds")):
            counts.update(kill_under_load(broker, (plain, transactional, live), number, rng))
            if number % 4 == 0:
                counts.update(kill_in_recovery(broker, rng))
            broker = start(port=port, durability=rng.choice(["hot", "hot", "disk"]), **SETTINGS)
        plain.finish()
        transactional.finish()

        # One more kill, so that the last reader gets all from recovery and races no retention.
        broker.kill()
        broker = start(port=port, **SETTINGS | {"retention_check_interval": "1h"})
        transactional.check_offset()
        with headrace.Admin(broker.address) as admin:
            found = {(t.name, p.index): p for t in admin.list_topics() for p in t.partitions}
        starts = {at: found[at].start_offset if at[0] == "trimmed" else 0 for at in PLACES}
        ends = {at: found[at].end_offset for at in PLACES}
        audit(live, ledger, zeros, ends)
    with Reader(broker.address, starts) as last:
        audit(last, ledger, starts, ends)

    assert all(counts[f"segments {fate}"] for fate in ("spilled", "compacted", "expired"))
    assert all(found[at].size_bytes >= RETENTION_BYTES for at in PLACES if starts[at])
    gone = Counter()
    for at in PLACES:
        gone[at[0]] += len(ledger.committed[at]) - len(last.read[at])
    assert gone["compacted"] > 0 < gone["trimmed"]
    tally(
        **counts,
        **{
            "commits": transactional.ended[True],
            "aborts": transactional.ended[False],
            "records committed": sum(map(len, ledger.committed.values())),
            "aborted": sum(map(len, ledger.aborted.values())),
            "read live": sum(map(len, live.read.values())),
            "read at the end": sum(map(len, last.read.values())),
        },
    )


A, B, ABORTED, C = (Record(n, key, "w", n) for n, key in enumerate([b"j", b"k", b"j", b"k"]))


@pytest.mark.parametrize(
    ("read", "options", "kinds"),
    [
        ([A, B, C], {}, []),
        ([A, C], {}, ["lost"]),
        ([A, B], {}, ["lost"]),
        ([A, B, C, C._replace(offset=4)], {}, ["duplicated"]),
        ([A, C, B], {}, ["reordered"]),
        ([B._replace(offset=0), A._replace(offset=1), C], {}, ["never acknowledged", "reordered"]),
        ([A, B, ABORTED, C], {}, ["aborted"]),
        ([A, C], {"compacted": True}, []),
        ([B, C], {"compacted": True}, ["lost"]),
        ([B, C], {"start_offset": 1}, []),
        ([C], {"start_offset": 1}, ["lost"]),
    ],
)
def test_the_audit_names_each_kind_of_fault(read, options, kinds):
    found = faults(read, committed=[A, B, C], aborted=[ABORTED], **options)
    assert [kind for kind, _ in found] == kinds
