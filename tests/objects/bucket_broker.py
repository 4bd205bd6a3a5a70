"""One test's prefix in the bucket, and a topic whose records have moved there."""

import signal
from contextlib import contextmanager

import headrace
from headrace_bench.harness.wire import WireConnection
from tests.support.apis import create_topic
from tests.support.commands import eventually
from tests.support.records import batch_of, produce

TIERED = {"remote.storage.enable": "true", "local.retention.bytes": 0, "segment.bytes": 4096}
VALUES = [b"%04d" % number * 300 for number in range(10)]
"""Three to a segment, so that three segments are sealed."""


class BucketBroker:
    def __init__(self, seaweed, prefix):
        self.settings = seaweed.settings(prefix)
        self.store = seaweed.store
        self._process, self._prefix = seaweed.process, prefix

    def names(self):
        return sorted(each["path"] for each in self.store.list(self._prefix).collect())

    def read(self, name):
        return bytes(self.store.get(name).bytes())

    @contextmanager
    def hanging(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


def describe(broker, topic="t"):
    return headrace.Admin(broker.address).describe_topic(topic)


def files(broker, suffix):
    return sorted(broker.data_dir.glob(f"partitions/*/*{suffix}"))


def claims(broker):
    return list(broker.data_dir.glob("uploads/*/*"))


def fill(broker, config=(), *, first_ms=None):
    with WireConnection(broker.address) as wire:
        assert not create_topic(wire, "t", 1, TIERED | dict(config)).error_code
        for number, value in enumerate(VALUES):
            batch = batch_of(value, timestamp=first_ms and first_ms + number)
            assert not produce(wire, "t", batch).error_code


def await_eviction(broker, topic="t"):
    """Wait until only the last segment of a topic's one partition has a file."""
    folder = f"{describe(broker, topic).id.replace('-', '')}-0"
    broker.wait_until_spilled()
    eventually(lambda: sum(path.parent.name == folder for path in files(broker, ".log")) == 1)


def evicted(start, config=(), *, first_ms=None):
    """Return a stopped broker, so that the next has none of `VALUES` in its hot tier."""
    fill(broker := start(), config, first_ms=first_ms)
    await_eviction(broker)
    assert broker.stop() == 0
    return broker
