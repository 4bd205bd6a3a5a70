"""A produce workload: its shape, and the record batches that it sends."""

import random
import time
from dataclasses import asdict, dataclass
from functools import cached_property

from headrace.records.batch import HEADER_BYTES, assemble, build_batch, read_header
from headrace.records.compression import Codec, compress
from headrace.units import KIB, MIB, format_size

_DISTINCT_BATCHES = 7
"""How many different batches a workload cycles through.

It is coprime with any likely number of requests in flight, so that a lost, duplicated or reordered
batch shows when the topic is read back.
"""
_RECORD_OVERHEAD_BYTES = 11
_REQUEST_BYTES = MIB
"""The default `max.request.size`, at which Kafka's producer stops adding batches to a request."""
_WORDS = 500


@dataclass(frozen=True, kw_only=True)
class ProduceWorkload:
    """A description of Produce traffic with acks=all. Sizes are before compression."""

    total_bytes: int
    record_bytes: int = KIB
    batch_bytes: int = 16 * KIB
    """A batch has as many records as fit, and at least one."""
    partitions: int = 4
    connections: int = 4
    in_flight: int = 5
    codec: str = "none"
    idempotent: bool = False

    @property
    def records_per_batch(self) -> int:
        room_bytes = self.batch_bytes - HEADER_BYTES
        return max(room_bytes // (self.record_bytes + _RECORD_OVERHEAD_BYTES), 1)

    @property
    def batches_per_request(self) -> int:
        return max(_REQUEST_BYTES // max(self.batch_bytes, self.record_bytes), 1)

    @cached_property
    def _plain(self) -> list[memoryview]:
        noise = random.Random(0)
        words = [noise.randbytes(4).hex().encode() for _ in range(_WORDS)]

        def value() -> bytes:
            if self.codec == "none":
                return noise.randbytes(self.record_bytes)
            return b" ".join(noise.choices(words, k=self.record_bytes // 8))[: self.record_bytes]

        now_ms = time.time_ns() // 1_000_000
        return [
            build_batch([value() for _ in range(self.records_per_batch)], timestamp=now_ms)
            for _ in range(_DISTINCT_BATCHES)
        ]

    @property
    def plain_bytes(self) -> int:
        """The uncompressed size of each batch, which is what throughput is counted in."""
        return len(self._plain[0])

    @cached_property
    def batches(self) -> list[memoryview]:
        codec = Codec[self.codec.upper()]
        return [
            assemble(
                read_header(batch)._replace(attributes=codec),
                compress(codec, bytes(batch[HEADER_BYTES:])),
            )
            for batch in self._plain
        ]

    @property
    def rounds(self) -> int:
        """How many batches each connection sends to each of its partitions."""
        pairs = max(self.partitions, self.connections)
        return max(self.total_bytes // self.plain_bytes // pairs, 1)

    def __getstate__(self) -> dict[str, object]:
        """Pickle only the fields. The cached batches are memoryviews, and are rebuilt on demand."""
        return asdict(self)

    def __str__(self) -> str:
        batches = "singly" if self.records_per_batch == 1 else f"in {format_size(self.batch_bytes)}"
        facts = [
            f"{format_size(self.record_bytes)} records {batches}",
            f"{self.partitions:,} partition(s)",
            f"{self.connections} connection(s) with {self.in_flight} in flight",
            *[self.codec] * (self.codec != "none"),
            *["idempotent"] * self.idempotent,
        ]
        return ", ".join(facts)
