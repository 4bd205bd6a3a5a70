"""Writers and readers that run on through every fault, and note all that they are told."""

import itertools
import random
import time
from collections import Counter, defaultdict

from confluent_kafka import (
    OFFSET_INVALID,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)

from tests.faults.rounds.clients import PATIENCE_S, Client, client_config, record_of, retry
from tests.support.commands import eventually

TOPICS = {
    "kept": {},
    "compacted": {"cleanup.policy": "compact", "segment.bytes": 64 * 1024},
    "synced": {"durability": "disk"},
}
PARTITIONS = 3
METADATA_AGE_S = 1
PLACES = list(itertools.product(TOPICS, range(PARTITIONS)))
_VALUE_BYTES = 300
_MAX_UNANSWERED = 60


def _config(address, more):
    # A client that has chosen a paused broker would wait for it for half a minute, or a whole one.
    timeouts = {"socket.connection.setup.timeout.ms": 2000, "socket.timeout.ms": 10_000}
    backoffs = {"reconnect.backoff.max.ms": 300, "retry.backoff.max.ms": 300}
    refresh = {"topic.metadata.refresh.interval.ms": 1000 * METADATA_AGE_S}
    return client_config(address, timeouts | backoffs | refresh | more)


class Writer(Client):
    """An idempotent producer of one topic. A partition that is down holds up no other."""

    def __init__(self, address, label, topics, **config):
        super().__init__()
        self.label = label
        self.errors = []
        self.committed = defaultdict(list)
        self.aborted = defaultdict(list)
        self.times = defaultdict(list)
        """By partition, when each record was sent and when it was acknowledged."""
        self.places = [at for at in PLACES if at[0] in topics]
        self.random = random.Random(label)
        config = {"enable.idempotence": True, "message.timeout.ms": 0, "linger.ms": 2} | config
        self._config = _config(address, config)
        self._numbers = itertools.count()
        self._unanswered = Counter()
        self.producer = Producer(self._config)

    @property
    def progress(self):
        return [len(self.committed[at]) for at in self.places]

    def step(self):
        try:
            for at in self.places:
                if self._unanswered[at] < _MAX_UNANSWERED:
                    for _ in range(self.random.randint(0, 5)):
                        self.send(at, self.committed)
            self.producer.poll(0)
        except (KafkaException, SystemError) as error:
            # It has noticed a loss, and given up. Another goes on, so that the audit can name it.
            self.errors.append(str(error))
            self.producer, self._unanswered = Producer(self._config), Counter()
        self.stopping.wait(0.05)

    def send(self, at, notes):
        sent_at = time.monotonic()

        def note(error, message):
            self._unanswered[at] -= 1
            if error:
                self.errors.append(str(error))
            else:
                notes[at].append(record_of(message))
                self.times[at].append((sent_at, time.monotonic()))

        key = str(int(self.random.paretovariate(0.5)))
        value = f"{self.label} {next(self._numbers)}".ljust(_VALUE_BYTES)
        self.producer.produce(at[0], value, key, partition=at[1], on_delivery=note)
        self._unanswered[at] += 1

    def finish(self):
        super().finish()
        assert self.producer.flush(PATIENCE_S) == 0

    def close(self):
        self.producer.purge()
        del self.producer


class _Trail:
    """What librdkafka says at the start of a wait, to tell its own stalls from the cluster's."""

    def begin(self):
        self.lines = []

    __init__ = begin

    def log(self, level, form, *values):
        if len(self.lines) < 1000:
            self.lines.append(f"{time.strftime('%T')} {form % values}")


