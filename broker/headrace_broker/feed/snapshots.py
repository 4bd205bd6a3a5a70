"""Opens snapshots, and manages the holds and named snapshots that keep their data.

`holds.py` describes those records, and `hold_table.py` stores them. Any broker can open a snapshot.
Only the controller expires records and moves jobs' named snapshots forward.

Invariants:
- A new snapshot starts where retention alone would start the topic, so a series of overlapping
  holds cannot keep a record for ever.
- A hold or named snapshot is stored before its stream gets a response, unless the store is failing.
- The stored hold of a following stream may lag behind the stream, but is never ahead of it. A move
  forward is stored once it would free a segment, and otherwise a few times per `stream_hold_time`.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from uuid import UUID

from msgspec.structs import replace

from headrace.connection.feed import JobSlot, Snapshot
from headrace.connection.times import TimeRequest
from headrace_broker.clock import new_id, now_ms
from headrace_broker.errors import ApiError, Code, SnapshotGone, over_limit
from headrace_broker.feed import holds, snapshot_times
from headrace_broker.feed.footprints import Footprint, Footprints, expired_bytes
from headrace_broker.feed.hold_table import HoldKey, HoldTable, NameEdit
from headrace_broker.feed.holds import NamedSnapshot, Offsets, StreamHold
from headrace_broker.feed.snapshot_ranges import SnapshotRanges, check_bounds, check_shape
from headrace_broker.metadata.topics import Topic
from headrace_broker.node import Node

log = logging.getLogger(__name__)

_RECORDINGS_PER_HOLD = 4
_GAVE_WAY = (
    "gave way to producers, since its data was past retention, and a broker's disk was full or its "
    "user's snapshot_bytes was used up"
)


class Snapshots:
    """The operations on holds and named snapshots. Any method may raise `ApiError`."""

    def __init__(self, node: Node, footprints: Footprints, spans: SnapshotRanges) -> None:
        self.footprints = footprints
        self._node = node
        self._spans = spans
        self.table = table = HoldTable(node.cluster, node.topics)
        self._named, self._holds, self._renewed_ms = table.named, table.holds, table.renewed_ms
        self._renewable_since_ms = now_ms()
        """Since when the store has been reachable. An outage does not count against a hold."""
        self._name_moved_ms: dict[HoldKey, int] = {}
        self._lagging: set[UUID] = set()
        """Topics in which storing a move may have been deferred since the last `tidy`."""
        self._expired: dict[UUID, list[Footprint]] = {}
        """The expired segments of the topics that were in `_lagging` at the last `tidy`."""

    async def open(
        self,
        topic: Topic,
        token: str,
        name: str | None,
        given: Snapshot | None,
        *,
        follows: bool = False,
        member: JobSlot | None = None,
        times: TimeRequest | None = None,
        after_offsets: Offsets = (),
        owner: str = "",
    ) -> Snapshot:
        """Hold and return a snapshot: `given`, else the named one, else a new one of the topic.

        `token` identifies the stream. Opening again with the same token renews or moves its hold.
        `times` applies unless a snapshot is given, and `after_offsets` only to a new, unnamed one.
        """
        if given is None:
            if name is None:
                return await self._take(topic, token, times, after_offsets, follows=follows)
            named = await self.name(topic, name, follows=follows, times=times, owner=owner)
            given = snapshot_times.within(name, named, times, follows=follows)
        elif name is not None:
            await self._use((topic.id, name), follows=follows)
        check_shape(topic, given)
        key, hold = (topic.id, token), StreamHold(topic.id, given.starts, (), follows, owner=owner)
        if member and follows and name is not None:
            if member.slot >= member.slots:
                raise ApiError(Code.INVALID_REQUEST, "a job has no such slot")
            starts = holds.least([given.starts, member.resume_offsets])
            hold = replace(hold, starts=starts, job=name, slot=member.slot, slots=member.slots)
        await self._check_eviction(topic, key, given)
        # A resuming job opens its name's original snapshot before it loads its state, so that range
        # may be gone without harm.
        if not (follows and self.has_moved(topic, name, given)):
            for partition in topic.partitions[: len(given.ends)]:
                # Other partitions are checked when the manifest is built.
                if partition.is_leader and not partition.followers:
                    check_bounds(topic, partition, given)
        self._require_room(key, self._holds)
        if self.table.has_store and not self._can_stay(key, hold):
            await self._try_to_store(key, hold)
        return given

    async def _take(
        self,
        topic: Topic,
        token: str,
        times: TimeRequest | None,
        after_offsets: Offsets,
        *,
        follows: bool,
    ) -> Snapshot:
        """Take a new snapshot, and narrow the stream's hold to it."""
        snapshot = await self._take_under_hold(topic, token, times, after_offsets, follows=follows)
        if follows or any(snapshot.starts):
            hold = StreamHold(topic.id, snapshot.starts, (), follows)
            await self._try_to_store((topic.id, token), hold)
        return snapshot

    async def _take_named(
        self,
        topic: Topic,
        keep: Callable[[Snapshot], NameEdit],
        name: str,
        times: TimeRequest | None,
        *,
        follows: bool,
    ) -> None:
        """Take a new snapshot, and store it under a name before retention can delete any of it."""
        token = new_id().hex
        snapshot = await self._take_under_hold(topic, token, times, follows=follows)
        try:
            await self.table.edit_name((topic.id, name), keep(snapshot))
        finally:
            await self.release(topic.id, token)

    async def _take_under_hold(
        self,
        topic: Topic,
        token: str,
        times: TimeRequest | None,
        after_offsets: Offsets = (),
        *,
        follows: bool,
    ) -> Snapshot:
        """Take a new snapshot, leaving a hold on the whole topic under `token`.

        The hold is stored first, so that nothing is deleted while the leaders are being asked.
        """
        cluster, is_at_end = (
            self._node.cluster,
            snapshot_times.starts_at_end(times, follows=follows),
        )
        bounds = times.fixed(now_ms()) if times and not is_at_end else None
        for partition in topic.partitions:
            cluster.leader_of((topic.id, partition.index))
        self._require_room(key := (topic.id, token), self._holds)
        await self.table.put_hold(key, StreamHold(topic.id, (0,) * len(topic.partitions), ()))
        try:
            snapshot = await self._spans.take(
                topic, bounds, after_offsets, revision=cluster.cache.revision
            )
        except ApiError:
            await self.release(topic.id, token)
            raise
        return snapshot_times.end_of(snapshot) if is_at_end else snapshot

    def has_moved(self, topic: Topic, name: str | None, snapshot: Snapshot) -> bool:
        """Say whether `snapshot` is a name's original snapshot, which its job has moved past."""
        named = self._named.get((topic.id, name or ""))
        if named is None or not named.has_moved:
            return False
        whole = replace(snapshot, times=named.snapshot.times)
        return named.snapshot == whole or snapshot_times.end_of(named.snapshot) == snapshot

    async def _try_to_store(self, key: HoldKey, hold: StreamHold | None) -> None:
        """Store or delete a hold, ignoring failure so that the stream can go on reading.

        The next renewal retries a failed write, and a hold that was not deleted expires.
        """
        with suppress(ApiError):
            await self.table.put_hold(key, hold)

    async def _check_eviction(self, topic: Topic, key: HoldKey, given: Snapshot) -> None:
        """Raise `SnapshotGone` if a stream's hold was evicted and it still needs expired data."""
        old = self._holds.get(key)
        if old is None or not old.evicted:
            return
        spans = zip(await self.footprints.of(topic), given.starts, given.ends, strict=False)
        if any(start < min(end, each.retained_offset) for each, start, end in spans):
            if self.table.has_store and self._is_due(self._renewed_ms.get(key, 0)):
                await self._try_to_store(key, old)
            raise SnapshotGone(
                f"this stream's hold on {topic.name!r} {_GAVE_WAY}; open a new stream, and to "
                "keep data whatever happens, pin a named snapshot"
            )

    def _can_stay(self, key: HoldKey, new: StreamHold) -> bool:
        """Say whether writing a hold can be skipped. A following stream moves it very often."""
        old = self._holds.get(key)
        if old is None or self._is_due(self._renewed_ms[key]):
            return False
        if old == new:
            return True
        only_moves = new.follows and replace(old, starts=new.starts) == new
        return only_moves and not self._is_urgent(key[0], old.starts, new.starts)

    def _is_due(self, recorded_ms: int) -> bool:
        return now_ms() - recorded_ms >= self._node.settings.stream_hold_time / _RECORDINGS_PER_HOLD

    def _is_urgent(self, topic_id: UUID, old: Offsets, new: Offsets) -> bool:
        """Say whether a move must be stored at once, because it goes back or frees a segment."""
        self._lagging.add(topic_id)
        expired = self._expired.get(topic_id, ())
        old += (0,) * (len(new) - len(old))
        frees = expired_bytes(expired, new) < expired_bytes(expired, old)
        return frees or holds.goes_back(old, new)

    async def release(self, topic_id: UUID, token: str, last: JobSlot | None = None) -> None:
        """End a hold. For a job's stream, `last` says where that stream would resume."""
        await self.table.refresh()
        if not self.table.has_store or (old := self._holds.get(key := (topic_id, token))) is None:
            return
        closed = None
        if old.job is not None and last and not old.evicted:
            partitions = len(self._node.topics.with_id(topic_id).partitions)
            closed = replace(old, starts=last.resume_offsets[:partitions], closed=True)
        await self._try_to_store(key, closed)

    async def name(
        self,
        topic: Topic,
        name: str,
        held: Snapshot | None = None,
        *,
        follows: bool = False,
        times: TimeRequest | None = None,
        owner: str = "",
    ) -> NamedSnapshot:
        """Return a named snapshot, creating it if the name is new.

        The new snapshot is `held` if that is given, and otherwise the topic's current contents
        within `times`. An expired name is revived if `held` is the snapshot that it had.
        """

        def is_free(named: NamedSnapshot | None) -> bool:
            return named is None or (named.expired and named.snapshot == held)

        def keep(snapshot: Snapshot) -> NameEdit:
            epochs = [partition.leader_epoch for partition in topic.partitions]
            made = NamedSnapshot(
                snapshot, epochs, now_ms(), now_ms(), fixed_ms=0 if follows else None, owner=owner
            )
            return lambda named: made if is_free(named) else named

        key = (topic.id, name)
        await self.table.refresh()
        self._require_room(key, self._named)
        if is_free(self._named.get(key)):
            await (
                self.table.edit_name(key, keep(held))
                if held
                else self._take_named(topic, keep, name, times, follows=follows)
            )
        _live(topic, name, self._named.get(key))
        await self._use(key, follows=follows)
        return _live(topic, name, self._named.get(key))

    async def _use(self, key: HoldKey, *, follows: bool) -> None:
        """Record a use of a named snapshot, so that it does not expire.

        The time is updated at most once per thousandth of `snapshot_expiry`, so that opening seldom
        costs a write.
        """

        def is_stale(used_ms: int) -> bool:
            return now_ms() - used_ms >= self._node.settings.snapshot_expiry // 1000

        def used(named: NamedSnapshot | None) -> NamedSnapshot | None:
            if named is None or named.expired:
                return named
            if follows and named.fixed_ms is None:
                named = replace(named, fixed_ms=named.used_ms)
            elif not follows and named.fixed_ms is not None:
                if named.has_moved:
                    return named
                if is_stale(named.fixed_ms):
                    return replace(named, fixed_ms=now_ms(), used_ms=now_ms())
            return replace(named, used_ms=now_ms()) if is_stale(named.used_ms) else named

        if self.table.has_store and used(named := self._named.get(key)) != named:
            with suppress(ApiError):
                await self.table.edit_name(key, used)

    async def pin(self, topic: Topic, name: str, pinned: bool) -> NamedSnapshot:
        await self.table.refresh()
        await self.table.edit_name(
            key := (topic.id, name),
            lambda named: replace(_live(topic, name, named), pinned=pinned, used_ms=now_ms()),
        )
        return _live(topic, name, self._named.get(key))

    async def drop(self, topic: Topic, name: str) -> NamedSnapshot:
        await self.table.refresh()
        named = _existing(topic, name, self._named.get(key := (topic.id, name)))
        await self.table.edit_name(key, lambda _: None)
        return named

    async def evict(self, key: HoldKey, record: StreamHold | NamedSnapshot) -> None:
        """End a hold or an unpinned named snapshot early, and mark its record as evicted."""

        def evicted(named: NamedSnapshot | None) -> NamedSnapshot | None:
            if named is None or named.pinned or named.expired:
                return named
            return replace(named, expired=True, evicted=True)

        if isinstance(record, NamedSnapshot):
            await self.table.edit_name(key, evicted)
        elif hold := self._holds.get(key):
            await self.table.put_hold(key, replace(hold, starts=(), evicted=True))
        what = f"snapshot {key[1]!r}" if isinstance(record, NamedSnapshot) else "a stream's hold"
        log.warning("%s on topic %s %s", what, self._node.topics.with_id(key[0]).name, _GAVE_WAY)

    async def everything(self) -> list[tuple[HoldKey, NamedSnapshot]]:
        """Return the named snapshots of all topics, including expired ones."""
        await self.table.refresh()
        return sorted(self._named.items(), key=lambda item: item[0])

    async def names(self, topic: Topic) -> dict[str, NamedSnapshot]:
        return {name: named for (id, name), named in await self.everything() if id == topic.id}

    def holding(self) -> dict[UUID, list[tuple[HoldKey, StreamHold | NamedSnapshot]]]:
        """Return, by topic, the named snapshots and then the holds that keep data."""
        found: dict[UUID, list[tuple[HoldKey, StreamHold | NamedSnapshot]]] = defaultdict(list)
        for key, named in self._named.items():
            if not named.expired:
                found[key[0]].append((key, named))
        for key, hold in self._holds.items():
            if hold.is_active:
                found[key[0]].append((key, hold))
        return found

    def renewed_ms(self, key: HoldKey) -> int:
        return self._renewed_ms.get(key, 0)

    async def tidy(self) -> None:
        """Measure what following streams hold back and, on the controller, expire old records."""
        lagging, self._lagging, expired = self._lagging, set(), {}
        for topic_id in lagging:
            with suppress(ApiError):
                expired[topic_id] = await self.footprints.of(self._node.topics.with_id(topic_id))
        self._expired = expired
        if not self.table.has_store:
            self._renewable_since_ms = now_ms()
        elif self._node.cluster.cache.controller_id == self._node.id:
            with suppress(ApiError):
                await self._move_and_expire()

    async def _move_and_expire(self) -> None:
        """Move jobs' named snapshots forward, and expire unused holds and named snapshots."""
        jobs: dict[HoldKey, list[StreamHold]] = defaultdict(list)
        for key in sorted(self._holds, key=self._renewed_ms.__getitem__):
            if (hold := self._holds[key]).job is not None and not hold.evicted:
                jobs[key[0], hold.job].append(hold)
        self._name_moved_ms = {key: at for key, at in self._name_moved_ms.items() if key in jobs}
        for key, members in jobs.items():
            await self._move_name(key, members)
        for key in list(self._holds):
            renewed_ms = max(self._renewed_ms.get(key, now_ms()), self._renewable_since_ms)
            if now_ms() - renewed_ms > self._node.settings.stream_hold_time:
                await self.table.expire_hold(key)
        for key, named in list(self._named.items()):
            if self._aged(named) is not named:
                await self.table.edit_name(key, self._aged)

    async def _move_name(self, key: HoldKey, members: Sequence[StreamHold]) -> None:
        named = self._named.get(key)
        if named is None or (named.expired and not named.evicted):
            return
        old = named.resume_offsets or named.snapshot.starts
        new = holds.resume_offsets(old, members)
        has_stopped = not any(hold.is_active for hold in members)
        if new == old or not (
            has_stopped
            or self._is_due(self._name_moved_ms.get(key, 0))
            or (named.moves and self._is_urgent(key[0], old, new))
        ):
            return
        moved = replace(named, resume_offsets=new)
        # Revive the name: the job has continued without the data that was evicted.
        if named.evicted:
            moved = replace(moved, expired=False, evicted=False, fixed_ms=0)
        await self.table.edit_name(key, partial(_if_still, named, moved))
        self._name_moved_ms[key] = now_ms()

    def _aged(self, named: NamedSnapshot | None) -> NamedSnapshot | None:
        """Apply `snapshot_expiry` to a named snapshot. If nothing changes, return it as it is."""
        oldest_ms = now_ms() - self._node.settings.snapshot_expiry
        if named is None or named.pinned or named.expired:
            return named
        if named.used_ms < oldest_ms:
            return replace(named, expired=True)
        return replace(named, fixed_ms=0) if 0 < (named.fixed_ms or 0) < oldest_ms else named

    def _require_room(self, key: HoldKey, among: Collection[HoldKey]) -> None:
        if key not in among and len(among) >= (limit := self._node.settings.max_snapshots):
            raise over_limit("max_snapshots", limit)


def _if_still(
    old: NamedSnapshot, new: NamedSnapshot, found: NamedSnapshot | None
) -> NamedSnapshot | None:
    return new if found == old else found


def _existing(topic: Topic, name: str, named: NamedSnapshot | None) -> NamedSnapshot:
    if named is None:
        fix = f"see `headrace snapshot list {topic.name}`"
        raise SnapshotGone(f"{topic.name!r} has no snapshot {name!r}; {fix}")
    return named


def _live(topic: Topic, name: str, named: NamedSnapshot | None) -> NamedSnapshot:
    if (named := _existing(topic, name, named)).expired:
        raise SnapshotGone(
            f"snapshot {name!r} of {topic.name!r} {_GAVE_WAY if named.evicted else 'has expired'}; "
            "use another name, or drop this one with `headrace snapshot drop` so that it can mean "
            "the topic as it is now"
        )
    return named
