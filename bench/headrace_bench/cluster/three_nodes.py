"""The Headrace and Kafka clusters under test: three brokers each, with replication factor 3."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.errors import Error
from headrace_bench.harness.cluster import HeadraceCluster
from headrace_bench.harness.kafka import KafkaCluster
from headrace_bench.harness.wire import DESCRIBE_QUORUM, WireConnection
from headrace_bench.speed.contenders import KAFKA_SETTINGS, Contender
from headrace_bench.speed.results import OURS, PEER
from headrace_bench.speed.topics import BenchTopic, scratch_topic

SIZE = 3
_CONFIG = {"min.insync.replicas": "2"}
_KAFKA_SETTINGS = KAFKA_SETTINGS | {
    "default.replication.factor": SIZE,
    # Kafka's defaults, 64 KiB and 1 MiB, would limit its followers' throughput.
    "replica.socket.receive.buffer.bytes": -1,
    "replica.fetch.max.bytes": 8 << 20,
}


@dataclass(frozen=True, kw_only=True)
class ThreeNodeCluster(Contender):
    """A `Contender` that is a cluster of three brokers, of either Headrace or Kafka."""

    cluster: HeadraceCluster | KafkaCluster

    def cpu_s(self) -> float:
        """Return the brokers' CPU time, plus etcd's, since Kafka's includes its controllers."""
        etcd_s = self.cluster.etcd.cpu_s() if isinstance(self.cluster, HeadraceCluster) else 0
        return etcd_s + sum(broker.cpu_s() for broker in self.cluster.brokers.values())

    def finish(self) -> None:
        if isinstance(self.cluster, HeadraceCluster):
            for broker in self.cluster.brokers.values():
                broker.wait_until_spilled()

    def controller_id(self) -> int:
        with WireConnection(self.address) as wire:
            if isinstance(self.cluster, HeadraceCluster):
                return int(wire.metadata().controller_id)
            # Under KRaft, Metadata names an arbitrary broker as controller, so ask the quorum.
            log = {"topic_name": "__cluster_metadata", "partitions": [{"partition_index": 0}]}
            return int(
                wire.call(DESCRIBE_QUORUM, 0, topics=[log]).topics[0].partitions[0].leader_id
            )

    def has_full_isr(self, topic: BenchTopic) -> bool:
        """Say whether every broker reports three live brokers and a full ISR for each partition."""
        return all(
            len(found.brokers) == SIZE
            and {len(each.isr_nodes) for each in found.topics[0].partitions} == {SIZE}
            for broker in self.cluster.brokers.values()
            for found in [_describe(broker.address, topic)]
        )

    def wait_until_whole(self, topic: BenchTopic) -> None:
        self.cluster.brokers[0].wait_for(
            lambda: self.has_full_isr(topic), "get three replicas in sync"
        )

    @contextmanager
    def topic(self, partitions: int) -> Iterator[BenchTopic]:
        """Create a temporary topic with full ISRs, of which every broker leads some partition."""
        with scratch_topic(self.address, partitions, _CONFIG) as topic:
            self.wait_until_whole(topic)
            if len(topic.leaders) < SIZE:
                raise Error(f"only {len(topic.leaders)} of {self.name}'s brokers lead {topic.name}")
            yield topic


def _describe(address: str, topic: BenchTopic) -> Any:
    with WireConnection(address) as wire:
        return wire.metadata(topic.name)


@contextmanager
def headrace_cluster(folder: Path, *, hot_bytes: int, lease_s: int) -> Iterator[ThreeNodeCluster]:
    with HeadraceCluster(folder, SIZE, hot_size=hot_bytes, lease_time=f"{lease_s}s") as cluster:
        first = cluster.brokers[0]
        kind = first.report()["hot_tier"]["kind"]
        yield ThreeNodeCluster(OURS, first.address, f"hot, {kind}", "1 s", first, cluster=cluster)


@contextmanager
def kafka_cluster(folder: Path, *, session_s: int | None = None) -> Iterator[ThreeNodeCluster]:
    """Start Kafka. `session_s` replaces the 9 s after which it takes a silent broker for dead."""
    name, settings = PEER, _KAFKA_SETTINGS
    if session_s:
        name = f"{PEER}, {session_s} s session"
        settings = settings | {
            "broker.session.timeout.ms": 1000 * session_s,
            "broker.heartbeat.interval.ms": 500,
        }
    with KafkaCluster(folder, SIZE, settings) as cluster:
        first = cluster.brokers[0]
        first.wait_for(lambda: _count_brokers(first.address) == SIZE, "find the other nodes")
        yield ThreeNodeCluster(
            name, first.address, "page cache", "no bound", first, cluster=cluster
        )


def _count_brokers(address: str) -> int:
    with WireConnection(address) as wire:
        return len(wire.metadata().brokers)
