"""What a connection's last Fetch asked for, so that the next costs only what has changed.

A consumer asks for the same partitions again and again, and most have nothing new. So each one is
remembered, with the offsets that it was last answered with, and is watched. A Fetch then reads only
the *pending* partitions: those that the client or the log has changed, and those that still have
records or an error to report.

A client with a fetch session (KIP-227) sends and receives only those changes. Any other client
still lists every partition, and pays a comparison and a copy for each that is not pending.

Unlike Kafka's, a session belongs to its connection and ends with it, so no client can use or evict
another's. Clients start a new session after any reconnection.

Invariants:
- A partition that is not pending is being watched, has nothing to read, and has a current `head`.
- `pending` is in the order of service. A partition that gets records goes last, so none starves.
"""

import asyncio
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final
from uuid import UUID

from headrace.units import MIB
from headrace_broker.access.callers import Caller
from headrace_broker.access.rules import Rules
from headrace_broker.errors import Code
from headrace_broker.kafka.fetch_parser import Fetch, Wanted
from headrace_broker.log.aborts import Aborted
from headrace_broker.log.partition import Partition

NO_SESSION: Final = 0
"""The session id of a response that has no session."""
_MAX_INT32: Final = 2**31 - 1
_PARTITION_BYTES: Final = 700
"""Roughly the memory that a `CachedPartition` takes, apart from its topic's name."""


@dataclass
class FetchSessionBudget:
    """The memory that all of a broker's sessions may keep between requests."""

    free_bytes: int = 128 * MIB


class CachedPartition:
    """One partition of a session, with its share of the response that is being made."""

    __slots__ = (
        *("aborted", "code", "end_offset", "has_changed", "head", "log"),
        *("more", "read_replica", "records", "session", "size_bytes", "topic", "wanted"),
    )

    def __init__(self, session: "FetchSession", topic: str | UUID, wanted: Wanted) -> None:
        self.session = session
        self.topic = topic
        self.wanted = wanted
        self.log: Partition | None = None
        """The partition, once it has been found and the caller may read it."""
        self.has_changed = False
        """Whether the log or `wanted` has changed since the last read began."""
        self.head = b""
        """The encoded index, error code and offsets of the last response."""
        self.code = Code.NONE
        self.read_replica = -1
        """The follower that the client is sent to, or -1."""
        self.records: list[bytes | memoryview] = []
        """Consecutive batches, in one part for each hot block or disk read."""
        self.size_bytes = 0
        """The size of `records`."""
        self.end_offset = 0
        """The offset after `records`."""
        self.aborted: Sequence[Aborted] = ()
        self.more = False
        """Whether the partition has readable records beyond those in `records`."""

    def clear_records(self) -> None:
        if self.size_bytes:
            self.records, self.size_bytes, self.aborted = [], 0, ()

    def watch(self, log: Partition | None) -> None:
        if self.log:
            self.log.watchers.discard(self.note_change)
        if log:
            log.watchers.add(self.note_change)
        self.log = log

    def note_change(self) -> None:
        if not self.has_changed:
            self.has_changed = True
            self.session.pending[self] = None
            self.session.wake()


