"""The load generator's Produce and Fetch clients, and the event loop that runs them.

The generator shares its cores with the broker, so it must be cheap. Requests are encoded
beforehand, and responses are read at fixed byte positions instead of being decoded. A run then
costs the generator little but system calls.
"""

import selectors
import socket
import struct
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import accumulate
from time import perf_counter
from typing import Protocol

from headrace.errors import Error
from headrace.records.batch import HEADER_BYTES, assemble, read_header
from headrace.units import MIB
from headrace_bench.harness.wire import (
    FETCH,
    PRODUCE,
    TIMEOUT,
    WireConnection,
    encode_request,
)
from headrace_bench.speed.topics import ConnectionShare
from headrace_bench.speed.workload import ProduceWorkload

_PRODUCE_VERSION, _FETCH_VERSION = 7, 11
_RESULT_BYTES = 30
"""The size of one partition's Produce response: index, error code, two offsets and a time."""
_FETCH_BYTES = MIB
"""The default `max.partition.fetch.bytes` of Kafka's consumers."""
_OFFSET_PLACEHOLDER = 0x0123456789ABCDEF
"""A recognisable fetch offset, which marks where to put the real one in an encoded request."""


class Client(Protocol):
    """A non-blocking client on one socket, which `run` drives."""

    socket: socket.socket

    @property
    def is_done(self) -> bool: ...

    def receive(self) -> None: ...

    def send(self) -> bool:
        """Send the requests that are due, and say whether some must wait for buffer space."""