class TransactionalWriter(Writer):
    """Its group's offsets, which it sends with each transaction, must move only when one commits.

    Now and then it is replaced in the midst of one, as if its process had died.
    """

    def __init__(self, address, label):
        config = {"transactional.id": label, "transaction.timeout.ms": 600_000}
        self._trail = _Trail()
        config |= {"debug": "eos,broker", "log_level": 7, "logger": self._trail}
        super().__init__(address, label, ("kept", "compacted"), **config)
        retry(self.producer.init_transactions)
        self.consumer = Consumer(_config(address, {"group.id": f"offsets-of-{label}"}))
        self.ended = Counter()
        self._sent = [OFFSET_INVALID]

    @property
    def progress(self):
        return [self.ended["commits"]]

    def step(self):
        [end] = self.random.choices(["commits", "aborts", "abandoned"], [20, 8, 1])
        self.producer.begin_transaction()
        notes = defaultdict(list)
        for at in self.random.sample(self.places, self.random.randint(1, 4)):
            for _ in range(self.random.randint(1, 5)):
                self.send(at, notes)
        self._trail.begin()
        assert self.producer.flush(PATIENCE_S) == 0, "\n".join(self._trail.lines)
        try:
            group = self.consumer.consumer_group_metadata()
            retry(self.producer.send_offsets_to_transaction, self._offsets(self.steps), group)
        except KafkaException as error:
            if error.args[0].code() >= 0:  # Or else librdkafka has given up on a connection.
                raise
            end = "aborts that the client forced"
        for at, records in notes.items():
            (self.committed if end == "commits" else self.aborted)[at] += records
        if end == "commits":
            retry(self.producer.commit_transaction)
            self._sent.append(self.steps)
        elif end == "abandoned":
            self.producer = Producer(self._config)
            retry(self.producer.init_transactions)
        else:
            retry(self.producer.abort_transaction)
        self.check_offsets()
        self.ended[end] += 1
        self.stopping.wait(0.05)
        return True

    @staticmethod
    def _offsets(offset):
        return [TopicPartition("kept", index, offset) for index in range(PARTITIONS)]

    def check_offsets(self):
        """As in Kafka, a coordinator that has just been replaced may tell of an earlier commit."""

        def are_current():
            try:
                found = self.consumer.committed(self._offsets(0), 5)
            except KafkaException:
                return False
            if any(each.error for each in found):
                return False
            offsets = {each.offset for each in found}
            assert len(offsets) == 1, f"{self.label}'s offsets are torn: {offsets}"
            assert offsets <= set(self._sent), f"{self.label} never committed {offsets}"
            return offsets == {self._sent[-1]}

        eventually(are_current, PATIENCE_S)

    def close(self):
        super().close()
        self.consumer.close()


class Reader(Client):
    """A consumer of every partition, from its start."""

    def __init__(self, address, label, *, isolation="read_committed", **config):
        super().__init__()
        self.label = label
        self.errors = []
        self.sees_aborted = isolation == "read_uncommitted"
        self.read = defaultdict(list)
        self.passed = dict.fromkeys(PLACES, 0)
        config = {"enable.auto.commit": False, "auto.offset.reset": "error"} | config
        config |= {"group.id": label, "isolation.level": isolation, "check.crcs": True}
        config |= {f"fetch.{of}.ms": 100 for of in ("wait.max", "error.backoff", "queue.backoff")}
        config |= {"fetch.min.bytes": 1 if self.sees_aborted else 100_000}  # To spare the CPU.
        config |= {"enable.partition.eof": True}
        self.consumer = Consumer(_config(address, config))
        self.begin(self.consumer)

    def begin(self, consumer):
        consumer.assign([TopicPartition(*at, self.passed[at]) for at in PLACES])

    def step(self):
        self.note(self.consumer.consume(2000, 0.1))

    def note(self, messages):
        for message in messages:
            at, error = (message.topic(), message.partition()), message.error()
            if error and error.code() != KafkaError._PARTITION_EOF:
                self.errors.append(str(error))
                continue
            if not error:
                self.read[at].append(record_of(message))
            self.passed[at] = max(self.passed[at], message.offset() + (not error))

    @property
    def progress(self):
        return [len(self.read[at]) for at in PLACES]

    def close(self):
        self.consumer.close()


class Member(Reader):
    """One of a group, which commits as it goes. After a rebalance it may read a record again."""

    def __init__(self, address, label, **config):
        config |= {"enable.auto.commit": True, "auto.commit.interval.ms": 1000}
        super().__init__(address, label, **config | {"auto.offset.reset": "earliest"})

    def begin(self, consumer):
        consumer.subscribe(list(TOPICS))