class FetchSession:
    """The partitions that one connection fetches, like Kafka's `FetchSession`."""

    def __init__(self, budget: FetchSessionBudget) -> None:
        self.id = NO_SESSION
        self.topics: dict[str | UUID, dict[int, CachedPartition]] = {}
        """By topic and index, in the order of the last full request."""
        self.pending: dict[CachedPartition, None] = {}
        self._budget = budget
        self._next_epoch = 0
        self._form: tuple[int, bool] | None = None
        """The request version and the isolation level, on which every `head` depends."""
        self._caller: Caller | None = None
        self._rules: Rules | None = None
        self._is_woken = False
        self._waiter: asyncio.Future[None] | None = None

    def begin(self, fetch: Fetch, version: int) -> Code:
        """Apply a request. An error code leaves the session as it was."""
        form = version, fetch.read_committed
        if not fetch.is_incremental:
            if form != self._form:
                self.close()
            self._replace(fetch.topics)
            self._form, self._next_epoch = form, 1
            wants_session = fetch.session_epoch == 0
            self.id = random.randint(1, _MAX_INT32) if wants_session else NO_SESSION
            return Code.NONE
        if self.id == NO_SESSION or (fetch.session_id, form) != (self.id, self._form):
            return Code.FETCH_SESSION_ID_NOT_FOUND
        if fetch.session_epoch != self._next_epoch:
            return Code.INVALID_FETCH_SESSION_EPOCH
        self._next_epoch = self._next_epoch % _MAX_INT32 + 1
        for topic, partitions in fetch.topics:
            cached = self.topics.setdefault(topic, {})
            self._update(topic, partitions, known=cached, into=cached)
        for topic, indexes in fetch.forgotten:
            cached = self.topics.get(topic, {})
            self._forget(cached.pop(index) for index in indexes if index in cached)
        for topic, _ in (*fetch.topics, *fetch.forgotten):
            if not self.topics.get(topic):
                self.topics.pop(topic, None)
        return Code.NONE

    def _replace(self, topics: Iterable[tuple[str | UUID, list[Wanted]]]) -> None:
        old, self.topics = self.topics, {}
        for topic, partitions in topics:  # A topic may be listed more than once.
            cached = self.topics.setdefault(topic, {})
            self._update(topic, partitions, known=old.get(topic, {}), into=cached)
            if not cached:
                del self.topics[topic]
        for topic, known in old.items():
            if known.keys() != (kept := self.topics.get(topic, {}).keys()):
                self._forget(known[index] for index in known.keys() - kept)

    def _update(
        self,
        topic: str | UUID,
        partitions: list[Wanted],
        *,
        known: dict[int, CachedPartition],
        into: dict[int, CachedPartition],
    ) -> None:
        for wanted in partitions:
            index = wanted[0]
            if (cached := known.get(index)) is None and (cached := into.get(index)) is None:
                cached = CachedPartition(self, topic, wanted)
                self._budget.free_bytes -= _size_bytes(topic)
                cached.note_change()
            elif cached.wanted != wanted:
                cached.wanted = wanted
                cached.note_change()
            into[index] = cached

    def _forget(self, partitions: Iterable[CachedPartition]) -> None:
        for cached in partitions:
            cached.watch(None)
            self.pending.pop(cached, None)
            self._budget.free_bytes += _size_bytes(cached.topic)

    def to_read(self, caller: Caller, rules: Rules) -> list[CachedPartition]:
        """Return the pending partitions: all, to authorise again, if the user or ACLs changed."""
        if caller is not self._caller or rules is not self._rules:
            self._caller, self._rules = caller, rules
            for cached in self._all():
                cached.watch(None)
                cached.note_change()
        self._is_woken = False
        return list(self.pending)

    def wake(self) -> None:
        self._is_woken = True
        self._end_wait()

    def _end_wait(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait_for_change(self, deadline: float) -> bool:
        """Wait for a change since the last `to_read`. Return False if the deadline comes first."""
        if not self._is_woken:
            loop = asyncio.get_running_loop()
            self._waiter, timer = loop.create_future(), loop.call_at(deadline, self._end_wait)
            try:
                await self._waiter
            finally:
                timer.cancel()
        return self._is_woken

    @property
    def may_stay(self) -> bool:
        """Whether the session is kept after this response. If not, the client is told so."""
        return bool(self.topics) and self._budget.free_bytes >= 0

    def end_request(self) -> None:
        """Let go of the response's records, and of the partitions that have no more to report."""
        if not self.may_stay:
            self.close()
        for cached in list(self.pending):
            if cached.records:  # It stays pending, since the client may ask for them again.
                self.pending[cached] = self.pending.pop(cached)
                cached.clear_records()
            elif not (cached.has_changed or cached.more or cached.code or cached.read_replica >= 0):
                del self.pending[cached]

    def close(self) -> None:
        self._forget(self._all())
        self.id, self.topics = NO_SESSION, {}

    def _all(self) -> list[CachedPartition]:
        return [cached for of_topic in self.topics.values() for cached in of_topic.values()]


def _size_bytes(topic: str | UUID) -> int:
    return _PARTITION_BYTES + (len(topic) if isinstance(topic, str) else 0)
