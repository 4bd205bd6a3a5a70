"""A group under KIP-848, in which the broker assigns and each member catches up by heartbeats.

Whenever members, subscriptions or topics change, the group's epoch rises and every member gets a
target. A member first gives up what is not in its target, and only then moves to the new epoch and
takes what is.

Invariant: a partition is assigned to, or being revoked from, at most one member.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
from msgspec.structs import replace

from headrace_broker.errors import ApiError, Code
from headrace_broker.groups.assignors import ASSIGNORS
from headrace_broker.groups.budget import RequireRoom, text_bytes
from headrace_broker.groups.patterns import check_pattern, compile_pattern
from headrace_broker.metadata.partition_state import TopicIdPartition

LEAVE, STEP_OUT = -1, -2
"""Epochs with which a member leaves: for good, or as a static member that will be back."""

_MEMBER_BYTES, _NAME_BYTES, _PARTITION_BYTES = 1500, 150, 400
"""Estimates of the memory that each takes, apart from what its client chose."""

Catalog = Mapping[str, tuple[UUID, int]]
"""Each topic's id and size. A change gives a new object."""


class ConsumerMember(msgspec.Struct):
    id: str
    instance_id: str | None = None
    rack_id: str | None = None
    client_id: str = ""
    client_host: str = ""
    user: str = ""
    rebalance_ms: int = 0
    topic_names: frozenset[str] = frozenset()
    topic_regex: str = ""
    assignor: str | None = None
    epoch: int = 0
    previous_epoch: int = 0
    target: frozenset[TopicIdPartition] = frozenset()
    assigned: dict[TopicIdPartition, int] = {}
    """With the epoch in which it got each."""
    revoking: dict[TopicIdPartition, int] = {}

    @property
    def size_bytes(self) -> int:
        """Without its partitions. Text counts twice: the coordinator also keeps it as stored."""
        texts = (self.id, self.instance_id, self.rack_id, self.client_id, self.topic_regex)
        chosen = text_bytes(*texts, *self.topic_names)
        return _MEMBER_BYTES + _NAME_BYTES * len(self.topic_names) + 2 * chosen


class ConsumerGroupMetadata(msgspec.Struct, tag="consumer"):
    epoch: int = 1
    assignor: str = next(iter(ASSIGNORS))
    topics: dict[str, tuple[UUID, int]] = {}
    """Those that the members subscribe to, as they were when the targets were made."""
    emptied_ms: int = 0


class HeartbeatRequest(NamedTuple):
    """A heartbeat. None means that a field has not changed."""

    member_id: str
    epoch: int
    instance_id: str | None = None
    rack_id: str | None = None
    client_id: str | None = None
    client_host: str | None = None
    rebalance_ms: int | None = None
    topic_names: frozenset[str] | None = None
    topic_regex: str | None = None
    assignor: str | None = None
    owned: frozenset[TopicIdPartition] | None = None
    user: str | None = None


TopicAuthorizer = Callable[[str, str, str], bool]
"""Whether a user at an address may know of a topic. A regular expression matches no others."""


class HeartbeatResponse(NamedTuple):
    epoch: int
    assigned: Collection[TopicIdPartition] | None
    """None if the member knows it."""


_SUBSCRIPTION = ("topic_names", "topic_regex", "assignor", "user")
_DETAILS = ("rack_id", "client_id", "client_host", "rebalance_ms", *_SUBSCRIPTION)


