"""A partition's producer state, for idempotence and transactions (KIP-98).

For each producer id, the state has the epoch, the next sequence number, the last few batches (to
recognise retries) and the first offset of any open transaction. Index files and `.remote` files
store it, and a scan of the later batches brings it up to date. `admitted` is never stored.
"""

import struct
from collections import deque
from collections.abc import Iterator
from typing import Final

from headrace.records.batch import TRANSACTIONAL_BIT, Header
from headrace_broker.errors import ApiError, Code
from headrace_broker.log.aborts import Aborted

REMEMBERED_BATCHES: Final = 5
"""How many batches are kept for each producer: as many as a Kafka client may have in flight."""
EXPIRY_MS: Final = 24 * 60 * 60 * 1000
MAX_PRODUCERS: Final = 100_000
"""At this many producers, a new one displaces the oldest that has no open transaction."""
_JUST_NOW: Final = -1
"""A `seen_ms` that saves an append from reading the clock. The next `expire` fills in the time."""
_SEQUENCES: Final = 2**31
_PRODUCER: Final = struct.Struct("<qhiqqB")
_BATCH: Final = struct.Struct("<iiq")


class _Producer:
    __slots__ = ("batches", "epoch", "next_sequence", "seen_ms")

    def __init__(self, epoch: int, next_sequence: int) -> None:
        self.epoch = epoch
        self.next_sequence = next_sequence
        self.batches: deque[tuple[int, int, int]] = deque(maxlen=REMEMBERED_BATCHES)
        """The latest batches, each as its base sequence, last offset delta and base offset."""
        self.seen_ms = _JUST_NOW


