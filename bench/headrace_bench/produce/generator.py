"""The load generator. Requests are built beforehand, so a run costs it little but system calls."""

import random
import selectors
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import NamedTuple

from headrace.errors import Error
from headrace.formats.batch import HEADER_BYTES, MAGIC_AT, build_batch
from headrace_bench.wire import PRODUCE, TIMEOUT, Connection, encode_request, produce_fields

_VERSION = 7
_DISTINCT_BATCHES = 7
"""Coprime with any likely window, so that a lost, doubled or swapped batch shows on reading."""
_RECORD_OVERHEAD_BYTES = 11


@dataclass(frozen=True)
class Workload:
    """Each connection writes to a partition of its own, with acks=all."""

    batch_bytes: int
    total_bytes: int
    record_bytes: int = 1024
    connections: int = 4
    in_flight: int = 5

    @cached_property
    def batches(self) -> list[memoryview]:
        count = (self.batch_bytes - HEADER_BYTES) // (self.record_bytes + _RECORD_OVERHEAD_BYTES)
        noise = random.Random(0)
        return [
            build_batch(
                [noise.randbytes(self.record_bytes) for _ in range(count)],
                timestamp=time.time_ns() // 1_000_000,
            )
            for _ in range(_DISTINCT_BATCHES)
        ]

    @property
    def requests_per_connection(self) -> int:
        return self.total_bytes // self.batch_bytes // self.connections


class Run(NamedTuple):
    elapsed_s: float
    sent_bytes: int
    """Of record batches."""
    latencies_s: list[float]
    """Per request, from when it could be sent until its answer."""
    generator_cpu_s: float


class _Sender:
    def __init__(self, connection: Connection, topic: str, partition: int, load: Workload) -> None:
        requests = [
            encode_request(PRODUCE, _VERSION, **produce_fields(topic, partition, batch))
            for batch in load.batches
        ]
        self.socket = connection.socket
        self.socket.setblocking(False)
        self.unanswered = self._unqueued = load.requests_per_connection
        self.unsent_bytes = 0
        self.latencies_s: list[float] = []
        self._ring = memoryview(b"".join(requests))
        self._position = 0
        self._request_bytes = len(requests[0])
        self._queued_at: deque[float] = deque()
        self._received = b""
        # Size, correlation id, one topic and its name, one partition and its index; then the code.
        self._code_at = 4 + 4 + 4 + 2 + len(topic) + 4 + 4
        self._answer_bytes = self._code_at + 2 + 8 + 8 + 8 + 4

    def queue(self, count: int, now: float) -> None:
        count = min(count, self._unqueued)
        self._unqueued -= count
        self._queued_at.extend([now] * count)
        self.unsent_bytes += count * self._request_bytes

    def send(self) -> None:
        try:
            while self.unsent_bytes:
                start = self._position
                sent = self.socket.send(self._ring[start : start + self.unsent_bytes])
                self._position = (start + sent) % len(self._ring)
                self.unsent_bytes -= sent
        except BlockingIOError:
            pass

    def receive(self) -> None:
        if not (data := self.socket.recv(65536)):
            raise Error("the broker closed a connection during the run")
        now = time.perf_counter()
        data = self._received + data
        count = len(data) // self._answer_bytes
        end = count * self._answer_bytes
        if code := max(data[self._code_at + 1 : end : self._answer_bytes], default=0):
            raise Error(f"the broker refused a batch with Kafka's error code {code}")
        self._received = data[end:]
        self.latencies_s += [now - self._queued_at.popleft() for _ in range(count)]
        self.unanswered -= count
        self.queue(count, now)


def produce(address: str, topic: str, load: Workload) -> Run:
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        senders = [
            _Sender(stack.enter_context(Connection(address)), topic, partition, load)
            for partition in range(load.connections)
        ]
        started, cpu_started = time.perf_counter(), time.process_time()
        for sender in senders:
            sender.queue(load.in_flight, started)
            selector.register(sender.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, sender)
        while selector.get_map():
            _step(selector)
        elapsed_s, cpu_s = time.perf_counter() - started, time.process_time() - cpu_started
    latencies_s = [latency for sender in senders for latency in sender.latencies_s]
    return Run(elapsed_s, len(latencies_s) * len(load.batches[0]), latencies_s, cpu_s)


def _step(selector: selectors.BaseSelector) -> None:
    if not (ready := selector.select(TIMEOUT.total_seconds())):
        raise Error("the broker stopped answering during the run")
    for key, events in ready:
        sender: _Sender = key.data
        if events & selectors.EVENT_READ:
            sender.receive()
        sender.send()
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if sender.unsent_bytes else 0)
        if not sender.unanswered:
            selector.unregister(sender.socket)
        elif wanted != key.events:
            selector.modify(sender.socket, wanted, sender)


def read_back(address: str, topic: str, load: Workload) -> None:
    """Raise unless the topic holds exactly what `produce` sent, in order."""
    expected = [bytes(batch[MAGIC_AT:]) for batch in load.batches]
    with Connection(address) as connection:
        for partition in range(load.connections):
            stored = connection.read_partition(topic, partition)
            same = [
                bytes(batch[MAGIC_AT:]) == sent
                for (_, batch), sent in zip(stored, cycle(expected), strict=False)
            ]
            if len(same) != load.requests_per_connection or not all(same):
                raise Error(f"partition {partition} of {topic} does not hold what was written")
