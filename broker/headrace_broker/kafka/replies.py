"""Sends one connection's Produce responses in order, while some wait for replication.

With acks=all, a response waits until each of its partitions' high watermarks has passed the batch,
as in Kafka's `DelayedProduce`. Later responses queue behind it. Only one partition is watched at a
time: one that the first response in the queue is waiting for.
"""

import asyncio
import struct
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Final, NamedTuple

from headrace_broker.errors import ApiError
from headrace_broker.log.partition import Partition
from headrace_broker.meters import Histogram

_OUTCOME: Final = struct.Struct(">ihq")
"""How a partition's result begins: its index, error code and base offset."""


class ReplicationWait(NamedTuple):
    """An offset that a partition's high watermark must reach, within one leader epoch."""

    partition: Partition
    end_offset: int
    leader_epoch: int
    result: int
    """The index of this partition's result in `PendingResponse.parts`."""


class PendingResponse:
    """A Produce response that waits for replication.

    The response is encoded in advance as a success. If a partition's wait fails, the error code is
    patched in.
    """

    __slots__ = ("header", "parts", "waits")

    def __init__(self, parts: list[bytes], waits: list[ReplicationWait]) -> None:
        self.header = b""
        self.parts = parts
        self.waits = waits

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def awaited(self) -> Partition | None:
        """Return a partition that is still replicating, or None if the response can be sent."""
        while self.waits:
            partition, end_offset, leader_epoch, at = self.waits[-1]
            try:
                if not partition.is_committed(end_offset, epoch=leader_epoch):
                    return partition
            except ApiError as refusal:
                outcome = _OUTCOME.pack(partition.index, refusal.code, -1)
                self.parts[at] = outcome + self.parts[at][_OUTCOME.size :]
            self.waits.pop()
        return None


Reply = bytes | PendingResponse


class _Timing(NamedTuple):
    """A queue entry that records the latency of the responses before it, once they are sent."""

    began: float
    requests: int


class ProduceResponses:
    """One connection's queue of Produce responses."""

    def __init__(
        self, transport: asyncio.Transport, latency_s: Histogram, *, on_sent: Callable[[], None]
    ) -> None:
        """`on_sent` is called after responses that had to wait have been sent."""
        self.queue: deque[Reply | _Timing] = deque()
        self._latency_s = latency_s
        self._transport = transport
        self._on_sent = on_sent
        self._watched: Partition | None = None

    def send(self, replies: Sequence[Reply], began: float) -> None:
        """Send or queue responses. Each is one `PendingResponse`, or a header and then a body."""
        if self.queue or PendingResponse in map(type, replies):
            is_first, pending = (
                not self.queue,
                sum(type(each) is PendingResponse for each in replies),
            )
            self.queue += (*replies, _Timing(began, (len(replies) + pending) // 2))
            if is_first:
                self._send_ready()
        else:
            self._transport.write(b"".join(replies))  # type: ignore[arg-type]
            self._latency_s.add(perf_counter() - began, len(replies) // 2)

    def abandon(self) -> None:
        """Drop the queued responses, because the connection has closed."""
        self.queue.clear()
        self._watch(None)
        self._on_sent = lambda: None  # A cycle would keep the connection's buffers until a GC.

    def _watch(self, partition: Partition | None) -> None:
        if self._watched:
            self._watched.watchers.discard(self._wake)
        if partition:
            partition.watchers.add(self._wake)
        self._watched = partition

    def _wake(self) -> None:
        # Deferred: one replica fetch may advance many high watermarks, and then one write serves
        # them all.
        self._watch(None)
        asyncio.get_running_loop().call_soon(self._go_on)

    def _go_on(self) -> None:
        if self._send_ready():
            self._on_sent()

    def _send_ready(self) -> bool:
        ready: list[bytes] = []
        while self.queue:
            if isinstance(reply := self.queue[0], bytes):
                ready.append(reply)
            elif isinstance(reply, _Timing):
                self._latency_s.add(perf_counter() - reply.began, reply.requests)
            elif partition := reply.awaited():
                self._watch(partition)
                break
            else:
                ready += (reply.header, *reply.parts)
            self.queue.popleft()
        if ready and not self._transport.is_closing():
            self._transport.write(b"".join(ready))
        return bool(ready)
