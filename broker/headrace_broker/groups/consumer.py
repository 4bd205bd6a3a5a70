"""The state machine of a group under the consumer protocol (KIP-848), in which the broker assigns.

Whenever members, subscriptions or topics change, the group epoch rises and every member gets a
target assignment. Each member then reconciles through its heartbeats: it first revokes the
partitions that are not in its target, and only then moves to the new epoch and receives those of
its target that no other member still holds.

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
"""The member epochs that mean leaving: for good, or as a static member that will be back."""

_MEMBER_BYTES, _NAME_BYTES, _PARTITION_BYTES = 1500, 150, 400
"""Estimated memory per member, topic name and partition, without client-supplied data."""

Catalog = Mapping[str, tuple[UUID, int]]
"""Each topic's id and partition count, by name. Any change makes a new object, so comparing
identities detects one."""


class ConsumerMember(msgspec.Struct):
    """A member of a consumer-protocol group, as stored in `__consumer_offsets`."""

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
    """The member's partitions, each with the member epoch in which it was assigned."""
    revoking: dict[TopicIdPartition, int] = {}
    """The partitions that the member has been told to give up, but may still own."""

    @property
    def size_bytes(self) -> int:
        """Estimated memory, without partitions. Text counts twice, as an encoded copy is kept."""
        texts = (self.id, self.instance_id, self.rack_id, self.client_id, self.topic_regex)
        client_bytes = text_bytes(*texts, *self.topic_names)
        return _MEMBER_BYTES + _NAME_BYTES * len(self.topic_names) + 2 * client_bytes


class ConsumerGroupMetadata(msgspec.Struct, tag="consumer"):
    """The stored state of a consumer-protocol group, apart from its members."""

    epoch: int = 1
    assignor: str = next(iter(ASSIGNORS))
    topics: dict[str, tuple[UUID, int]] = {}
    """The subscribed topics, as the catalog had them when the targets were computed."""
    emptied_ms: int = 0


class HeartbeatRequest(NamedTuple):
    """The content of a ConsumerGroupHeartbeat request. None means that a field is unchanged."""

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
"""A callback that says whether a user, from a host, may describe a topic. A regular expression
matches only the topics that its member may describe."""


class HeartbeatResponse(NamedTuple):
    """The content of a ConsumerGroupHeartbeat response."""

    epoch: int
    assigned: Collection[TopicIdPartition] | None
    """The member's partitions, or None if the member already knows them."""


_SUBSCRIPTION = ("topic_names", "topic_regex", "assignor", "user")
_DETAILS = ("rack_id", "client_id", "client_host", "rebalance_ms", *_SUBSCRIPTION)


