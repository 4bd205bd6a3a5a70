"""Opening snapshots, and keeping their holds and names. `holds.py` describes those records.

Every rule is here. A single broker and a cluster differ only in where the records are stored.

Invariants:
- A new snapshot starts where retention alone would start the topic, so holds that overlap in time
  never add up to keeping a record for ever.
- A hold or a name is stored before its stream is answered, unless the store is failing.
- The stored hold of a follower may lag behind it, and is never ahead. A move forward is stored once
  it would free a segment, or else a few times in each `stream_hold_time`.
"""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from uuid import UUID

from msgspec.structs import replace

from headrace.formats.feed import JobSlot, Snapshot
from headrace_broker.cluster.topics import Topic
from headrace_broker.errors import Code, Gone, Refused, over_limit
from headrace_broker.feed import holds
from headrace_broker.feed.footprints import Footprint, Footprints, expired_bytes
from headrace_broker.feed.holds import Hold, Named, Offsets
from headrace_broker.feed.spans import check_shape
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node

log = logging.getLogger(__name__)

NAME, HOLD = "snapshot", "hold"
Key = tuple[UUID, str]
Edit = Callable[[Named | None], Named | None]

_RECORDINGS_PER_HOLD = 4
_GAVE_WAY = "gave way to producers, since a broker's disk was full and its data was past retention"


