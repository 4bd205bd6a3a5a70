"""Writes a load's rows to a topic exactly once, however often the load is interrupted.

Every block carries a load mark (`records/loads.py`) that names its load and its first row. These
marks are the only record of a load's progress. Acknowledgements cannot serve as one: a broker that
loses its hot tier loses the tail of each partition, which leaves gaps among acknowledged rows. So
the loader asks the broker which rows the topic holds, both before and after writing, and `--resume`
writes the gaps.

The last block is sent only after all the others are acknowledged. Once retention has deleted
records from a topic, rows cannot be counted, and the presence of that block is what shows that an
earlier load finished.
"""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Literal

import msgspec
import pyarrow as pa

from headrace.admin import Admin
from headrace.connection.bootstrap import Bootstrap
from headrace.errors import AccessDenied, BrokerUnavailable, DataError, Error, TopicNotFound
from headrace.files.inputs import Inputs
from headrace.files.shuffling import shuffled
from headrace.producer import Producer
from headrace.records.loads import Load, LoadQuery, StoredRows, encode_mark
from headrace.reports import TopicInfo
from headrace.units import KIB

Mode = Literal["new", "resume", "append"]

_USUAL_RECORD_BYTES = 1_000_000
"""The largest block size that fits a topic with the default max.message.bytes."""
_RECORD_OVERHEAD_BYTES = 64 * KIB
_MAX_SPANS_SHOWN = 4
_RESUME = "run the same command with --resume to write the rest"


class _MarkingProducer(Producer):
    """A producer that adds a load mark to each block, and flushes before the load's last block."""

    def __init__(self, address: str, load: Load) -> None:
        super().__init__(address)
        self._load = load
        self.next_row = 0

    def _mark(self, rows: int) -> bytes:
        first_row, self.next_row = self.next_row, self.next_row + rows
        if self.next_row == self._load.rows:
            self.flush()
        return encode_mark(self._load, first_row)


