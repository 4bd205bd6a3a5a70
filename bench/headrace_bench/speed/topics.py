"""The topics that benchmarks write to: creating them, finding their leaders, and verifying them."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

from headrace.connection.address import Endpoint
from headrace.errors import Error
from headrace.records.batch import HEADER_BYTES
from headrace_bench.harness.wire import LIST_OFFSETS, WireConnection
from headrace_bench.speed.workload import ProduceWorkload

_LEAD_TIMEOUT_S = 600
_POLL_S = 0.05


class ConnectionShare(NamedTuple):
    """The partitions that one connection uses, and the address of their leader."""

    address: str
    partitions: Sequence[int]


@dataclass(frozen=True)
class BenchTopic:
    """A topic and its partitions' leaders, on one broker or on a cluster."""

    name: str
    leaders: Mapping[str, Sequence[int]]
    """By address, the partitions that each broker leads."""

    def lanes(self, count: int) -> list[ConnectionShare]:
        """Divide the partitions among about `count` connections, each to its partitions' leader.

        With more connections than partitions, several connections share each partition.
        """
        total = sum(map(len, self.leaders.values()))
        lanes = []
        for address, led in self.leaders.items():
            share = max(count * len(led) // total, 1)
            lanes += [ConnectionShare(address, led[n % len(led) :: share]) for n in range(share)]
        return lanes

    def end_offsets(self) -> dict[int, int]:
        """Return each partition's end offset, leaving out those that are not being served yet."""
        ends: dict[int, int] = {}
        for address, led in self.leaders.items():
            wanted = [{"partition_index": index, "timestamp": -1} for index in led]
            with WireConnection(address) as wire:
                topics = [{"name": self.name, "partitions": wanted}]
                found = wire.call(LIST_OFFSETS, 1, replica_id=-1, topics=topics).topics[0]
            ends |= {p.partition_index: p.offset for p in found.partitions if not p.error_code}
        return ends

    def read_back(self, load: ProduceWorkload, starts: Mapping[int, int] | None = None) -> None:
        """Raise unless the records from `starts` onwards are exactly one run of `load`.

        Order is checked only in partitions that have a single writer.
        """
        batches = [bytes(batch[HEADER_BYTES:]) for batch in load.batches]
        one_writer = [batch for batch, _ in zip(cycle(batches), range(load.rounds))]
        lanes = self.lanes(load.connections)
        writers = Counter(index for lane in lanes for index in lane.partitions)
        for address, led in self.leaders.items():
            with WireConnection(address) as wire:
                for index in led:
                    found = wire.read_partition(self.name, index, starts[index] if starts else 0)
                    stored = [bytes(batch[HEADER_BYTES:]) for _, batch in found]
                    sent = one_writer * writers[index]
                    if stored != sent and (writers[index] == 1 or sorted(stored) != sorted(sent)):
                        raise Error(f"partition {index} of {self.name} is not what was written")


@contextmanager
def scratch_topic(
    address: str, partitions: int, config: Mapping[str, str] | None = None
) -> Iterator[BenchTopic]:
    """Create a topic with a random name, wait until it is served, and delete it on exit."""
    name = f"headrace-bench-{uuid.uuid4().hex[:8]}"
    with WireConnection(address) as wire:
        wire.create_topic(name, partitions, config)
    try:
        deadline = time.monotonic() + _LEAD_TIMEOUT_S
        while len((topic := find_topic(address, name)).end_offsets()) < partitions:
            if time.monotonic() > deadline:
                raise Error(f"the broker at {address} does not lead the new topic {name}")
            time.sleep(_POLL_S)
        yield topic
    finally:
        with WireConnection(address, timeout_s=_LEAD_TIMEOUT_S) as wire:
            wire.delete_topic(name)


def find_topic(address: str, name: str) -> BenchTopic:
    with WireConnection(address) as wire:
        found = wire.metadata(name)
    brokers = {each.node_id: str(Endpoint(each.host, each.port)) for each in found.brokers}
    leaders = defaultdict(list)
    for partition in sorted(found.topics[0].partitions, key=lambda each: each.partition_index):
        if partition.leader_id in brokers:
            leaders[brokers[partition.leader_id]].append(partition.partition_index)
    return BenchTopic(name, leaders)