class ConsumerGroup:
    """One consumer-protocol group, like Kafka's class of the same name."""

    kind = protocol_type = "consumer"

    def __init__(
        self,
        metadata: ConsumerGroupMetadata,
        members: Iterable[ConsumerMember] = (),
        *,
        now_ms: int,
        session_ms: int,
        authorizer: TopicAuthorizer = lambda *_: True,
        require_room: RequireRoom = lambda _: None,
    ) -> None:
        self.metadata = metadata
        self.members = {member.id: member for member in members}
        self.outbox: list[tuple[object, Any]] = []
        """Always empty, since no heartbeat waits. The coordinator treats both kinds of group
        alike."""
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
        """The partitions that some member is assigned or is revoking."""
        self.size_bytes = self._size_with(self.members.values(), metadata.topics)

    @property
    def is_empty(self) -> bool:
        return not self.members

    @property
    def state(self) -> str:
        settled = all(map(self._is_reconciled, self.members.values()))
        return "Empty" if self.is_empty else "Stable" if settled else "Reconciling"

    def stored(self) -> Mapping[str, msgspec.Struct]:
        """Return the records to store by member id, with the group's own under an empty id."""
        return {"": self.metadata, **self.members}

    def subscribed_topics(self) -> set[str]:
        return set(self.metadata.topics).union(*(m.topic_names for m in self.members.values()))

    def heartbeat(
        self, request: HeartbeatRequest, catalog: Catalog, *, now_ms: int
    ) -> HeartbeatResponse:
        """Handle a heartbeat, by which a member joins (epoch 0), leaves (below 0) or reconciles."""
        if request.epoch < 0:
            self._leave(self._member(request), request.epoch, catalog, now_ms)
            return HeartbeatResponse(request.epoch, None)
        if request.epoch:
            self._check_epoch(self._member(request), request)
        if request.topic_regex:
            check_pattern(request.topic_regex)
        may_grow = self._require_room_for(request, catalog)
        member, is_new = (self._member(request), False) if request.epoch else self._join(request)
        self._expiry[member.id] = now_ms + self._session_ms
        changes = [
            name for name in _DETAILS if getattr(request, name) not in (None, getattr(member, name))
        ]
        for name in changes:
            setattr(member, name, getattr(request, name))
        self.unsaved |= bool(changes)
        resubscribed = is_new or any(name in _SUBSCRIPTION for name in changes)
        if resubscribed or catalog is not self._catalog:
            self._update_targets(catalog, forced=resubscribed)
        if may_grow:
            self.size_bytes = self._size_with(self.members.values(), self.metadata.topics)
        before = member.assigned.keys()
        if not self._is_reconciled(member):
            self._reconcile(member, request.owned, now_ms)
        # After any error a client sends every field again, and must be sent its full assignment.
        subscribes = request.topic_names is not None or request.topic_regex is not None
        full = request.epoch == 0 or (
            subscribes and None not in (request.rebalance_ms, request.owned)
        )
        sends_assignment = full or member.assigned.keys() != before
        return HeartbeatResponse(member.epoch, list(member.assigned) if sends_assignment else None)

    def is_waiting(self, member_id: str) -> bool:
        """Say whether a member has yet to reach its target assignment in the group's epoch."""
        member = self.members.get(member_id)
        return member is not None and not self._is_reconciled(member)

    def check_commit(self, member_id: str, epoch: int, parts: Iterable[TopicIdPartition]) -> None:
        """Raise `ApiError` unless a member in this epoch may commit offsets for these
        partitions."""
        if epoch < 0 and self.is_empty:
            return
        member = self._named(member_id)
        # A member with a stale epoch may still commit the partitions that it has held since then.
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
        """Remove the members whose session or time to revoke has run out."""
        deadlines = [*self._expiry.items(), *self._revoke_by.items()]
        self.remove({id for id, at in deadlines if at <= now_ms}, catalog, now_ms=now_ms)

    def remove(self, member_ids: Collection[str], catalog: Catalog, *, now_ms: int) -> None:
        for id in member_ids:
            member = self._forget(id)
            self._taken -= {*member.assigned, *member.revoking}
        if member_ids:
            self.metadata.emptied_ms = now_ms
            try:
                self._require_room_with(self.members.values(), catalog)
            except ApiError:
                # Leaving must not fail, so ignore topics created since the last assignment.
                catalog = self.metadata.topics
            self._update_targets(catalog, forced=True)
            self.size_bytes = self._size_with(self.members.values(), self.metadata.topics)

    def find(self, member_id: str, instance_id: str | None) -> ConsumerMember:
        if instance_id is None:
            return self._named(member_id)
        if (member := self._instance(instance_id)) is None:
            raise ApiError(Code.UNKNOWN_MEMBER_ID, f"the group has no instance {instance_id!r}")
        if member_id not in ("", member.id):
            raise ApiError(Code.FENCED_INSTANCE_ID, "another process is this instance")
        return member

    def _member(self, request: HeartbeatRequest) -> ConsumerMember:
        member = self.members.get(request.member_id)
        if member and request.instance_id in (None, member.instance_id):
            return member
        return self.find(request.member_id, request.instance_id)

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

    def _join(self, request: HeartbeatRequest) -> tuple[ConsumerMember, bool]:
        """Find or create the member for a joining heartbeat, and say whether it is new."""
        self.unsaved = True
        if old := self._instance(request.instance_id):
            if old.epoch != STEP_OUT:
                raise ApiError(Code.UNRELEASED_INSTANCE_ID, "this instance has not left yet")
            if request.member_id in self.members.keys() - {old.id}:
                raise ApiError(Code.INVALID_REQUEST, "another member has this id")
            # Keep the static member's position in `members`, on which the range assignor depends.
            self.members = {
                request.member_id if m is old else id: m for id, m in self.members.items()
            }
            del self._expiry[old.id]
            old.id, old.epoch, old.previous_epoch = request.member_id, 0, 0
            return old, False
        is_new = request.member_id not in self.members
        member = self.members.setdefault(request.member_id, ConsumerMember(request.member_id))
        member.instance_id = request.instance_id or member.instance_id
        return member, is_new

    def _leave(self, member: ConsumerMember, epoch: int, catalog: Catalog, now_ms: int) -> None:
        if epoch == LEAVE:
            self.remove([member.id], catalog, now_ms=now_ms)
            return
        self._release(member)
        member.epoch, member.assigned = STEP_OUT, dict.fromkeys(member.assigned, 0)
        self.unsaved = True

    def _check_epoch(self, member: ConsumerMember, request: HeartbeatRequest) -> None:
        # The response that raised the member's epoch may have been lost. Accept the previous epoch
        # if the member owns only partitions that are still assigned to it.
        owns_no_more = request.owned is not None and request.owned <= member.assigned.keys()
        missed = request.epoch == member.previous_epoch < member.epoch and owns_no_more
        if request.epoch != member.epoch and not missed:
            raise ApiError(Code.FENCED_MEMBER_EPOCH, "give up all partitions, and join again")

    def _require_room_for(self, request: HeartbeatRequest, catalog: Catalog) -> bool:
        """Raise `ApiError` if a heartbeat would exceed the memory budget, before anything changes.

        Returns whether the heartbeat may change the group's size.
        """
        if request.epoch:
            old: ConsumerMember | None = self._member(request)
        else:
            old = self._instance(request.instance_id) or self.members.get(request.member_id)
        changes = {
            name: value
            for name in ("instance_id", *_DETAILS)
            if (value := getattr(request, name)) not in (None, getattr(old, name, None))
        }
        if request.epoch and not changes and catalog is self._catalog:
            return False
        new = replace(old or ConsumerMember(""), id=request.member_id, **changes)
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

    def _update_targets(self, catalog: Catalog, *, forced: bool) -> None:
        """Raise the group epoch and compute new targets, if `forced` or subscribed topics
        changed."""
        self._catalog, metadata = catalog, self.metadata
        names = self._subscriptions(self.members.values(), catalog)
        topics = {name: catalog[name] for each in names.values() for name in each}
        if not forced and topics == metadata.topics:
            return
        votes = Counter(member.assignor for member in self.members.values() if member.assignor)
        metadata.assignor = max(ASSIGNORS, key=votes.__getitem__)
        metadata.epoch, metadata.topics, self.unsaved = metadata.epoch + 1, topics, True
        targets = ASSIGNORS[metadata.assignor](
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

    def _is_reconciled(self, member: ConsumerMember) -> bool:
        whole = len(member.assigned) == len(member.target)
        return member.epoch == self.metadata.epoch and whole and not member.revoking

    def _reconcile(
        self, member: ConsumerMember, owned: frozenset[TopicIdPartition] | None, now_ms: int
    ) -> None:
        """Move a member one step towards its target. `owned` is what it reports that it owns."""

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
            if member.epoch != self.metadata.epoch:
                member.previous_epoch, member.epoch = member.epoch, self.metadata.epoch
            free = member.target - self._taken
            member.assigned |= dict.fromkeys(sorted(free), member.epoch)
            self._taken |= free
        self.unsaved |= before != (member.epoch, member.assigned, member.revoking)

    def _release(self, member: ConsumerMember) -> None:
        """Free the partitions that a member was revoking, so that other members can take them."""
        self._taken -= member.revoking.keys()
        self._revoke_by.pop(member.id, None)
        member.revoking = {}