class TopicLoader:
    """One run of `headrace load` against a topic.

    The constructor creates the topic if needed and works out which rows to write. It raises `Error`
    if the load must not begin, such as when an unfinished load needs --resume or --append.
    """

    def __init__(
        self,
        inputs: Inputs,
        address: str,
        topic: str,
        *,
        mode: Mode,
        block_bytes: int,
        shuffle: bool = False,
    ) -> None:
        self.notes: list[str] = []
        self._inputs = inputs
        self._shuffle = shuffle
        self._address = address
        self._topic = topic
        self._block_bytes = block_bytes
        self._target, self._admin = Bootstrap(address), Admin(address)
        config = {"retention.ms": -1}
        if block_bytes > _USUAL_RECORD_BYTES:
            config["max.message.bytes"] = block_bytes + _RECORD_OVERHEAD_BYTES
        # Describe before creating: that needs no controller, which a cluster may lack after a
        # crash.
        try:
            self._before = self._admin.describe_topic(topic)
        except (TopicNotFound, AccessDenied):
            self._before = self._admin.create_topic(topic, config=config, exist_ok=True)
        self._could_ask = True
        self._load, self._gaps = self._choose(mode)
        self._make_room(config.get("max.message.bytes", 0))

    @property
    def missing_rows(self) -> int:
        """How many rows this run is to write."""
        return sum(map(len, self._gaps))

    def _choose(self, mode: Mode) -> tuple[Load, list[range]]:
        """Return the load to write, either resumed or new, and the ranges of rows it lacks."""
        inputs, known = self._inputs, self._known_loads(mode)
        paths = set(inputs.path_digests)
        digest = inputs.digest ^ self._shuffle  # Rows in another order make another load.
        known.sort(key=lambda stored: stored.load.number)
        same = [s for s in known if s.load.contents == digest]
        either_order = (inputs.digest, inputs.digest ^ 1)
        alike = [s for s in known if s.load.contents in either_order]
        # A finished load leaves nothing to resume, whatever order it had.
        if mode == "resume" and (same or (alike and self._is_finished(alike[-1]))):
            load = (same or alike)[-1].load
            return load, _missing(self._spans(load), inputs.rows) if same else []
        # Only the latest load of these files matters, since --append supersedes earlier ones.
        related = [
            s for s in known if s.load.contents in either_order or s.load.first_path in paths
        ]
        # --resume with no load to resume starts a new one. But if the topic has an unfinished load
        # of other files, the user has probably named the wrong ones, so refuse.
        for stored in {"new": related[-1:], "resume": related[-1:] or known, "append": []}[mode]:
            if not self._is_finished(stored):
                raise self._unfinished(stored, is_same=stored in same)
        if mode == "new" and alike:
            self.notes.append(f"{self._topic} had these rows already, and now has them again")
        number = min(max((s.load.number for s in known), default=0) + 1, 2**32 - 1)
        load = Load(digest, inputs.path_digests[0], number, secrets.randbits(32), inputs.rows)
        return load, _missing([], inputs.rows)

    def _known_loads(self, mode: Mode) -> list[StoredRows]:
        """Ask the broker which loads the topic holds.

        A broker of an earlier release stores load marks but cannot be queried for them. A load can
        still be written to it, but not resumed or verified.
        """
        try:
            return self._ask(None)
        except (TopicNotFound, BrokerUnavailable) as error:
            if mode == "resume" and isinstance(error, TopicNotFound):
                raise Error("this broker cannot say which rows it has; upgrade it") from None
            if mode != "append" and isinstance(error, BrokerUnavailable):
                raise
            self._could_ask = False
            return []

    def _is_finished(self, stored: StoredRows) -> bool:
        has_expired = any(partition.start_offset for partition in self._before.partitions)
        return stored.rows >= stored.load.rows or (has_expired and stored.has_last_row)

    def _unfinished(self, stored: StoredRows, *, is_same: bool) -> DataError:
        what = f"topic {self._topic!r} has {stored.rows:,} of the {stored.load.rows:,} rows"
        if is_same:
            return DataError(
                f"{what} of an unfinished load of these files; give --resume to write the rest, "
                "or --append to write them all again"
            )
        return DataError(
            f"{what} of an unfinished load whose files or options differ from these; --resume "
            "it as it was, delete the topic, or give --append to write all of these rows too"
        )

    def _make_room(self, record_bytes: int) -> None:
        """Raise an existing topic's max.message.bytes, if need be, to fit --block-size."""
        if int(self._before.config.get("max.message.bytes", record_bytes)) < record_bytes:
            with suppress(AccessDenied):  # The blocks may still be small enough.
                self._admin.alter_topic(self._topic, config={"max.message.bytes": record_bytes})
                self.notes.append(f"raised max.message.bytes of {self._topic} to {record_bytes}")

    def write(self, advance: Callable[[int], None]) -> None:
        """Write the missing rows, then check with the broker that the topic has each exactly once.

        Raises `Error` otherwise, with a note that says which rows the topic holds.
        """
        producer = _MarkingProducer(self._address, self._load)
        failure: Error | None = None
        try:
            with producer:
                for first_row, table in self._missing_tables():
                    producer.next_row = first_row
                    producer.send_table(self._topic, table, block_size=self._block_bytes)
                    advance(table.num_rows)
        except (Error, KeyboardInterrupt, SystemExit) as error:
            failure = error if isinstance(error, Error) else Error("the load was interrupted")
        if failure := self._verify(failure, is_settled=not producer.unconfirmed_rows):
            raise failure

    def _missing_tables(self) -> Iterator[tuple[int, pa.Table]]:
        """Yield the parts of the input that the topic lacks, each with its first row's number."""
        if not self._inputs.rows:  # One empty block still gives the topic its columns.
            yield from enumerate(self._inputs.tables())
        gaps, start = deque(self._gaps), 0
        tables = shuffled(self._inputs.tables()) if self._shuffle else self._inputs.tables()
        for table in tables if gaps else ():
            end = start + table.num_rows
            while gaps and gaps[0].start < end:
                gap = gaps.popleft()
                yield gap.start, table[gap.start - start : gap.stop - start]
                if gap.stop > end:
                    gaps.appendleft(range(end, gap.stop))
            start = end

    def _verify(self, failure: Error | None, *, is_settled: bool) -> Error | None:
        """Ask which rows the topic holds, and return the error to report, or None for success.

        `is_settled` is false if some rows were sent but not confirmed, and so may still arrive.
        """
        total = self._load.rows
        try:
            spans = self._spans(self._load)
            after = self._admin.describe_topic(self._topic)
        except Error as error:
            if not self._could_ask:
                return failure
            failure = failure or error
            failure.add_note(f"the broker cannot say which rows it has kept, so {_RESUME}")
            return failure
        gaps = _missing(spans, total)
        held = total - sum(map(len, gaps))
        if twice := sum(end - start for start, end in spans) - held:
            return DataError(
                f"{twice:,} rows are in topic {self._topic!r} twice, since two commands wrote this "
                "load at once; delete the topic, and load it again"
            )
        # With every row stored, a late interrupt or a lost acknowledgement did no harm.
        if not gaps:
            return failure if isinstance(failure, DataError) or not total else None
        if failure is None and _has_moved_start(self._before, after):
            self.notes.append(f"retention has already deleted {total - held:,} of these rows")
            return None
        failure = failure or Error("the broker has lost rows that it had acknowledged")
        if held:
            failure.add_note(_RESUME)
        written = _missing(((gap.start, gap.stop) for gap in gaps), total)
        failure.add_note(_describe(written, total) + ("" if is_settled else " so far"))
        return failure

    def _ask(self, detailed: Load | None) -> list[StoredRows]:
        body = msgspec.msgpack.encode(LoadQuery(self._topic, detailed))
        answer = self._target.call("POST", "feed", "loads", body=body)
        return msgspec.msgpack.decode(answer, type=list[StoredRows])

    def _spans(self, load: Load) -> list[tuple[int, int]]:
        return [span for stored in self._ask(load) for span in stored.spans]


def _has_moved_start(before: TopicInfo, after: TopicInfo) -> bool:
    """Return whether any record written since `before` has already been deleted."""
    ends = {partition.index: partition.end_offset for partition in before.partitions}
    return any((p.start_offset or 0) > (ends.get(p.index) or 0) for p in after.partitions)


def _missing(spans: Iterable[tuple[int, int]], total: int) -> list[range]:
    """Return the rows below `total` that no span covers."""
    gaps, covered = [], 0
    for start, end in [*sorted(spans), (total, total)]:
        if start > covered:
            gaps.append(range(covered, start))
        covered = max(covered, end)
    return gaps


def _describe(written: list[range], total: int) -> str:
    if not written:
        return "no rows were written"
    if len(written) > _MAX_SPANS_SHOWN:
        return f"{sum(map(len, written)):,} rows of {total:,} were written"
    spans = ", ".join(f"{span.start + 1:,}-{span.stop:,}" for span in written)
    return f"rows {spans} of {total:,} were written"