class ProduceClient:
    """A client that sends one connection's share of a workload's Produce requests.

    By default it keeps `load.in_flight` requests outstanding (closed loop). With an `interval_s` it
    sends on a fixed schedule, whatever the broker does (open loop).
    """

    def __init__(
        self,
        wire: WireConnection,
        topic: str,
        lane: ConnectionShare,
        load: ProduceWorkload,
        interval_s: float = 0,
    ) -> None:
        step = load.batches_per_request
        groups = [lane.partitions[at : at + step] for at in range(0, len(lane.partitions), step)]
        requests = _requests(wire, topic, groups, load)
        self.socket = wire.socket
        self.count = load.rounds * len(groups)
        self.batches = load.rounds * len(lane.partitions)
        self.started = 0.0
        self.answered_at: list[float] = []
        self._interval_s = interval_s
        self._window = load.in_flight
        self._request_bytes = memoryview(b"".join(requests))
        self._ends = [0, *accumulate(map(len, requests))]
        self._sent_bytes = 0
        self._received = b""
        # The position of the first error code's low byte. It follows the size, the correlation id,
        # the topic count and name, the partition count and index, and the code's high byte.
        self._code_at = 4 + 4 + 4 + 2 + len(topic) + 4 + 4 + 1
        self._around_bytes = self._code_at - 5 + 4
        self._is_uniform = all(len(group) == 1 for group in groups)

    @property
    def is_done(self) -> bool:
        return len(self.answered_at) >= self.count

    def due_at(self, number: int) -> float:
        """Return when a request was due to be sent, even if the socket was full at that time."""
        if self._interval_s:
            return self.started + number * self._interval_s
        return self.answered_at[number - self._window] if number >= self._window else self.started

    def latencies_s(self) -> list[float]:
        return [at - self.due_at(number) for number, at in enumerate(self.answered_at)]

    def due(self) -> int:
        """Return how many requests should have been sent by now."""
        if self._interval_s:
            return min(int((perf_counter() - self.started) // self._interval_s) + 1, self.count)
        return min(len(self.answered_at) + self._window, self.count)

    def send(self) -> bool:
        request_bytes = self._request_bytes
        cycles, rest = divmod(max(self.due(), 0), len(self._ends) - 1)
        due_bytes = cycles * len(request_bytes) + self._ends[rest]
        try:
            while (unsent_bytes := due_bytes - self._sent_bytes) > 0:
                start = self._sent_bytes % len(request_bytes)
                self._sent_bytes += self.socket.send(request_bytes[start : start + unsent_bytes])
        except BlockingIOError:
            return True
        return False

    def receive(self) -> None:
        if not (data := self.socket.recv(65536)):
            raise Error("the broker closed a connection during the run")
        data, code_at = self._received + data, self._code_at
        if self._is_uniform:
            size_bytes = self._around_bytes + _RESULT_BYTES
            count = len(data) // size_bytes
            end = count * size_bytes
            codes = data[code_at:end:size_bytes]
        else:
            count, end, codes = 0, 0, b""
            while (following := end + 4 + int.from_bytes(data[end : end + 4])) <= len(data):
                codes += data[end + code_at : following - 4 : _RESULT_BYTES]
                count, end = count + 1, following
        if any(codes):
            raise Error(f"the broker refused a batch with Kafka's error code {max(codes)}")
        self._received = data[end:]
        self.answered_at += [perf_counter()] * count


def _requests(
    wire: WireConnection, topic: str, groups: Sequence[Sequence[int]], load: ProduceWorkload
) -> list[bytes]:
    """Encode the requests of one cycle, which the client repeats until the workload is sent.

    Idempotent batches have sequence numbers and cannot repeat, so their cycle is the whole run.
    """
    empty = [{"name": topic, "partition_data": []}]
    opening = encode_request(PRODUCE, _PRODUCE_VERSION, acks=-1, topic_data=empty)[4:-4]
    batches = load.batches[: load.rounds]
    if load.idempotent:
        producer = wire.new_producer()
        batches = [
            assemble(
                read_header(batch)._replace(
                    base_sequence=number * load.records_per_batch, **producer
                ),
                batch[HEADER_BYTES:],
            )
            for number in range(load.rounds)
            for batch in [batches[number % len(batches)]]
        ]
    bodies = (
        opening
        + len(group).to_bytes(4)
        + b"".join(struct.pack(">ii", index, len(batch)) + batch for index in group)
        for batch in batches
        for group in groups
    )
    return [len(body).to_bytes(4) + body for body in bodies]


class FetchClient:
    """A client that fetches a range of one partition, with one request in flight.

    The batches must be uncompressed and all of one size, since they are counted by their bytes.
    """

    def __init__(
        self,
        wire: WireConnection,
        topic: str,
        partition: int,
        load: ProduceWorkload,
        offsets: range,
    ) -> None:
        wanted = {
            "partition": partition,
            "fetch_offset": _OFFSET_PLACEHOLDER,
            "partition_max_bytes": _FETCH_BYTES,
        }
        request = encode_request(
            FETCH,
            _FETCH_VERSION,
            max_wait=timedelta(milliseconds=500),
            min_bytes=1,
            topics=[{"topic": topic, "partitions": [wanted]}],
            forgotten_topics_data=[],
        )
        self.socket = wire.socket
        self.count = len(offsets) // load.records_per_batch
        self.arrived_at: list[float] = []
        """When each batch arrived."""
        self._before, _, self._after = request.partition(_OFFSET_PLACEHOLDER.to_bytes(8))
        self._start_offset = offsets.start
        self._batch_bytes, self._records_per_batch = load.plain_bytes, load.records_per_batch
        self._code_at = 4 + 4 + 4 + 2 + 4 + 4 + 2 + len(topic) + 4 + 4
        self._records_at = self._code_at + 2 + 3 * 8 + 4 + 4 + 4
        self._buffer = memoryview(bytearray(self._records_at + _FETCH_BYTES + load.plain_bytes))
        self._received_bytes = 0
        self._is_in_flight = False

    @property
    def is_done(self) -> bool:
        return len(self.arrived_at) >= self.count

    @property
    def _offset(self) -> int:
        return self._start_offset + len(self.arrived_at) * self._records_per_batch

    def send(self) -> bool:
        if not (self._is_in_flight or self.is_done):
            self._is_in_flight = True
            self.socket.sendall(self._before + self._offset.to_bytes(8) + self._after)
        return False

    def receive(self) -> None:
        buffer, start = self._buffer, self._records_at
        if not (received_bytes := self.socket.recv_into(buffer[self._received_bytes :])):
            raise Error("the broker closed a connection during the run")
        self._received_bytes = end = self._received_bytes + received_bytes
        if end < start or end < 4 + int.from_bytes(buffer[:4]):
            return
        if code := buffer[self._code_at + 1]:
            raise Error(f"the broker refused a fetch with Kafka's error code {code}")
        count = (end - start) // self._batch_bytes  # Kafka's last batch may be partial.
        if count and int.from_bytes(buffer[start : start + 8]) != self._offset:
            raise Error(f"the broker did not answer with the batch at offset {self._offset}")
        self.arrived_at += [perf_counter()] * count
        self._received_bytes, self._is_in_flight = 0, False


def run(clients: Sequence[Client], tick: Callable[[], float] | None = None) -> None:
    """Drive clients until all are done. `tick`, if given, returns the time to wait in each loop."""
    # Pacing needs `select`: the other selectors round a timeout up to a millisecond.
    with selectors.SelectSelector() if tick else selectors.DefaultSelector() as selector:

        def step(key: selectors.SelectorKey, events: int) -> None:
            client: Client = key.data
            if events & selectors.EVENT_READ:
                client.receive()
            wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if client.send() else 0)
            if client.is_done:
                selector.unregister(client.socket)
            elif wanted != key.events:
                selector.modify(client.socket, wanted, client)

        for client in clients:
            client.socket.setblocking(False)
            step(selector.register(client.socket, selectors.EVENT_READ, client), 0)
        timeout_s, heard_at = TIMEOUT.total_seconds(), perf_counter()
        while keys := selector.get_map():
            if ready := selector.select(tick() if tick else timeout_s):
                heard_at = perf_counter()
            elif perf_counter() - heard_at >= timeout_s:
                raise Error("the broker stopped answering during the run")
            for key, events in ready:
                step(key, events)
            for key in list(keys.values()) if tick else ():
                step(key, 0)
