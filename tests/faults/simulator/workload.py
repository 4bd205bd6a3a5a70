"""Clients of every kind at once, on the broker's own services. Each writes down what it is told."""

import asyncio
from contextlib import suppress
from functools import partial

from headrace.records.batch import TRANSACTIONAL_BIT, build_batch, read_header
from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError
from headrace_broker.groups.consumer import HeartbeatRequest
from headrace_broker.groups.group_metadata import Committer
from headrace_broker.groups.offsets import Committed
from headrace_broker.log.cleaner import Cleaner
from tests.faults.simulator.history import Commit, Life, Record, Transaction

TOPICS = {
    "kept": (2, {"segment.bytes": "16000"}),
    "retained": (1, {"segment.bytes": "6000", "retention.bytes": "8000", "retention.ms": "80"}),
    "compacted": (
        1,
        {"segment.bytes": "4000", "cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"},
    ),
}
READ = ("kept", 0)
"""The partition in which groups commit."""
GROUP, MEMBERS = "readers", "members"
TRANSACTIONAL_IDS = ("first", "second")


class Workload:
    def __init__(self, node, history, clock, rng, serials):
        self.node, self.history, self.clock, self.rng = node, history, clock, rng
        self.serials = serials

    async def run(self):
        node, rng = self.node, self.rng
        for name, (partitions, usual) in TOPICS.items():
            config = usual | ({"segment.bytes": "3000"} if node.storage.objects else {})
            while name not in node.topics.by_name:
                with suppress(ApiError):
                    await self._create(name, partitions, config)
                await self._pause(0.001)
        clients = [self._produce, self._commit, self._join, self._trim, self._churn, self._sync]
        clients += [partial(self._transact, id) for id in TRANSACTIONAL_IDS]
        async with asyncio.TaskGroup() as tasks:
            if node.storage.objects:
                tasks.create_task(self._keep_up(self._retier, 0.04))
            tasks.create_task(node.groups.run())
            tasks.create_task(node.transactions.run())
            tasks.create_task(node.logs.run(interval_s=0.015))
            tasks.create_task(self._keep_up(self._compact, 0.01))
            # Runs that lack some clients go deeper with the others.
            for client in [self._produce, *rng.sample(clients, rng.randint(3, len(clients)))]:
                tasks.create_task(self._keep_up(client, rng.choice([0.003, 0.02])))

    async def _keep_up(self, client, pause_s):
        while True:
            await self._pause(pause_s)
            with suppress(ApiError):
                await client()

    async def _pause(self, mean_s):
        await asyncio.sleep(self.rng.expovariate(1 / mean_s))

    def _partition(self, where):
        return self.node.topics.named(where[0]).partition(where[1])

    def _some_partition(self):
        name = self.rng.choice(list(TOPICS))
        return name, self.rng.randrange(TOPICS[name][0])

    async def _write(self, where, producer, sequences, transaction=None):
        rng, partition, history = self.rng, self._partition(where), self.history
        # Few sizes, so that a recycled block's old batches often lie where new ones would.
        values = [rng.randbytes(rng.choice([40, 900, 2000])) for _ in range(rng.choice([1, 1, 3]))]
        keys = [b"%d-%d" % (producer[0], rng.randrange(3)) for _ in values]
        batch = build_batch(
            values,
            keys=keys,
            timestamp=now_ms(),
            attributes=TRANSACTIONAL_BIT * bool(transaction),
            producer_id=producer[0],
            producer_epoch=producer[1],
            base_sequence=sequences.get(where, 0),
        )
        append = partial(partition.append, batch, (header := read_header(batch), ()))
        offset = await self.node.storage.with_room(append)
        sequences[where] = header.base_sequence + len(values)
        records = [
            Record(*pair, transaction=transaction) for pair in zip(keys, values, strict=True)
        ]
        records[0].header = None if transaction else header
        history.records[where] |= dict(enumerate(records, offset))
        history.last_write = self.clock.moment()
        if transaction:
            transaction.records += [(where, offset + n) for n in range(len(records))]
        if rng.random() < 0.1:
            assert await self.node.storage.with_room(append) == offset, "a retry was appended"
        if not partition.config.acks_hot:
            await self.node.storage.flush()
        for record in records:
            record.acked = self.clock.moment()

    def _note_producer(self, producer):
        self.history.producers.append((producer, self.clock.moment()))
        return producer

    async def _produce(self):
        producer, sequences = self._note_producer((await self.node.producer_ids.next(), 0)), {}
        for _ in range(30):
            await self._write(self._some_partition(), producer, sequences)
            await self._pause(0.002)

    def _offsets(self, serial):
        partition = self._partition(READ)
        offset = partition.high_watermark
        return offset, {READ: Committed(offset, -1, str(serial), now_ms(), partition.topic_id)}

    async def _transact(self, id):
        node, rng, sequences = self.node, self.rng, {}
        producer = self._note_producer(await node.transactions.init(id, 60_000, None))
        for _ in range(rng.randint(1, 4)):
            transaction = Transaction(id, next(self.serials), producer)
            self.history.transactions.append(transaction)
            for where in [self._some_partition() for _ in range(rng.randint(1, 3))]:
                await node.transactions.add(
                    id, producer, [(self._partition(where).topic_id, where[1])]
                )
                await self._write(where, producer, sequences, transaction)
                await self._pause(0.001)
            await node.transactions.add(id, producer, [await node.groups.log.part(id)])
            _, offsets = self._offsets(transaction.serial)
            await node.groups.commit(id, Committer(transactional=True), offsets, producer)
            if (fate := rng.choices(["commit", "abort", "vanish"], [6, 2, 1])[0]) == "vanish":
                return
            if fate == "commit":
                transaction.ready = self.clock.moment()
            await self._pause(0.001)
            try:
                await node.transactions.end(id, producer, commit=fate == "commit")
            finally:
                transaction.over = self.clock.moment()
            if fate == "commit":
                transaction.committed = self.clock.moment()

    async def _commit(self):
        offset, offsets = self._offsets(serial := next(self.serials))
        self.history.commits[GROUP].append(commit := Commit(serial, offset))
        await self.node.groups.commit(GROUP, Committer(), offsets)
        commit.acked = self.clock.moment()

    async def _join(self):
        groups, id = self.node.groups, str(next(self.serials))
        life = self.history.members[id] = Life()

        async def beat(epoch):
            beat = HeartbeatRequest(id, epoch, rebalance_ms=1000, topic_names=frozenset(["kept"]))
            await groups.change(
                MEMBERS,
                lambda now: groups.coordinator.heartbeat(MEMBERS, beat, groups.catalog, now_ms=now),
            )
            return self.clock.moment()

        life.began = await beat(0)
        await self._pause(0.02)
        life.doomed = self.clock.moment()
        life.ended = await beat(-1)

    async def _trim(self):
        partition = self._partition(where := ("kept", 1))
        offset = self.rng.randint(0, partition.high_watermark)
        self.history.trims.append((where, offset, life := Life(doomed=self.clock.moment())))
        await self.node.topic_admin.delete_records(
            self.node.topics.named("kept"), partition, offset
        )
        life.ended = self.clock.moment()
        await self._pause(0.05)

    async def _create(self, name, partitions, config):
        life = self.history.topics[name] = Life()
        topic = await self.node.topic_admin.create(name, partitions, config)
        life.began = self.clock.moment()
        return topic, life

    async def _churn(self):
        name = f"brief-{next(self.serials)}"
        topic, life = await self._create(name, 1, {})
        producer = self._note_producer((await self.node.producer_ids.next(), 0))
        await self._write((name, 0), producer, {})
        await self._pause(0.01)
        life.doomed = self.clock.moment()
        await self.node.topic_admin.delete(topic)
        life.ended = self.clock.moment()

    async def _retier(self):
        """Send a topic's segments to object storage, or bring them back."""
        name, is_remote = self.rng.choice(["kept", "retained"]), self.rng.random() < 0.7
        config = {"remote.storage.enable": str(is_remote).lower()}
        await self.node.topic_admin.alter(name, lambda had: {**had, **config}, validate_only=False)

    async def _sync(self):
        asked = self.clock.moment()
        await self.node.storage.flush()
        self.history.safe = max(self.history.safe, asked)

    async def _compact(self):
        await Cleaner(self.node.logs).clean(self.node.storage.threads.work, now_ms=now_ms())