class ProducerStates:
    """The state of every producer to one partition, like Kafka's `ProducerStateManager`."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Producer] = {}
        self.open: dict[int, int] = {}
        """By producer id, the first offset of its transaction that has no marker yet."""
        self.admitted: dict[int, int] = {}
        """By producer id, the epoch in which the coordinator added this partition to its open
        transaction."""

    def check(self, header: Header) -> int | None:
        """Check a batch's producer epoch, sequence number and transaction before it is appended.

        Returns the original's base offset if the batch is a retry, or else None. Raises `ApiError`.
        """
        producer = self._by_id.get(header.producer_id)
        if header.attributes & TRANSACTIONAL_BIT or self.open:
            self._check_transaction(header)
        if producer is None:
            self.expect(header)
            return None
        if header.producer_epoch == producer.epoch:
            if header.base_sequence == producer.next_sequence:
                return None
            for base_sequence, delta, base_offset in producer.batches:
                if (base_sequence, delta) == (header.base_sequence, header.last_offset_delta):
                    return base_offset
            if header.base_sequence < producer.next_sequence and not producer.batches:
                return None  # With no batch on record, the expected sequence was only a guess.
            expected = producer.next_sequence
        elif header.producer_epoch < producer.epoch:
            raise ApiError(
                Code.INVALID_PRODUCER_EPOCH,
                f"epoch {header.producer_epoch} is older than this producer's {producer.epoch}",
            )
        elif header.base_sequence == 0:
            return None
        else:
            expected = 0
        raise ApiError(
            Code.OUT_OF_ORDER_SEQUENCE_NUMBER,
            f"the batch starts at sequence {header.base_sequence}, but {expected} is next",
        )

    def expect(self, header: Header) -> None:
        """Note the first sequence number of an unknown producer, before its batch is appended.

        A new producer may start at any sequence. But if its first batch is refused, a later batch
        that is already in flight must not be accepted ahead of the retry.
        """
        if header.producer_id not in self._by_id:
            self._begin_epoch(header.producer_id, header.producer_epoch, header.base_sequence)

    def _begin_epoch(self, id: int, epoch: int, next_sequence: int) -> _Producer:
        if len(self._by_id) >= MAX_PRODUCERS and id not in self._by_id:
            self._by_id.pop(next((old for old in self._by_id if old not in self.open), -1), None)
        producer = self._by_id[id] = _Producer(epoch, next_sequence)
        return producer

    def expect_again(self, before: "ProducerStates") -> None:
        """After a truncation, keep a sequence number for each producer whose batches are all gone.

        As with `expect`, this stops a later batch from overtaking the retry of an earlier one.
        """
        for id, each in before._by_id.items():
            first_sequence = each.batches[0][0] if each.batches else each.next_sequence
            self._by_id.setdefault(id, _Producer(each.epoch, first_sequence))

    def _check_transaction(self, header: Header) -> None:
        if header.attributes & TRANSACTIONAL_BIT:
            self.require_admitted(header.producer_id, header.producer_epoch)
        elif header.producer_id in self.open:
            raise ApiError(Code.INVALID_TXN_STATE, "this producer's transaction is still open")

    def require_admitted(self, producer_id: int, epoch: int) -> None:
        """Raise `ApiError` unless this partition is part of the producer's open transaction.

        A stray write would start a hanging transaction, which no coordinator ever ends (KIP-890).
        """
        if (admitted := self.admitted.get(producer_id)) == epoch:
            return
        producer = self._by_id.get(producer_id)
        if admitted is not None or (producer and epoch < producer.epoch):
            raise ApiError(Code.INVALID_PRODUCER_EPOCH, "a newer producer has this one's id")
        raise ApiError(Code.INVALID_TXN_STATE, "the partition is not in an open transaction")

    def record(self, header: Header, base_offset: int) -> None:
        """Update a producer's state for a batch that has been appended."""
        _, _, _, _, _, attributes, delta, _, _, producer_id, epoch, base_sequence, _ = header
        producer = self._by_id.get(producer_id)
        if producer is None or producer.epoch != epoch:
            producer = self._begin_epoch(producer_id, epoch, 0)
        producer.next_sequence = (base_sequence + delta + 1) % _SEQUENCES
        producer.batches.append((base_sequence, delta, base_offset))
        producer.seen_ms = _JUST_NOW
        if attributes & TRANSACTIONAL_BIT:
            self.open.setdefault(producer_id, base_offset)

    def end(self, marker: Header, offset: int, *, commit: bool) -> Aborted | None:
        """Apply a transaction marker, and return the transaction if it aborts records here."""
        id = marker.producer_id
        if id not in self._by_id or self._by_id[id].epoch < marker.producer_epoch:
            self._begin_epoch(id, marker.producer_epoch, 0)
        self._by_id[id].seen_ms = _JUST_NOW
        first_offset = self.open.pop(id, None)
        if commit or first_offset is None:
            return None
        return Aborted(id, first_offset, offset, min(self.open.values(), default=offset + 1))

    def epoch(self, producer_id: int) -> int:
        """Return a producer's latest epoch here, or -1 if it is unknown."""
        return producer.epoch if (producer := self._by_id.get(producer_id)) else -1

    def last_batches(self) -> dict[int, int]:
        """Return the base offset of each producer's last batch, by producer id."""
        return {id: each.batches[-1][2] for id, each in self._by_id.items() if each.batches}

    def describe(self, now_ms: int) -> Iterator[tuple[int, int, int, int]]:
        """Yield each producer's id, epoch and last sequence, and roughly when it last wrote."""
        for id, each in self._by_id.items():
            last_sequence = (each.next_sequence - 1) % _SEQUENCES if each.batches else -1
            yield id, each.epoch, last_sequence, now_ms if each.seen_ms < 0 else each.seen_ms

    def expire(self, now_ms: int, idle_ms: int = EXPIRY_MS) -> None:
        """Forget the producers that have been idle for `idle_ms` and have no open transaction."""
        for id, producer in list(self._by_id.items()):
            if producer.seen_ms == _JUST_NOW:
                producer.seen_ms = now_ms
            elif now_ms - producer.seen_ms >= idle_ms and id not in self.open:
                del self._by_id[id]

    def encode(self) -> bytes:
        parts = []
        for id, producer in self._by_id.items():
            state = (
                producer.epoch,
                producer.next_sequence,
                producer.seen_ms,
                self.open.get(id, -1),
            )
            parts.append(_PRODUCER.pack(id, *state, len(producer.batches)))
            parts += [_BATCH.pack(*batch) for batch in producer.batches]
        return b"".join(parts)

    @classmethod
    def decode(cls, data: bytes) -> "ProducerStates":
        producers = cls()
        position = 0
        while position < len(data):
            id, epoch, next_sequence, seen_ms, opened, count = _PRODUCER.unpack_from(data, position)
            start = position + _PRODUCER.size
            position = start + count * _BATCH.size
            producer = producers._by_id[id] = _Producer(epoch, next_sequence)
            producer.seen_ms = seen_ms
            if opened >= 0:
                producers.open[id] = opened
            producer.batches.extend(_BATCH.iter_unpack(data[start:position]))
        return producers
