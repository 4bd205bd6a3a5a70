"""The topics in which coordinators keep their state. They are made on first use."""

from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from headrace.formats.batch import TRANSACTIONAL_BIT, Header, build_batch, split_batches
from headrace.units import MIB
from headrace_broker.cluster.topics import INTERNAL_PARTITIONS, Topics
from headrace_broker.errors import Code, Refused, StartupError
from headrace_broker.log.damage import DamagedBatch, mend
from headrace_broker.log.partition import Partition, now_ms
from headrace_broker.tiers.storage import Stalled, Storage

T = TypeVar("T")

Record = tuple[bytes, bytes | None]
"""A key, and its value or a tombstone."""


class Producer(NamedTuple):
    id: int
    epoch: int


class InternalTopic:
    def __init__(self, name: str, topics: Topics, storage: Storage) -> None:
        self.name = name
        self._topics = topics
        self._storage = storage

    async def partition(self, key: str) -> Partition:
        try:
            topic = await self._topics.on_first_use(self.name)
        except Refused as refusal:
            raise Refused(Code.COORDINATOR_NOT_AVAILABLE, str(refusal)) from None
        return topic.partitions[index_for(key)]

    async def write(self, key: str, step: Callable[[Partition], T], *, sync: bool = True) -> T:
        """Call `step` with a key's partition until it finds room, and wait as its writes require.

        The step should check, `append` and apply with no await, so that memory follows the log.
        """
        partition = await self.partition(key)
        try:
            result = await self._storage.with_room(partial(step, partition))
            if sync and not partition.config.acks_hot:
                await self._storage.flush()
        except Stalled as stalled:
            raise Refused(Code.COORDINATOR_NOT_AVAILABLE, str(stalled)) from None
        return result

    def append(
        self, partition: Partition, records: Sequence[Record], producer: Producer | None = None
    ) -> int:
        """Append one batch, in a transaction if it has a producer. Returns its base offset."""
        if not records:
            return partition.end_offset
        keys, values = zip(*records, strict=True)
        batch = build_batch(
            values,
            keys=keys,
            timestamp=now_ms(),
            attributes=TRANSACTIONAL_BIT if producer else 0,
            producer_id=producer.id if producer else -1,
            producer_epoch=producer.epoch if producer else -1,
        )
        if len(batch) > self._storage.pool.max_append_bytes:
            raise Refused(Code.MESSAGE_TOO_LARGE, "that is more than the hot tier takes at once")
        return partition.append_own(batch)

    async def replay(
        self, *, skip_damage: bool
    ) -> AsyncIterator[tuple[Partition, Header, memoryview]]:
        topic = self._topics.by_name.get(self.name)
        for partition in topic.partitions if topic else ():
            offset = partition.start_offset
            while offset < partition.high_watermark:
                data, offset = await self._read(partition, offset, skip_damage)
                for header, batch in split_batches(data):
                    yield partition, header, batch

    async def _read(
        self, partition: Partition, offset: int, skip_damage: bool
    ) -> tuple[memoryview, int]:
        where = f"{self.name} in {partition.segments[0].channel.path.parent}"
        try:
            batches = await partition.read(offset, max_bytes=MIB)
        except DamagedBatch as error:
            batch = mend(error.data, error.damage, partition.leader_epoch)
            if batch is None and not skip_damage:
                raise StartupError(
                    f"cannot read {where}: {error.damage}; restore a backup, or go on without "
                    "that batch by `headrace verify --repair`"
                ) from None
            return batch or memoryview(b""), error.damage.end_offset
        except Refused as refusal:
            raise StartupError(f"cannot read {where}: {refusal}") from None
        return memoryview(bytes(batches.data)), batches.end_offset


def index_for(key: str) -> int:
    """As Kafka does it, by Java's hash of a string, which tools that read these topics repeat."""
    code = 0
    for unit in memoryview(key.encode("utf-16-le")).cast("H"):
        code = (31 * code + unit) % 2**32
    return min(code, 2**32 - code) % 2**31 % INTERNAL_PARTITIONS