class ConsumerGroup:
    kind = protocol_type = "consumer"

    def __init__(
        self,
        facts: ConsumerGroupMetadata,
        members: Iterable[ConsumerMember] = (),
        *,
        now_ms: int,
        session_ms: int,
        authorizer: TopicAuthorizer = lambda *_: True,
        require_room: RequireRoom = lambda _: None,
    ) -> None:
        self.facts = facts
        self.members = {member.id: member for member in members}
        self.outbox: list[tuple[object, Any]] = []
        self.unsaved = False
        self._session_ms = session_ms
        self._authorizer = authorizer
        self._require_room = require_room
        self._catalog: Catalog | None = None
        self._expiry = dict.fromkeys(self.members, now_ms + session_ms)
        self._revoke_by = {
            m.id: now_ms + m.rebalance_ms for m in self.members.values() if m.revoking
        }
        self._taken = {p for m in self.members.values() for p in (*m.assigned, *m.revoking)}
        self.size_bytes = self._size_with(self.members.values(), facts.topics)

    @property
    def is_empty(self) -> bool:
        return not self.members

    @property
    def state(self) -> str:
        settled = all(map(self._is_settled, self.members.values()))
        return "Empty" if self.is_empty else "Stable" if settled else "Reconciling"

    def stored(self) -> Mapping[str, msgspec.Struct]:
        return {"": self.facts, **self.members}

    def subscribed_topics(self) -> set[str]:
        return set(self.facts.topics).union(*(m.topic_names for m in self.members.values()))

    def heartbeat(
        self, beat: HeartbeatRequest, catalog: Catalog, *, now_ms: int
    ) -> HeartbeatResponse:
        if beat.epoch < 0:
            self._leave(self._member(beat), beat.epoch, catalog, now_ms)
            return HeartbeatResponse(beat.epoch, None)
        if beat.epoch:
            self._check_epoch(self._member(beat), beat)
        if beat.topic_regex:
            check_pattern(beat.topic_regex)
        may_grow = self._require_room_for(beat, catalog)
        member, is_new = (self._member(beat), False) if beat.epoch else self._arrive(beat)
        self._expiry[member.id] = now_ms + self._session_ms
        changes = [
            name for name in _DETAILS if getattr(beat, name) not in (None, getattr(member, name))
        ]
        for name in changes:
            setattr(member, name, getattr(beat, name))
        self.unsaved |= bool(changes)
        resubscribed = is_new or any(name in _SUBSCRIPTION for name in changes)
        if resubscribed or catalog is not self._catalog:
            self._retarget(catalog, forced=resubscribed)
        if may_grow:
            self.size_bytes = self._size_with(self.members.values(), self.facts.topics)
        before = member.assigned.keys()
        if not self._is_settled(member):
            self._reconcile(member, beat.owned, now_ms)
        # A member says everything again after any trouble, and then must be told everything.
        subscribes = beat.topic_names is not None or beat.topic_regex is not None
        full = beat.epoch == 0 or (subscribes and None not in (beat.rebalance_ms, beat.owned))
        told = full or member.assigned.keys() != before
        return HeartbeatResponse(member.epoch, list(member.assigned) if told else None)

    def is_waiting(self, member_id: str) -> bool:
        """Say whether a member's target has partitions that others have yet to give up."""
        member = self.members.get(member_id)
        return member is not None and not self._is_settled(member)

    def check_commit(self, member_id: str, epoch: int, parts: Iterable[TopicIdPartition]) -> None:
        if epoch < 0 and self.is_empty:
            return
        member = self._named(member_id)
        # A member that has not heard of its new epoch may still commit what it had by then.
        since = member.assigned | member.revoking
        owns = epoch < member.epoch and all(since.get(part, epoch + 1) <= epoch for part in parts)
        if epoch != member.epoch and not owns:
            raise ApiError(Code.STALE_MEMBER_EPOCH, f"the member's epoch is {member.epoch}")

    def check_fetch(self, member_id: str | None, epoch: int) -> None:
        if (member_id is not None or epoch >= 0) and self._named(member_id or "").epoch != epoch:
            raise ApiError(Code.STALE_MEMBER_EPOCH, "the member has a newer epoch")

    def next_deadline_ms(self) -> int | None:
        return min([*self._expiry.values(), *self._revoke_by.values()], default=None)

    def tick(self, now_ms: int, catalog: Catalog) -> None:
        deadlines = [*self._expiry.items(), *self._revoke_by.items()]
        self.remove({id for id, at in deadlines if at <= now_ms}, catalog, now_ms=now_ms)

    def remove(self, member_ids: Collection[str], catalog: Catalog, *, now_ms: int) -> None:
        for id in member_ids:
            member = self._forget(id)
            self._taken -= {*member.assigned, *member.revoking}
        if member_ids:
            self.facts.emptied_ms = now_ms
            try:
                self._require_room_with(self.members.values(), catalog)
            except ApiError:  # Leaving must work, so topics that are new since have to wait.
                catalog = self.facts.topics
            self._retarget(catalog, forced=True)
            self.size_bytes = self._size_with(self.members.values(), self.facts.topics)

    def find(self, member_id: str, instance_id: str | None) -> ConsumerMember:
        if instance_id is None:
            return self._named(member_id)
        if (member := self._instance(instance_id)) is None:
            raise ApiError(Code.UNKNOWN_MEMBER_ID, f"the group has no instance {instance_id!r}")
        if member_id not in ("", member.id):
            raise ApiError(Code.FENCED_INSTANCE_ID, "another process is this instance")
        return member

    def _member(self, beat: HeartbeatRequest) -> ConsumerMember:
        member = self.members.get(beat.member_id)
        if member and beat.instance_id in (None, member.instance_id):
            return member
        return self.find(beat.member_id, beat.instance_id)

    def _named(self, member_id: str) -> ConsumerMember:
        if member := self.members.get(member_id):
            return member
        raise ApiError(Code.UNKNOWN_MEMBER_ID, f"the group has no member {member_id!r}")

    def _instance(self, instance_id: str | None) -> ConsumerMember | None:
        members = self.members.values() if instance_id is not None else ()
        return next((each for each in members if each.instance_id == instance_id), None)

    def _forget(self, member_id: str) -> ConsumerMember:
        self._expiry.pop(member_id, None)
        self._revoke_by.pop(member_id, None)
        return self.members.pop(member_id)

    def _arrive(self, beat: HeartbeatRequest) -> tuple[ConsumerMember, bool]:
        """Return the member that joins, and whether it is new to the group."""
        self.unsaved = True
        if old := self._instance(beat.instance_id):
            if old.epoch != STEP_OUT:
                raise ApiError(Code.UNRELEASED_INSTANCE_ID, "this instance has not left yet")
            if beat.member_id in self.members.keys() - {old.id}:
                raise ApiError(Code.INVALID_REQUEST, "another member has this id")
            # Keep its place in the order, on which the range assignor depends.
            self.members = {beat.member_id if m is old else id: m for id, m in self.members.items()}
            del self._expiry[old.id]
            old.id, old.epoch, old.previous_epoch = beat.member_id, 0, 0
            return old, False
        is_new = beat.member_id not in self.members
        member = self.members.setdefault(beat.member_id, ConsumerMember(beat.member_id))
        member.instance_id = beat.instance_id or member.instance_id
        return member, is_new

    def _leave(self, member: ConsumerMember, epoch: int, catalog: Catalog, now_ms: int) -> None:
        if epoch == LEAVE:
            self.remove([member.id], catalog, now_ms=now_ms)
            return
        self._release(member)
        member.epoch, member.assigned = STEP_OUT, dict.fromkeys(member.assigned, 0)
        self.unsaved = True

    def _check_epoch(self, member: ConsumerMember, beat: HeartbeatRequest) -> None:
        # The answer that raised its epoch may have been lost. That is safe if it owns no more.
        owns_no_more = beat.owned is not None and beat.owned <= member.assigned.keys()
        missed = beat.epoch == member.previous_epoch < member.epoch and owns_no_more
        if beat.epoch != member.epoch and not missed:
            raise ApiError(Code.FENCED_MEMBER_EPOCH, "give up all partitions, and join again")

    def _require_room_for(self, beat: HeartbeatRequest, catalog: Catalog) -> bool:
        """Refuse a heartbeat before it changes anything. Say whether it may change the size."""
        if beat.epoch:
            old: ConsumerMember | None = self._member(beat)
        else:
            old = self._instance(beat.instance_id) or self.members.get(beat.member_id)
        changes = {
            name: value
            for name in ("instance_id", *_DETAILS)
            if (value := getattr(beat, name)) not in (None, getattr(old, name, None))
        }
        if beat.epoch and not changes and catalog is self._catalog:
            return False
        new = replace(old or ConsumerMember(""), id=beat.member_id, **changes)
        self._require_room_with([new, *(m for m in self.members.values() if m is not old)], catalog)
        return True

    def _require_room_with(self, members: Collection[ConsumerMember], catalog: Catalog) -> None:
        names = self._subscriptions(members, catalog).values()
        topics = {name: catalog[name] for each in names for name in each}
        self._require_room(self._size_with(members, topics) - self.size_bytes)

    def _size_with(self, members: Iterable[ConsumerMember], topics: Catalog) -> int:
        # Members hold the partitions of an old subscription until they have revoked them.
        partitions = max(sum(count for _, count in topics.values()), len(self._taken))
        assignment_bytes = _PARTITION_BYTES * partitions + _NAME_BYTES * len(topics)
        return assignment_bytes + text_bytes(*topics) + sum(m.size_bytes for m in members)

    def _subscriptions(
        self, members: Iterable[ConsumerMember], catalog: Catalog
    ) -> dict[str, set[str]]:
        """Return, by member id, the topics that exist and that the member subscribes to."""

        @cache
        def matching(regex: str) -> list[str]:
            return list(filter(compile_pattern(regex).fullmatch, catalog)) if regex else []

        @cache
        def seen(regex: str, user: str, host: str) -> list[str]:
            return [name for name in matching(regex) if self._authorizer(user, host, name)]

        return {
            m.id: catalog.keys()
            & m.topic_names.union(seen(m.topic_regex, m.user, m.client_host[1:]))
            for m in members
        }

    def _retarget(self, catalog: Catalog, *, forced: bool) -> None:
        self._catalog, facts = catalog, self.facts
        names = self._subscriptions(self.members.values(), catalog)
        topics = {name: catalog[name] for each in names.values() for name in each}
        if not forced and topics == facts.topics:
            return
        votes = Counter(member.assignor for member in self.members.values() if member.assignor)
        facts.assignor = max(ASSIGNORS, key=votes.__getitem__)
        facts.epoch, facts.topics, self.unsaved = facts.epoch + 1, topics, True
        targets = ASSIGNORS[facts.assignor](
            dict(topics.values()),
            {
                id: dict.fromkeys(topics[name][0] for name in sorted(each))
                for id, each in names.items()
            },
            {id: set(member.target) for id, member in self.members.items()},
        )
        for id, member in self.members.items():
            if member.target != targets[id]:
                member.target = frozenset(targets[id])

    def _is_settled(self, member: ConsumerMember) -> bool:
        whole = len(member.assigned) == len(member.target)
        return member.epoch == self.facts.epoch and whole and not member.revoking

    def _reconcile(
        self, member: ConsumerMember, owned: frozenset[TopicIdPartition] | None, now_ms: int
    ) -> None:
        def still_owns(parts: Iterable[TopicIdPartition]) -> bool:
            return owned is None or not owned.isdisjoint(parts)

        if member.revoking and still_owns(member.revoking):
            return
        before = (member.epoch, member.assigned, member.revoking)
        self._release(member)
        member.revoking = {p: at for p, at in member.assigned.items() if p not in member.target}
        member.assigned = {p: at for p, at in member.assigned.items() if p in member.target}
        if member.revoking and still_owns(member.revoking):
            self._revoke_by[member.id] = now_ms + member.rebalance_ms
        else:
            self._release(member)
            if member.epoch != self.facts.epoch:
                member.previous_epoch, member.epoch = member.epoch, self.facts.epoch
            free = member.target - self._taken
            member.assigned |= dict.fromkeys(sorted(free), member.epoch)
            self._taken |= free
        self.unsaved |= before != (member.epoch, member.assigned, member.revoking)

    def _release(self, member: ConsumerMember) -> None:
        self._taken -= member.revoking.keys()
        self._revoke_by.pop(member.id, None)
        member.revoking = {}
