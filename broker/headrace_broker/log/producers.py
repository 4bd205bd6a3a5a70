"""One partition's memory of its idempotent producers, which turns a retry into a no-op."""

import struct
from collections import deque

from headrace.formats.batch import Header
from headrace_broker.errors import Code, Refused

REMEMBERED_BATCHES = 5
"""As many as a Kafka client may have in flight."""
EXPIRY_MS = 24 * 60 * 60 * 1000
_JUST_NOW = -1
"""Spares a write the clock: the next `expire` puts in the time."""
_SEQUENCES = 2**31
_PRODUCER = struct.Struct("<qhiqB")
_BATCH = struct.Struct("<iiq")


class _Producer:
    __slots__ = ("batches", "epoch", "next_sequence", "seen_ms")

    def __init__(self, epoch: int, next_sequence: int) -> None:
        self.epoch = epoch
        self.next_sequence = next_sequence
        self.batches: deque[tuple[int, int, int]] = deque(maxlen=REMEMBERED_BATCHES)
        """Base sequence, record count and base offset."""
        self.seen_ms = _JUST_NOW


class Producers:
    def __init__(self) -> None:
        self._by_id: dict[int, _Producer] = {}

    def check(self, header: Header) -> int | None:
        """Return the base offset that a batch already has, if it is a retry. Raises `Refused`."""
        producer = self._by_id.get(header.producer_id)
        if producer is None:
            # It may start anywhere. But if this batch has to wait and is then refused, the ones
            # behind it must not overtake its retry.
            self._by_id[header.producer_id] = _Producer(header.producer_epoch, header.base_sequence)
            return None
        if header.producer_epoch == producer.epoch:
            if header.base_sequence == producer.next_sequence:
                return None
            for base_sequence, count, base_offset in producer.batches:
                if (base_sequence, count) == (header.base_sequence, header.record_count):
                    return base_offset
            expected = producer.next_sequence
        elif header.producer_epoch < producer.epoch:
            raise Refused(
                Code.INVALID_PRODUCER_EPOCH,
                f"epoch {header.producer_epoch} is older than this producer's {producer.epoch}",
            )
        elif header.base_sequence == 0:
            return None
        else:
            expected = 0
        raise Refused(
            Code.OUT_OF_ORDER_SEQUENCE_NUMBER,
            f"the batch starts at sequence {header.base_sequence}, but {expected} is next",
        )

    def record(self, header: Header, base_offset: int) -> None:
        _, _, _, _, _, _, _, _, _, producer_id, epoch, base_sequence, count = header
        producer = self._by_id.get(producer_id)
        if producer is None or producer.epoch != epoch:
            producer = self._by_id[producer_id] = _Producer(epoch, 0)
        producer.next_sequence = (base_sequence + count) % _SEQUENCES
        producer.batches.append((base_sequence, count, base_offset))
        producer.seen_ms = _JUST_NOW

    def expire(self, now_ms: int) -> None:
        for id, producer in list(self._by_id.items()):
            if producer.seen_ms == _JUST_NOW:
                producer.seen_ms = now_ms
            elif now_ms - producer.seen_ms >= EXPIRY_MS:
                del self._by_id[id]

    def encode(self) -> bytes:
        parts = []
        for id, producer in self._by_id.items():
            state = (producer.epoch, producer.next_sequence, producer.seen_ms)
            parts.append(_PRODUCER.pack(id, *state, len(producer.batches)))
            parts += [_BATCH.pack(*batch) for batch in producer.batches]
        return b"".join(parts)

    @classmethod
    def decode(cls, data: bytes) -> "Producers":
        producers = cls()
        position = 0
        while position < len(data):
            id, epoch, next_sequence, seen_ms, count = _PRODUCER.unpack_from(data, position)
            start = position + _PRODUCER.size
            position = start + count * _BATCH.size
            producer = producers._by_id[id] = _Producer(epoch, next_sequence)
            producer.seen_ms = seen_ms
            producer.batches.extend(_BATCH.iter_unpack(data[start:position]))
        return producers
