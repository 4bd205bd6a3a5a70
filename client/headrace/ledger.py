"""What became of a producer's records."""

import threading
from collections import Counter
from collections.abc import Callable
from functools import partial

from confluent_kafka import KafkaError, Message

from headrace.errors import DeliveryFailed, Error

_FIXES = {
    KafkaError.MSG_SIZE_TOO_LARGE: "raise the topic's max.message.bytes, or send smaller ones",
    KafkaError.INVALID_RECORD: "if the topic is compacted, give every record a key",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "get the right to write; see `headrace user grant`",
    KafkaError._MSG_TIMED_OUT: "check that the broker is running and that its disk has room",
    KafkaError.NOT_ENOUGH_REPLICAS: "see `headrace cluster status`",
}


class Spans:
    """A set of row numbers that mostly arrive in order."""

    def __init__(self) -> None:
        self._starts_by_end: dict[int, int] = {}
        self._ends_by_start: dict[int, int] = {}

    def add(self, rows: range) -> None:
        if rows:
            start = self._starts_by_end.pop(rows.start, rows.start)
            end = self._ends_by_start.pop(rows.stop, rows.stop)
            self._starts_by_end[end], self._ends_by_start[start] = start, end

    def ranges(self) -> list[range]:
        return [range(*pair) for pair in sorted(self._ends_by_start.items())]


class Ledger:
    def __init__(self) -> None:
        self.acknowledged = Spans()
        self.unconfirmed = Spans()
        self._rows = 0
        self._failures: Counter[tuple[str | None, int, str]] = Counter()
        self._lock = threading.RLock()

    def expect_block(self, rows: int) -> Callable[[KafkaError | None, Message], None]:
        with self._lock:
            self._rows += rows
            return partial(self._note_block, range(self._rows - rows, self._rows))

    def _note_block(self, rows: range, error: KafkaError | None, message: Message) -> None:
        with self._lock:
            if error is None:
                self.acknowledged.add(rows)
            elif error.code() in (KafkaError._MSG_TIMED_OUT, KafkaError._TIMED_OUT):
                self.unconfirmed.add(rows)
            self.note(error, message)

    def note(self, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            with self._lock:
                self._failures[message.topic(), error.code(), error.str()] += 1

    def raise_any(self, diagnose: Callable[[str], Error | None]) -> None:
        """`diagnose` may know why a topic's records have timed out."""
        with self._lock:
            counts, self._failures = self._failures, Counter()
        if counts:
            topic, code, cause = next(iter(counts))
            found = diagnose(topic) if topic and code == KafkaError._MSG_TIMED_OUT else None
            raise DeliveryFailed(
                f"{counts.total()} record(s) were not acknowledged, the first of them for "
                f"{topic!r} ({cause}); {found or _FIXES.get(code, 'see the log of the broker')}"
            )
