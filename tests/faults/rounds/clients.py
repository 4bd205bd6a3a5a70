"""Two writers and a reader, which run on through every kill and note what they are told.

Both writers send to every partition, so transactions interleave with plain records.
"""

import itertools
import random
import threading
from collections import Counter, defaultdict

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

from headrace.units import KIB, MIB
from tests.faults.rounds.audit import Record
from tests.support.commands import eventually

PATIENCE_S = 120
RETENTION_BYTES = 2 * MIB
TOPICS = {
    "kept": {},
    "compacted": {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": 0},
    "trimmed": {"retention.bytes": RETENTION_BYTES},
}
PARTITIONS = 2
PLACES = list(itertools.product(TOPICS, range(PARTITIONS)))
_VALUE_BYTES = {"kept": 500, "compacted": 500, "trimmed": 2 * KIB}
_MAX_BURST = 150


def client_config(address, more):
    # After bootstrapping anew, librdkafka 2.16 sends a transaction's offsets to no one, for ever.
    config = {"bootstrap.servers": address, "metadata.recovery.strategy": "none", "log_level": 0}
    backoffs = ("reconnect.backoff", "reconnect.backoff.max", "retry.backoff", "retry.backoff.max")
    return config | {f"{name}.ms": 50 for name in backoffs} | more


class Client(threading.Thread):
    """Within its `with` block it repeats `step`, which says whether it got anywhere."""

    def __init__(self):
        super().__init__(daemon=True)
        self.steps = 0
        self.failure = None
        self.stopping = threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stopping.set()
        self.join(PATIENCE_S)
        self.close()

    def run(self):
        try:
            while not self.stopping.is_set():
                self.steps += bool(self.step())
        except Exception as error:
            self.failure = error

    def check(self):
        if self.failure:
            raise self.failure

    def finish(self):
        self.stopping.set()
        self.join(PATIENCE_S)
        self.check()
        assert not self.is_alive()


class Reader(Client):
    """A `read_committed` consumer of every partition, for which a jump in offsets is an error."""

    def __init__(self, address, start_offsets):
        super().__init__()
        self.read = defaultdict(list)
        config = {"group.id": "reader", "enable.auto.commit": False, "auto.offset.reset": "error"}
        config |= {"isolation.level": "read_committed", "check.crcs": True}
        config |= {
            f"fetch.{wait}.ms": 50 for wait in ("wait.max", "error.backoff", "queue.backoff")
        }
        self.consumer = Consumer(client_config(address, config))
        self.consumer.assign([TopicPartition(*at, start_offsets[at]) for at in PLACES])

    def step(self):
        messages = self.consumer.consume(500, 0.01)
        for message in messages:
            if message.error():
                raise KafkaException(message.error())
            self.read[message.topic(), message.partition()].append(record_of(message))
        return messages

    def finish_at(self, end_offsets):
        def is_there():
            while self.step():
                pass
            positions = self.consumer.position([TopicPartition(*at) for at in PLACES])
            return all(at.offset >= end_offsets[at.topic, at.partition] for at in positions)

        self.finish()
        eventually(is_there, PATIENCE_S)

    def close(self):
        self.consumer.close()


class Ledger:
    """By partition, the records that were acknowledged."""

    def __init__(self):
        self.committed = {at: [] for at in PLACES}
        self.aborted = {at: [] for at in PLACES}


class Writer(Client):
    """An idempotent producer, none of whose records may be refused."""

    label = "idempotent"
    max_lead = 100
    """How far it may be ahead of the reader in a trimmed partition, so that none expires unread."""

    def __init__(self, address, ledger, reader, **config):
        super().__init__()
        self.producer = Producer(client_config(address, {"enable.idempotence": True} | config))
        self.ledger = ledger
        self.reader = reader
        self.random = random.Random(self.label)
        self._numbers = itertools.count()

    def step(self):
        if self.is_far_ahead():
            self.stopping.wait(0.005)
            return False
        self.write()
        return True

    def is_far_ahead(self):
        return any(
            len(self.ledger.committed[at]) - len(self.reader.read[at]) > self.max_lead
            for at in PLACES
            if at[0] == "trimmed"
        )

    def write(self):
        self.send_burst(self.ledger.committed)

    def send_burst(self, notes):
        def note(error, message):
            if error:
                raise KafkaException(error)
            notes[message.topic(), message.partition()].append(record_of(message))

        for _ in range(self.random.randint(1, _MAX_BURST)):
            topic, partition = self.random.choice(PLACES)
            # A few keys come again and again, and many so seldom that they must outlast each pass.
            key = str(int(self.random.paretovariate(0.5)))
            value = f"{self.label} {next(self._numbers)}".ljust(_VALUE_BYTES[topic])
            self.producer.produce(topic, value, key, partition=partition, on_delivery=note)
        assert self.producer.flush(PATIENCE_S) == 0

    def close(self):
        del self.producer


class TransactionalWriter(Writer):
    """Each transaction also sends a group's offset, which must move only if it commits."""

    label = "transactional"
    max_lead = 2 * Writer.max_lead  # So that the other writer cannot crowd it out.

    def __init__(self, address, ledger, reader):
        config = {"transactional.id": "writer", "transaction.timeout.ms": 600_000}
        super().__init__(address, ledger, reader, **config)
        self.producer.init_transactions(PATIENCE_S)
        self.consumer = Consumer(client_config(address, {"group.id": "writer"}))
        self.ended = Counter()
        self._offset = None

    def write(self):
        commits, offset = self.steps % 3 != 1, self.steps
        self.producer.begin_transaction()
        self.send_burst(self.ledger.committed if commits else self.ledger.aborted)
        group = self.consumer.consumer_group_metadata()
        offsets = [TopicPartition("kept", 0, offset)]
        retry(self.producer.send_offsets_to_transaction, offsets, group)
        retry(self.producer.commit_transaction if commits else self.producer.abort_transaction)
        self.ended[commits] += 1
        if commits:
            self._offset = offset
        self.check_offset()

    def check_offset(self):
        [found] = retry(self.consumer.committed, [TopicPartition("kept", 0)])
        assert (found.error, found.offset) == (None, self._offset)

    def close(self):
        super().close()
        self.consumer.close()


def retry(call, *arguments):
    def attempt():
        try:
            return [call(*arguments, PATIENCE_S)]
        except KafkaException as error:
            if not error.args[0].retriable():
                raise

    return eventually(attempt, PATIENCE_S)[0]


def record_of(message):
    writer, number = message.value().decode().split()
    return Record(message.offset(), message.key(), writer, int(number))
