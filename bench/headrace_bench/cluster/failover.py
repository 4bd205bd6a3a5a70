"""Failover time: from `kill -9` of a partition's leader to a real client's next acknowledgement."""

from time import perf_counter

import confluent_kafka

from headrace.errors import Error
from headrace_bench.cluster.three_nodes import SIZE, ThreeNodeCluster
from headrace_bench.harness.wire import WireConnection
from headrace_bench.speed.load_generator import Figures
from headrace_bench.speed.topics import find_topic

_PATIENCE_S = 60


class _Client:
    """An idempotent producer that writes consecutive numbers to one partition, synchronously."""

    def __init__(self, addresses: str, topic: str, partition: int) -> None:
        self.count = 0
        self._topic, self._partition = topic, partition
        self._producer = confluent_kafka.Producer(
            {"bootstrap.servers": addresses, "enable.idempotence": True, "log_level": 0}
        )

    def write(self) -> None:
        errors = []
        self._producer.produce(
            self._topic,
            _value(self.count),
            partition=self._partition,
            on_delivery=lambda error, _: errors.append(error),
        )
        self._producer.flush(_PATIENCE_S)
        if errors != [None]:
            raise Error(f"a write failed: {errors[0] if errors else 'it had no answer'}")
        self.count += 1


def _value(number: int) -> bytes:
    return b"record %012d" % number


def kill_a_leader(nodes: ThreeNodeCluster, *, is_controller: bool, after_s: float) -> Figures:
    """Kill a partition's leader after `after_s` of writes, and time the next write.

    `is_controller` says whether the killed broker is also the controller. Before returning, this
    restarts the broker, waits for it to rejoin the ISR, and checks that the partition holds exactly
    the acknowledged records.
    """
    brokers = nodes.cluster.brokers
    with nodes.topic(SIZE) as topic:
        node_id = (nodes.controller_id() + (not is_controller)) % SIZE
        (partition,) = topic.leaders[brokers[node_id].address]
        client = _Client(",".join(each.address for each in brokers.values()), topic.name, partition)
        client.write()
        kill_at = perf_counter() + after_s
        while perf_counter() < kill_at:
            client.write()
        killed_at = perf_counter()
        brokers[node_id].kill()
        try:
            client.write()
            resumed_s = perf_counter() - killed_at
        finally:
            nodes.cluster.start(node_id)
        nodes.wait_until_whole(topic)
        _read_back(nodes, topic.name, partition, client.count)
    return {"resumed_s": resumed_s}


def _read_back(nodes: ThreeNodeCluster, topic: str, partition: int, count: int) -> None:
    leaders = find_topic(nodes.address, topic).leaders
    with WireConnection(next(at for at, led in leaders.items() if partition in led)) as wire:
        batches = [bytes(batch) for _, batch in wire.read_partition(topic, partition)]
    if len(batches) != count or any(_value(n) not in each for n, each in enumerate(batches)):
        raise Error(f"after the failover, {nodes.name} does not have just what it acknowledged")
