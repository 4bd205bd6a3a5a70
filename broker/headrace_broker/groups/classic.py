"""The state machine of a group under the classic protocol, in which one member assigns for all.

    Empty ──join──▶ PreparingRebalance ──all have joined──▶ CompletingRebalance ──sync──▶ Stable
                       ▲───────────────────a member comes, goes or changes─────────────────┘

This mirrors Kafka's ClassicGroup. Eager and cooperative rebalancing differ only in the clients.
JoinGroup and SyncGroup may have to wait, so the caller passes a *ticket*: any object that
identifies the request. The response appears in `outbox`, paired with that ticket.

Invariants:
- Every ticket is answered exactly once, unless the call that passed it raises.
- A member's session does not expire while one of its requests is waiting.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

import msgspec

from headrace_broker.errors import ApiError, Code
from headrace_broker.groups import consumer_protocol
from headrace_broker.groups.budget import RequireRoom, text_bytes

_MEMBER_BYTES, _PROTOCOL_BYTES, _PENDING_ID_BYTES = 1000, 150, 1000
"""Estimated memory per member, protocol and pending member id, without client-supplied data."""


class State(StrEnum):
    EMPTY = "Empty"
    JOINING = "PreparingRebalance"
    SYNCING = "CompletingRebalance"
    STABLE = "Stable"


class ClassicMember(msgspec.Struct):
    """A member of a classic group, as stored in `__consumer_offsets`."""

    id: str
    instance_id: str | None
    client_id: str
    client_host: str
    session_ms: int
    rebalance_ms: int
    protocols: dict[str, bytes]
    """The protocols that the member supports, in order of preference, each with its metadata."""
    assignment: bytes = b""

    @property
    def size_bytes(self) -> int:
        """Estimated memory. Client-supplied data counts twice, as an encoded copy is also kept."""
        names = text_bytes(self.id, self.instance_id, self.client_id, *self.protocols)
        client_bytes = names + sum(map(len, self.protocols.values())) + len(self.assignment)
        return _MEMBER_BYTES + _PROTOCOL_BYTES * len(self.protocols) + 2 * client_bytes


class ClassicGroupMetadata(msgspec.Struct, tag="classic"):
    """The stored state of a classic group, apart from its members."""

    generation: int = 0
    protocol_type: str = ""
    protocol: str | None = None
    leader: str | None = None
    emptied_ms: int = 0


class Joined(NamedTuple):
    """The content of a JoinGroup response."""

    member_id: str
    generation: int
    protocol_type: str
    protocol: str | None
    leader: str
    members: list[tuple[str, str | None, bytes]]
    """Each member's id, instance id and metadata. Empty except in the leader's response."""
    skip_assignment: bool = False


class Synced(NamedTuple):
    """The content of a SyncGroup response."""

    protocol_type: str
    protocol: str | None
    assignment: bytes


class MemberIdRequired(ApiError):
    """The error that gives a new member the id with which to join again (KIP-394)."""

    def __init__(self, member_id: str) -> None:
        super().__init__(Code.MEMBER_ID_REQUIRED, "join again with this id")
        self.member_id = member_id


class ClassicGroup:
    """One classic group: its members, its rebalance state and its waiting requests."""

    kind = "classic"

    def __init__(
        self,
        metadata: ClassicGroupMetadata,
        members: Iterable[ClassicMember] = (),
        *,
        now_ms: int,
        require_room: RequireRoom = lambda _: None,
    ) -> None:
        self.metadata = metadata
        self.members = {member.id: member for member in members}
        self.state = State.STABLE if self.members else State.EMPTY
        self.outbox: list[tuple[object, Joined | Synced | ApiError]] = []
        self.unsaved = False
        """Whether the group has changed in a way that the coordinator must store."""
        self._require_room = require_room
        self._member_bytes = sum(member.size_bytes for member in self.members.values())
        self._instances: dict[str | None, str] = {
            m.instance_id: m.id for m in self.members.values() if m.instance_id is not None
        }
        self._expiry = {member.id: now_ms + member.session_ms for member in self.members.values()}
        self._pending_ids: dict[str, int] = {}
        """Pending member ids: handed out with MEMBER_ID_REQUIRED but yet to join. Each maps to the
        time at which it expires."""
        self._tickets: dict[str, object] = {}
        """Each member's waiting request: a JoinGroup in `JOINING`, or a SyncGroup in `SYNCING`."""
        self._unsynced: set[str] = set()
        """The members of this generation that have yet to send SyncGroup."""
        self._phase_ends_ms = 0
        self._not_before_ms = 0
        """When a new group's initial rebalance delay ends, or 0 if none is running."""

    @property
    def is_empty(self) -> bool:
        return self.state is State.EMPTY

    @property
    def protocol_type(self) -> str:
        return self.metadata.protocol_type

    @property
    def size(self) -> int:
        return len(self.members) + len(self._pending_ids)

    @property
    def size_bytes(self) -> int:
        pending_bytes = _PENDING_ID_BYTES * len(self._pending_ids)
        return self._member_bytes + pending_bytes + 2 * text_bytes(self.protocol_type)

    def stored(self) -> Mapping[str, msgspec.Struct] | None:
        """Return the records to store by member id, the group's own under "". None in a
        rebalance."""
        settled = self.state in (State.STABLE, State.EMPTY)
        return {"": self.metadata, **self.members} if settled else None

    def join_anew(
        self,
        member: ClassicMember,
        protocol_type: str,
        ticket: object,
        *,
        now_ms: int,
        delay_ms: int,
        must_return: bool,
        may_skip: bool,
    ) -> None:
        """Handle a JoinGroup that came with no member id. `member` has a newly generated one.

        `must_return` says whether the request's version supports MEMBER_ID_REQUIRED, and `may_skip`
        whether it supports telling a leader to skip the assignment (KIP-814). `delay_ms` is the
        initial rebalance delay.
        """
        self.require_common_protocol(member, protocol_type)
        replaced = self.members.get(self._instances.get(member.instance_id, ""))
        self._require_room_to_join(member, protocol_type, replaced)
        if member.instance_id is None and must_return:
            self._pending_ids[member.id] = now_ms + member.session_ms
            raise MemberIdRequired(member.id)
        if member.instance_id not in self._instances:
            self._await_join(member, protocol_type, ticket, now_ms, delay_ms)
            return
        old, leader = self.members[self._instances[member.instance_id]], self.metadata.leader or ""
        self._refuse(old.id, ApiError(Code.FENCED_INSTANCE_ID, "another process is this instance"))
        self._forget(old.id)
        member.assignment = old.assignment
        self._admit(member, now_ms)
        if leads := leader == old.id:
            self.metadata.leader = member.id
        if self.state is not State.STABLE or self._elect_protocol() != self.metadata.protocol:
            self._await_join(member, protocol_type, ticket, now_ms, 0)
            return
        self.unsaved = True
        joined = self._joined(member.id)._replace(skip_assignment=leads)
        # An older client cannot be told to skip the assignment, so give it the old leader's id. As
        # leader it would compute an assignment that a stable group never distributes.
        plain = joined._replace(leader=leader, members=[], skip_assignment=False)
        self.outbox.append((ticket, joined if may_skip else plain))

    def rejoin(
        self,
        member: ClassicMember,
        protocol_type: str,
        ticket: object,
        *,
        now_ms: int,
        delay_ms: int,
    ) -> None:
        """Handle a JoinGroup that came with a member id, whether of a member or a pending one."""
        self.require_common_protocol(member, protocol_type)
        if member.instance_id is None and member.id in self._pending_ids:
            self._require_room_to_join(member, protocol_type, None)
            del self._pending_ids[member.id]
            self._await_join(member, protocol_type, ticket, now_ms, delay_ms)
            return
        known = self._member(member.id, member.instance_id)
        same = list(known.protocols.items()) == list(member.protocols.items())
        # A leader rejoins a stable group when topics have changed, so that starts a rebalance.
        is_stable_follower = self.state is State.STABLE and member.id != self.metadata.leader
        if same and (is_stable_follower or self.state is State.SYNCING):
            self.outbox.append((ticket, self._joined(member.id)))
            return
        member.instance_id = known.instance_id
        self._require_room_to_join(member, protocol_type, known)
        member.assignment = known.assignment
        self._await_join(member, protocol_type, ticket, now_ms, 0)

    def sync(
        self,
        member_id: str,
        instance_id: str | None,
        generation: int,
        protocol: tuple[str | None, str | None],
        assignments: Mapping[str, bytes],
        ticket: object,
        *,
        now_ms: int,
    ) -> None:
        """Handle SyncGroup. `protocol` is the request's protocol type and name, each maybe None."""
        member = self._current(member_id, instance_id, generation)
        ours = (self.metadata.protocol_type, self.metadata.protocol)
        if any(theirs not in (None, our) for theirs, our in zip(protocol, ours, strict=True)):
            raise ApiError(Code.INCONSISTENT_GROUP_PROTOCOL, "the group uses another protocol")
        if self.state is State.JOINING:
            raise _rebalancing()
        if self.state is State.SYNCING and member.id == self.metadata.leader:
            self._assign(assignments, now_ms)
        self._unsynced.discard(member_id)
        self._refuse(member_id, _rebalancing())
        self._tickets[member_id] = ticket
        if self.state is State.STABLE:
            for id in list(self._tickets):
                self._answer(id, Synced(*ours, self.members[id].assignment), now_ms)

    def heartbeat(
        self, member_id: str, instance_id: str | None, generation: int, *, now_ms: int
    ) -> None:
        member = self._current(member_id, instance_id, generation)
        self._expiry[member_id] = now_ms + member.session_ms
        if self.state is State.JOINING:
            raise _rebalancing()

    def leave(self, member_id: str, instance_id: str | None, *, now_ms: int) -> None:
        if self._pending_ids.pop(member_id, None) is not None:
            self._finish_joining_if_due(now_ms)
            return
        # An operator may remove a static member by its instance id alone.
        member_id = member_id or self._instances.get(instance_id, "")
        self._remove([self._member(member_id, instance_id).id], now_ms)

    def check_commit(
        self,
        member_id: str,
        instance_id: str | None,
        generation: int,
        *,
        transactional: bool,
        now_ms: int,
    ) -> None:
        """Raise `ApiError` unless the sender may commit offsets. Also renews a member's session."""
        if generation < 0 and self.is_empty:
            return
        if generation >= 0 or member_id or instance_id is not None:
            member = self._current(member_id, instance_id, generation)
            self._expiry[member_id] = now_ms + member.session_ms
        elif not transactional:
            raise ApiError(
                Code.UNKNOWN_MEMBER_ID, "the group has members, and only they may commit"
            )
        if self.state is State.SYNCING and not transactional:
            raise _rebalancing()

    def subscribed_topics(self) -> set[str] | None:
        """Return the topics that the members subscribe to, or None if their metadata cannot
        tell."""
        if self.is_empty:
            return set()
        if self.protocol_type != "consumer" or self.metadata.protocol is None:
            return None
        found = [
            consumer_protocol.subscribed_topics(m.protocols.get(self.metadata.protocol, b""))
            for m in self.members.values()
        ]
        return None if None in found else {topic for each in found for topic in each or ()}

    def assigned_partitions(self) -> Iterator[tuple[str, tuple[str, int]]]:
        """Yield each consumer's id with each of its topics and partitions."""
        for member in self.members.values() if self.protocol_type == "consumer" else ():
            for key in consumer_protocol.assigned_partitions(member.assignment):
                yield member.id, key

    def next_deadline_ms(self) -> int | None:
        """Return when `tick` must next be called, or None if nothing can time out."""
        times = [at for id, at in self._expiry.items() if id not in self._tickets]
        if self.state is State.JOINING or self._unsynced:
            times.append(self._phase_ends_ms)
        if self._not_before_ms:
            times.append(self._not_before_ms)
        return min([*times, *self._pending_ids.values()], default=None)

    def tick(self, now_ms: int) -> None:
        """Expire sessions and pending member ids, and end a rebalance phase that has timed out."""
        self._pending_ids = {id: at for id, at in self._pending_ids.items() if at > now_ms}
        gone = {id for id, at in self._expiry.items() if at <= now_ms and id not in self._tickets}
        if now_ms >= self._phase_ends_ms:
            gone |= self._unsynced
        if gone:
            self._remove(gone, now_ms)
        self._finish_joining_if_due(now_ms)

    def _member(self, member_id: str, instance_id: str | None) -> ClassicMember:
        if instance_id is not None and self._instances.get(instance_id, member_id) != member_id:
            raise ApiError(Code.FENCED_INSTANCE_ID, "another process is this instance")
        member = self.members.get(member_id)
        if member is None or instance_id not in (None, member.instance_id):
            raise ApiError(Code.UNKNOWN_MEMBER_ID, f"the group has no member {member_id!r}")
        return member

    def _current(self, member_id: str, instance_id: str | None, generation: int) -> ClassicMember:
        member = self._member(member_id, instance_id)
        if generation != self.metadata.generation:
            raise ApiError(Code.ILLEGAL_GENERATION, f"the generation is {self.metadata.generation}")
        return member

    def require_common_protocol(self, member: ClassicMember, protocol_type: str) -> None:
        usable = self._common_protocols(member.protocols)
        if not (
            protocol_type and usable and (self.is_empty or protocol_type == self.protocol_type)
        ):
            raise ApiError(Code.INCONSISTENT_GROUP_PROTOCOL, "the members share no protocol")

    def _common_protocols(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if all(name in m.protocols for m in self.members.values())]

    def _elect_protocol(self) -> str:
        """Return the protocol that most members prefer, among those that all support."""
        common = self._common_protocols(next(iter(self.members.values())).protocols)
        votes = Counter(next(p for p in m.protocols if p in common) for m in self.members.values())
        return votes.most_common(1)[0][0]

    def _require_room_to_join(
        self, member: ClassicMember, protocol_type: str, replaced: ClassicMember | None
    ) -> None:
        growth_bytes = member.size_bytes
        growth_bytes += 2 * (text_bytes(protocol_type) - text_bytes(self.protocol_type))
        if replaced:  # The new member inherits its assignment.
            growth_bytes -= replaced.size_bytes - 2 * len(replaced.assignment)
        elif member.id in self._pending_ids:
            growth_bytes -= _PENDING_ID_BYTES
        self._require_room(growth_bytes)

    def _assign(self, assignments: Mapping[str, bytes], now_ms: int) -> None:
        changes = [(m, assignments.get(m.id, b"")) for m in self.members.values()]
        growth_bytes = 2 * sum(len(new) - len(member.assignment) for member, new in changes)
        try:
            self._require_room(growth_bytes)
        except ApiError:
            self._begin_joining(now_ms)  # As Kafka does when it cannot store an assignment.
            raise
        for member, new in changes:
            member.assignment = new
        self._member_bytes += growth_bytes
        self.state, self.unsaved = State.STABLE, True

    def _admit(self, member: ClassicMember, now_ms: int) -> None:
        known = self.members.get(member.id)
        self._member_bytes += member.size_bytes - (known.size_bytes if known else 0)
        self.members[member.id] = member
        self._expiry[member.id] = now_ms + member.session_ms
        if member.instance_id is not None:
            self._instances[member.instance_id] = member.id

    def _forget(self, member_id: str) -> None:
        member = self.members.pop(member_id)
        self._member_bytes -= member.size_bytes
        self._instances.pop(member.instance_id, None)
        self._unsynced.discard(member_id)
        del self._expiry[member_id]

    def _await_join(
        self, member: ClassicMember, protocol_type: str, ticket: object, now_ms: int, delay_ms: int
    ) -> None:
        """Add or update a member, start a rebalance if none is running, and hold its JoinGroup."""
        first = self.is_empty or self._not_before_ms
        self.metadata.protocol_type = protocol_type
        self._admit(member, now_ms)
        self._begin_joining(now_ms)
        # Delay the first rebalance, so that members that start together need only one.
        if first and delay_ms:
            self._not_before_ms = min(now_ms + delay_ms, self._phase_ends_ms)
        self._refuse(member.id, _rebalancing())
        self._tickets[member.id] = ticket
        self._finish_joining_if_due(now_ms)

    def _remove(self, member_ids: Iterable[str], now_ms: int) -> None:
        self._begin_joining(now_ms)
        for id in list(member_ids):
            self._refuse(id, ApiError(Code.UNKNOWN_MEMBER_ID, "the member has left"))
            self._forget(id)
        self._finish_joining_if_due(now_ms)

    def _begin_joining(self, now_ms: int) -> None:
        if self.state is not State.JOINING:
            for id in list(self._tickets):
                self._answer(id, _rebalancing(), now_ms)
            self.state, self._unsynced = State.JOINING, set()
            self._begin_phase(now_ms)

    def _begin_phase(self, now_ms: int) -> None:
        # Phases repeat while only absent static members remain, until their sessions expire. So a
        # phase must last at least 1 ms.
        self._phase_ends_ms = now_ms + max([1, *(m.rebalance_ms for m in self.members.values())])

    def _finish_joining_if_due(self, now_ms: int) -> None:
        if self.state is not State.JOINING or now_ms < self._not_before_ms:
            return
        self._not_before_ms = 0
        all_here = len(self._tickets) == len(self.members) and not self._pending_ids
        if not all_here and now_ms < self._phase_ends_ms:
            return
        for member in list(self.members.values()):
            if member.id not in self._tickets and member.instance_id is None:
                self._forget(member.id)
        self._begin_phase(now_ms)
        metadata = self.metadata
        if not self.members:
            metadata.generation += 1
            metadata.protocol, metadata.leader, metadata.emptied_ms = None, None, now_ms
            self.state, self.unsaved = State.EMPTY, True
        elif self._tickets:
            metadata.generation += 1
            metadata.protocol = self._elect_protocol()
            if metadata.leader not in self._tickets:
                metadata.leader = next(id for id in self.members if id in self._tickets)
            self.state, self._unsynced = State.SYNCING, set(self._tickets)
            for id in list(self._tickets):
                self._answer(id, self._joined(id), now_ms)

    def _joined(self, member_id: str) -> Joined:
        generation, protocol_type, protocol, leader, _ = msgspec.structs.astuple(self.metadata)
        members = self.members.values() if member_id == leader else ()
        listed = [(m.id, m.instance_id, m.protocols[protocol]) for m in members]
        return Joined(member_id, generation, protocol_type, protocol, leader, listed)

    def _answer(self, member_id: str, answer: Joined | Synced | ApiError, now_ms: int) -> None:
        self.outbox.append((self._tickets.pop(member_id), answer))
        self._expiry[member_id] = now_ms + self.members[member_id].session_ms

    def _refuse(self, member_id: str, refusal: ApiError) -> None:
        if member_id in self._tickets:
            self.outbox.append((self._tickets.pop(member_id), refusal))


def _rebalancing() -> ApiError:
    return ApiError(Code.REBALANCE_IN_PROGRESS, "the group is rebalancing")