class Snapshots(ABC):
    """Any method may raise `Refused`."""

    def __init__(self, node: Node, footprints: Footprints) -> None:
        self.footprints = footprints
        self._node = node
        self._named: dict[Key, Named] = {}
        self._holds: dict[Key, Hold] = {}
        self._renewed_ms: dict[Key, int] = {}
        self._name_moved_ms: dict[Key, int] = {}
        self._lagging: set[UUID] = set()
        """Topics in which a move has been put off since the last `tidy`."""
        self._expired: dict[UUID, list[Footprint]] = {}
        """What retention would delete of the topics that were lagging at the last `tidy`."""
        self._applied_to: dict[UUID, int] = {}
        """By topic with holds, how many partitions it had when they were applied."""

    @abstractmethod
    async def _take(self, topic: Topic, token: str, *, follows: bool) -> Snapshot:
        """Hold the topic as it is."""

    @abstractmethod
    async def _take_named(self, topic: Topic, keep: Callable[[Snapshot], Edit], name: str) -> None:
        """Take the topic as it is, and edit a name with that before retention can pass it."""

    @abstractmethod
    async def _store_hold(self, key: Key, hold: Hold | None) -> None:
        """Put or remove a hold. Putting it also renews it."""

    @abstractmethod
    async def _edit_name(self, key: Key, edit: Edit) -> None:
        """Store what `edit` makes of a name's record. `edit` may be called more than once."""

    @abstractmethod
    async def _end_hold(self, key: Key) -> None:
        """Remove a hold that has run out, unless it is renewed first."""

    @abstractmethod
    def _check_bounds(self, topic: Topic, snapshot: Snapshot) -> None:
        """Raise `Gone` if this broker can tell that the snapshot has lost records."""

    @property
    def _has_store(self) -> bool:
        """False while the store is known to be out of reach. Open streams go on without it."""
        return True

    async def run(self) -> None:  # noqa: B027
        """Do whatever cannot wait for `tidy`, until cancelled."""

    async def refresh(self) -> None:  # noqa: B027
        """Hear of what other brokers have changed, if that can be done."""

    async def save(self) -> None:  # noqa: B027
        """Store what could not be stored earlier, or leave it for the next time."""

    async def open(
        self,
        topic: Topic,
        token: str,
        name: str | None,
        given: Snapshot | None,
        *,
        follows: bool = False,
        member: JobSlot | None = None,
    ) -> Snapshot:
        """Hold a snapshot: the given one, the named one, or else the topic as it is."""
        if given is None:
            if name is None:
                return await self._take(topic, token, follows=follows)
            given = (await self.name(topic, name, follows=follows)).snapshot
        elif name is not None:
            await self._use((topic.id, name), follows=follows)
        check_shape(topic, given)
        key, hold = (topic.id, token), Hold(topic.id, given.starts, (), follows)
        if member and follows and name is not None:
            if member.slot >= member.slots:
                raise Refused(Code.INVALID_REQUEST, "a job has no such slot")
            starts = holds.least([given.starts, member.resume_offsets])
            hold = replace(hold, starts=starts, job=name, slot=member.slot, slots=member.slots)
        await self._check_eviction(topic, key, given)
        # A job that resumes opens its name's first rows before it loads its state.
        if not (follows and self.has_moved(topic, name, given)):
            self._check_bounds(topic, given)
        self._require_room(key, self._holds)
        if self._has_store and not self._can_stay(key, hold):
            await self._try_to_store(key, hold)
        return given

    def has_moved(self, topic: Topic, name: str | None, snapshot: Snapshot) -> bool:
        """Say whether this is a name's own snapshot, which its job has left behind."""
        named = self._named.get((topic.id, name or ""))
        return named is not None and named.has_moved and named.snapshot == snapshot

    async def _try_to_store(self, key: Key, hold: Hold | None) -> None:
        """Reading goes on if the store fails: a renewal tries again, and a hold runs out."""
        with suppress(Refused):
            await self._store_hold(key, hold)

    async def _check_eviction(self, topic: Topic, key: Key, given: Snapshot) -> None:
        """An evicted hold comes back only for a stream that has gone on to unexpired records."""
        old = self._holds.get(key)
        if old is None or not old.evicted:
            return
        spans = zip(await self.footprints.of(topic), given.starts, given.ends, strict=False)
        if any(start < min(end, each.retained_offset) for each, start, end in spans):
            if self._has_store and self._is_due(self._renewed_ms.get(key, 0)):
                await self._try_to_store(key, old)
            raise Gone(
                f"this stream's hold on {topic.name!r} {_GAVE_WAY}; open a new stream, and to "
                "keep data whatever happens, pin a named snapshot"
            )

    def _can_stay(self, key: Key, new: Hold) -> bool:
        """Say whether a stored hold can stay as it is. A follower moves several times a second."""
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
        """Say whether a follower's move must be stored now: it goes back, or it frees a segment."""
        self._lagging.add(topic_id)
        expired = self._expired.get(topic_id, ())
        old += (0,) * (len(new) - len(old))
        frees = expired_bytes(expired, new) < expired_bytes(expired, old)
        return frees or holds.goes_back(old, new)

    async def release(self, topic_id: UUID, token: str, last: JobSlot | None = None) -> None:
        """End a hold. For a job's stream, `last` says where that stream would resume."""
        await self.refresh()
        if not self._has_store or (old := self._holds.get(key := (topic_id, token))) is None:
            return
        closed = None
        if old.job is not None and last and not old.evicted:
            partitions = len(self._node.topics.with_id(topic_id).partitions)
            closed = replace(old, starts=last.resume_offsets[:partitions], closed=True)
        await self._try_to_store(key, closed)

    async def name(
        self, topic: Topic, name: str, held: Snapshot | None = None, *, follows: bool = False
    ) -> Named:
        """Return a named snapshot, making it if this is the first that anyone has asked.

        It is made of the topic as it is, or of `held`, which also brings an expired name back.
        """

        def is_free(named: Named | None) -> bool:
            return named is None or (named.expired and named.snapshot == held)

        def keep(snapshot: Snapshot) -> Edit:
            epochs = [partition.leader_epoch for partition in topic.partitions]
            made = Named(snapshot, epochs, now_ms(), now_ms(), fixed_ms=0 if follows else None)
            return lambda named: made if is_free(named) else named

        key = (topic.id, name)
        await self.refresh()
        self._require_room(key, self._named)
        if not is_free(self._named.get(key)):
            await self._edit_name(key, lambda named: named)  # Its maker may still be storing it.
        elif held:
            await self._edit_name(key, keep(held))
        else:
            await self._take_named(topic, keep, name)
        _live(topic, name, self._named.get(key))
        await self._use(key, follows=follows)
        return _live(topic, name, self._named.get(key))

    async def _use(self, key: Key, *, follows: bool) -> None:
        """A use is recorded only now and then, so that opening seldom costs a write."""

        def is_stale(used_ms: int) -> bool:
            return now_ms() - used_ms >= self._node.settings.snapshot_expiry // 1000

        def used(named: Named | None) -> Named | None:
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

        if self._has_store and used(named := self._named.get(key)) != named:
            with suppress(Refused):
                await self._edit_name(key, used)

    async def pin(self, topic: Topic, name: str, pinned: bool) -> Named:
        await self.refresh()
        await self._edit_name(
            key := (topic.id, name),
            lambda named: replace(_live(topic, name, named), pinned=pinned, used_ms=now_ms()),
        )
        return _live(topic, name, self._named.get(key))

    async def drop(self, topic: Topic, name: str) -> Named:
        await self.refresh()
        named = _existing(topic, name, self._named.get(key := (topic.id, name)))
        await self._edit_name(key, lambda _: None)
        return named

    async def evict(self, key: Key, record: Hold | Named) -> None:
        """End an unpinned hold or name early, and leave word of why."""

        def evicted(named: Named | None) -> Named | None:
            if named is None or named.pinned or named.expired:
                return named
            return replace(named, expired=True, evicted=True)

        if isinstance(record, Named):
            await self._edit_name(key, evicted)
        elif hold := self._holds.get(key):
            await self._store_hold(key, replace(hold, starts=(), evicted=True))
        what = f"snapshot {key[1]!r}" if isinstance(record, Named) else "a stream's hold"
        log.warning("%s on topic %s %s", what, self._node.topics.with_id(key[0]).name, _GAVE_WAY)

    async def everything(self) -> list[tuple[Key, Named]]:
        await self.refresh()
        return sorted(self._named.items(), key=lambda item: item[0])

    async def names(self, topic: Topic) -> dict[str, Named]:
        return {name: named for (id, name), named in await self.everything() if id == topic.id}

    def holding(self) -> dict[UUID, list[tuple[Key, Hold | Named]]]:
        """Return, by topic, the names and then the holds that keep data."""
        found: dict[UUID, list[tuple[Key, Hold | Named]]] = defaultdict(list)
        for key, named in self._named.items():
            if not named.expired:
                found[key[0]].append((key, named))
        for key, hold in self._holds.items():
            if hold.is_active:
                found[key[0]].append((key, hold))
        return found

    def renewed_ms(self, key: Key) -> int:
        return self._renewed_ms.get(key, 0)

    async def tidy(self) -> None:
        """Measure what followers' holds keep, and hold the partitions that topics have gained."""
        lagging, self._lagging, expired = self._lagging, set(), {}
        for topic_id in lagging:
            with suppress(Refused):
                expired[topic_id] = await self.footprints.of(self._node.topics.with_id(topic_id))
        self._expired = expired
        for topic_id, count in list(self._applied_to.items()):
            if not self._node.topics.find((topic_id, 0)):
                del self._applied_to[topic_id]
            elif self._node.topics.find((topic_id, count)):
                self._apply_holds(topic_id)

    async def _move_and_expire(self, *, renewable_since_ms: int = 0) -> None:
        """Move jobs' names, and end what has run out. One broker of a cluster does this."""
        jobs: dict[Key, list[Hold]] = defaultdict(list)
        for key in sorted(self._holds, key=self._renewed_ms.__getitem__):
            if (hold := self._holds[key]).job is not None and not hold.evicted:
                jobs[key[0], hold.job].append(hold)
        self._name_moved_ms = {key: at for key, at in self._name_moved_ms.items() if key in jobs}
        for key, members in jobs.items():
            await self._move_name(key, members)
        for key in list(self._holds):
            renewed_ms = max(self._renewed_ms.get(key, now_ms()), renewable_since_ms)
            if now_ms() - renewed_ms > self._node.settings.stream_hold_time:
                await self._end_hold(key)
        for key, named in list(self._named.items()):
            if self._aged(named) is not named:
                await self._edit_name(key, self._aged)

    async def _move_name(self, key: Key, members: Sequence[Hold]) -> None:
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
        if named.evicted:  # The job has gone on without the data that its name lost.
            moved = replace(moved, expired=False, evicted=False, fixed_ms=0)
        await self._edit_name(key, partial(_if_still, named, moved))
        self._name_moved_ms[key] = now_ms()

    def _aged(self, named: Named | None) -> Named | None:
        oldest_ms = now_ms() - self._node.settings.snapshot_expiry
        if named is None or named.pinned or named.expired:
            return named
        if named.used_ms < oldest_ms:
            return replace(named, expired=True)
        return replace(named, fixed_ms=0) if 0 < (named.fixed_ms or 0) < oldest_ms else named

    def _require_room(self, key: Key, among: Collection[Key]) -> None:
        if key not in among and len(among) >= (limit := self._node.settings.max_snapshots):
            raise over_limit("max_snapshots", limit)

    def _note_hold(self, key: Key, hold: Hold | None) -> bool:
        """Take a hold as renewed or removed, and say whether it has changed."""
        old = self._holds.get(key)
        if hold is None:
            self._holds.pop(key, None)
            self._renewed_ms.pop(key, None)
        else:
            self._holds[key], self._renewed_ms[key] = hold, now_ms()
        return old != hold

    def _apply_holds(self, topic_id: UUID) -> None:
        try:
            partitions = self._node.topics.with_id(topic_id).partitions
        except Refused:
            return
        records: list[Hold | Named] = [
            *(n for key, n in self._named.items() if key[0] == topic_id and not n.expired),
            *(hold for key, hold in self._holds.items() if key[0] == topic_id and hold.is_active),
        ]
        distinct = {holds.held_from(record, len(partitions)) for record in records}
        for partition in partitions:
            partition.held_offset = min(
                (each[partition.index] for each in distinct if partition.index < len(each)),
                default=None,
            )
        self._applied_to[topic_id] = len(partitions)


def _if_still(old: Named, new: Named, found: Named | None) -> Named | None:
    return new if found == old else found


def _existing(topic: Topic, name: str, named: Named | None) -> Named:
    if named is None:
        fix = f"see `headrace snapshot list {topic.name}`"
        raise Gone(f"{topic.name!r} has no snapshot {name!r}; {fix}")
    return named


def _live(topic: Topic, name: str, named: Named | None) -> Named:
    if (named := _existing(topic, name, named)).expired:
        raise Gone(
            f"snapshot {name!r} of {topic.name!r} {_GAVE_WAY if named.evicted else 'has expired'}; "
            "use another name, or drop this one with `headrace snapshot drop` so that it can mean "
            "the topic as it is now"
        )
    return named
