"""One broker's side of a comparison: a connection that writes down what it is told.

What rightly differs is taken out here. Ids become the order in which they first appeared, lists
are sorted, and the fields below are dropped.
"""

import dataclasses
import random
from contextlib import ExitStack, contextmanager
from enum import Enum
from itertools import count

from headrace.records.batch import CONTROL_BIT, read_pairs, split_batches
from headrace_bench.harness.wire import WireConnection
from tests.support.apis import Api, config_of, create_topic, error_codes, set_config
from tests.support.commands import eventually
from tests.support.records import fetch

_OF_THE_BROKER = {
    *("brokers", "cluster_id", "controller_id", "host", "port", "node_id", "leader_id"),
    *("replica_nodes", "isr_nodes", "throttle_time", "error_message", "record_errors"),
    *("heartbeat_interval", "transaction_start_time", "last_timestamp", "coordinator_epoch"),
    *("current_leader", "node_endpoints", "leader_epoch", "session_id"),
}
_IDS = {"member_id", "producer_id", "topic_id"}
_NOT_YET = {5, 6, 14, 15, 16, 51, 78}
"""Kafka's ways of saying that it has not caught up with itself."""
_barriers = count(10**9)


class Side:
    def __init__(self, name, seed):
        self.name = f"{name}-{seed}"
        self.rng = random.Random(self.name)
        self.transcript = []
        self.ignored = set()
        self._numbers = {}
        self._quiet = 0

    @contextmanager
    def connected(self, address):
        with ExitStack() as self._stack:
            self._address = address
            self._wire = self.connect()
            with self.quietly():  # Kafka makes its coordinators' topics when it is first asked.
                for kind in (0, 1):
                    self.call(Api.FindCoordinator, 3, key=self.name, key_type=kind)
            yield

    def connect(self):
        return self._stack.enter_context(WireConnection(self._address))

    def call(self, key, version, /, **fields):
        def ask():
            answer = self._wire.call(key, version, **fields)
            return _NOT_YET.isdisjoint(error_codes(answer)) and answer

        answer = eventually(ask)
        self.note(f"{Api(key).name} v{version} {self.plain(fields)}"[:600], answer)
        return answer

    def note(self, what, value):
        if not self._quiet:
            self.transcript.append((what, self.plain(value)))

    @contextmanager
    def quietly(self):
        self._quiet += 1
        try:
            yield
        finally:
            self._quiet -= 1

    def until(self, condition):
        with self.quietly():
            return eventually(condition, timeout_s=60)

    def settle(self):
        """Wait until Kafka's broker has applied what its controller was told. It goes in order."""
        with self.quietly():
            create_topic(self, "barrier")
            for mark in map(str, (next(_barriers), next(_barriers))):
                self.until(lambda mark=mark: not set_config(self, "barrier", "retention.ms", mark))
                self.until(
                    lambda mark=mark: (
                        getattr(config_of(self, "barrier").get("retention.ms"), "value", 0) == mark
                    )
                )

    def read(self, topic, offset, **options):
        """Fetch to the end, since a broker may stop anywhere, and note it as one answer."""
        what, batches, aborted = f"read {topic} from {offset} with {options}", [], set()
        while True:
            with self.quietly():
                answer = fetch(self, topic, offset, **options)
            if not (found := list(split_batches(memoryview(answer.records or b"")))):
                break
            offset = found[-1][0].end_offset
            batches += [self._batch(*pair) for pair in found]
            aborted |= {
                each for each in answer.aborted_transactions or () if each.first_offset < offset
            }
        self.note(what, dataclasses.replace(answer, records=batches, aborted_transactions=aborted))

    def plain(self, value, field=None):
        if dataclasses.is_dataclass(value):
            value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        if isinstance(value, dict):
            dropped = _OF_THE_BROKER | self.ignored
            return {k: self.plain(v, k) for k, v in value.items() if k not in dropped}
        if isinstance(value, list | tuple | set):
            return sorted((self.plain(each) for each in value), key=repr)
        field = field and field.removeprefix("v3_and_below_")
        if field in _IDS and value not in ("", -1, None):
            return self._numbers.setdefault((field, value), f"#{len(self._numbers)}")
        return value.name if isinstance(value, Enum) else value

    def _batch(self, header, batch):
        pairs = read_pairs(header, batch)
        content = pairs[0][0] if header.attributes & CONTROL_BIT else pairs
        who = self.plain(header.producer_id, "producer_id"), header.producer_epoch
        return header.base_offset, header.attributes, *who, content
