"""All of a broker's groups: which exist, which protocol each uses, and when their offsets expire.

This module does no I/O and takes the time as an argument. `coordinator.py` drives it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import msgspec

from headrace.units import MIB
from headrace_broker.errors import ApiError, Code, over_limit
from headrace_broker.groups import classic, consumer
from headrace_broker.groups.budget import Budget, text_bytes
from headrace_broker.groups.classic import ClassicGroup, ClassicMember
from headrace_broker.groups.consumer import (
    Catalog,
    ConsumerGroup,
    HeartbeatRequest,
    HeartbeatResponse,
    TopicAuthorizer,
)
from headrace_broker.groups.offsets import Committed, Key, Offsets
from headrace_broker.metadata.partition_state import TopicIdPartition

Group = ClassicGroup | ConsumerGroup

_GROUP_BYTES = 2000
"""An estimate of the memory that a group with no members or offsets takes, apart from its id."""


class Committer(NamedTuple):
    """The sender of an offset commit, as the request identifies it."""

    member_id: str = ""
    instance_id: str | None = None
    generation: int = -1
    """The classic group's generation, or the member epoch under KIP-848."""
    knows_epochs: bool = True
    """Whether the request's version supports the member epochs of KIP-848."""
    transactional: bool = False


@dataclass(frozen=True)
class Limits:
    """The broker settings that apply to groups."""

    session_ms: int
    """The session timeout under KIP-848, where the broker sets it rather than the member."""
    retention_ms: int
    max_groups: int
    max_group_size: int
    max_group_memory: int = 256 * MIB


def require_group_id(group_id: str) -> None:
    if not group_id:
        raise ApiError(Code.INVALID_GROUP_ID, "a group id cannot be empty")


class GroupMetadataManager:
    """The in-memory state of the groups coordinated here, like Kafka's class of the same name."""

    def __init__(self, limits: Limits, authorizer: TopicAuthorizer) -> None:
        self.groups: dict[str, Group] = {}
        self.budget = Budget("max_group_memory", limits.max_group_memory)
        self.offsets = Offsets(self.budget)
        self._charged_bytes: dict[str, int] = {}
        """What each group is charged, apart from its offsets."""
        self._stored_bytes: dict[str, int] = {}
        """Each group's size when it was last stored. The encoded copy stays in memory until the
        next store, even if members leave, so the group is charged at least this much."""
        self.limits = limits
        self._authorizer = authorizer

    def restore(self, group_id: str, stored: Mapping[str, bytes], *, now_ms: int) -> None:
        """Rebuild a group from its encoded records, which are keyed as by the group's `stored`."""
        decode = msgspec.msgpack.decode
        members = [value for member_id, value in stored.items() if member_id]
        if "" not in stored:  # The group has only offsets, or its own record was lost to damage.
            self.groups[group_id] = self._new_classic_group(
                group_id, classic.ClassicGroupMetadata(), (), now_ms
            )
            return
        metadata = decode(
            stored[""], type=classic.ClassicGroupMetadata | consumer.ConsumerGroupMetadata
        )
        if isinstance(metadata, classic.ClassicGroupMetadata):
            found = (decode(value, type=classic.ClassicMember) for value in members)
            self.groups[group_id] = self._new_classic_group(group_id, metadata, found, now_ms)
        else:
            others = (decode(value, type=consumer.ConsumerMember) for value in members)
            self.groups[group_id] = self._new_consumer_group(group_id, metadata, others, now_ms)

    def charge(self, group_id: str, *, is_stored: bool = False) -> None:
        """Update a group's charge. Call this whenever it has been changed, removed or stored."""
        if (group := self.groups.get(group_id)) is None:
            self._stored_bytes.pop(group_id, None)
            self.budget.charge(group_id, -self._charged_bytes.pop(group_id, 0))
            return
        if is_stored:
            self._stored_bytes[group_id] = group.size_bytes
        size_bytes = self._size_bytes(group_id, group.size_bytes)
        self.budget.charge(group_id, size_bytes - self._charged_bytes.get(group_id, 0))
        self._charged_bytes[group_id] = size_bytes

    def require_room_to_commit(
        self, group_id: str, offsets: Mapping[Key, Committed], *, transactional: bool
    ) -> None:
        growth_bytes = self.offsets.growth_bytes(group_id, offsets, transactional=transactional)
        if group_id not in self.groups:
            growth_bytes += self._size_bytes(group_id, 0)
        self.budget.require_room(group_id, growth_bytes, Code.INVALID_COMMIT_OFFSET_SIZE)

    def _require_room_to_grow(self, group_id: str, growth_bytes: int) -> None:
        group = self.groups.get(group_id)
        size_bytes = self._size_bytes(group_id, (group.size_bytes if group else 0) + growth_bytes)
        growth_bytes = size_bytes - self._charged_bytes.get(group_id, 0)
        self.budget.require_room(group_id, growth_bytes, Code.GROUP_MAX_SIZE_REACHED)

    def _size_bytes(self, group_id: str, member_bytes: int) -> int:
        stored_bytes = self._stored_bytes.get(group_id, 0)
        return _GROUP_BYTES + 2 * text_bytes(group_id) + max(member_bytes, stored_bytes)

    def _new_classic_group(
        self,
        group_id: str,
        metadata: classic.ClassicGroupMetadata,
        members: Iterable[ClassicMember],
        now_ms: int,
    ) -> ClassicGroup:
        require_room = partial(self._require_room_to_grow, group_id)
        return ClassicGroup(metadata, members, now_ms=now_ms, require_room=require_room)

    def _new_consumer_group(
        self,
        group_id: str,
        metadata: consumer.ConsumerGroupMetadata,
        members: Iterable[consumer.ConsumerMember],
        now_ms: int,
    ) -> ConsumerGroup:
        session_ms = self.limits.session_ms
        return ConsumerGroup(
            metadata,
            members,
            now_ms=now_ms,
            session_ms=session_ms,
            authorizer=self._authorizer,
            require_room=partial(self._require_room_to_grow, group_id),
        )

    def _require_room(self, group_id: str, instance_id: str | None = None, size: int = 0) -> None:
        """Raise `ApiError` if `max_groups` forbids a new group, or `max_group_size` a new member.

        `size` is the group's current size. A static member that returns does not count as new.
        """
        limits = self.limits
        if (group := self.groups.get(group_id)) is None:
            if len(self.groups) >= limits.max_groups:
                raise over_limit("max_groups", limits.max_groups)
        elif size >= limits.max_group_size and not (
            instance_id and any(each.instance_id == instance_id for each in group.members.values())
        ):
            raise over_limit("max_group_size", limits.max_group_size, Code.GROUP_MAX_SIZE_REACHED)

    def named(self, group_id: str) -> Group:
        if group := self.groups.get(group_id):
            return group
        raise ApiError(Code.GROUP_ID_NOT_FOUND, f"there is no group {group_id!r}")

    def classic(self, group_id: str) -> ClassicGroup:
        if isinstance(group := self.groups.get(group_id), ClassicGroup):
            return group
        raise ApiError(Code.UNKNOWN_MEMBER_ID, f"there is no classic group {group_id!r}")

    def open_to_classic(
        self, group_id: str, member: ClassicMember, protocol_type: str, *, now_ms: int
    ) -> ClassicGroup:
        """Return the classic group for a new member, creating it or converting an empty group."""
        group = self.groups.get(group_id)
        if isinstance(group, ConsumerGroup) and not group.is_empty:
            raise ApiError(
                Code.INCONSISTENT_GROUP_PROTOCOL, "its members use group.protocol=consumer"
            )
        size = group.size if isinstance(group, ClassicGroup) else 0
        self._require_room(group_id, member.instance_id, size)
        if not isinstance(group, ClassicGroup):
            group = self._new_classic_group(
                group_id, classic.ClassicGroupMetadata(emptied_ms=now_ms), (), now_ms
            )
            group.require_common_protocol(member, protocol_type)
            self._require_room_to_grow(group_id, member.size_bytes)
            self.groups[group_id] = group
        return group

    def heartbeat(
        self, group_id: str, request: HeartbeatRequest, catalog: Catalog, *, now_ms: int
    ) -> HeartbeatResponse:
        """Handle ConsumerGroupHeartbeat. A join creates the group, or converts an empty one."""
        group = self.groups.get(group_id)
        if isinstance(group, ClassicGroup) and not group.is_empty:
            raise ApiError(
                Code.GROUP_ID_NOT_FOUND,
                f"the members of {group_id!r} use group.protocol=classic; stop them all first",
            )
        if not isinstance(group, ConsumerGroup):
            if request.epoch != 0:
                raise ApiError(Code.GROUP_ID_NOT_FOUND, f"there is no consumer group {group_id!r}")
            group = self._new_consumer_group(group_id, consumer.ConsumerGroupMetadata(), (), now_ms)
        if request.epoch == 0 and request.member_id not in group.members:
            self._require_room(group_id, request.instance_id, len(group.members))
        response = group.heartbeat(request, catalog, now_ms=now_ms)
        self.groups[group_id] = group
        return response

    def leave(
        self,
        group_id: str,
        member_id: str,
        instance_id: str | None,
        catalog: Catalog,
        *,
        now_ms: int,
    ) -> None:
        if isinstance(group := self.groups.get(group_id), ConsumerGroup):
            group.remove([group.find(member_id, instance_id).id], catalog, now_ms=now_ms)
        else:
            self.classic(group_id).leave(member_id, instance_id, now_ms=now_ms)

    def tick(self, group_id: str, catalog: Catalog, *, now_ms: int) -> None:
        if isinstance(group := self.groups.get(group_id), ConsumerGroup):
            group.tick(now_ms, catalog)
        elif group:
            group.tick(now_ms)

    def check_commit(
        self, group_id: str, who: Committer, parts: Iterable[TopicIdPartition], *, now_ms: int
    ) -> None:
        """Raise `ApiError` unless the sender may commit offsets for these partitions.

        A commit with no generation creates the group if it does not exist.
        """
        member_id, instance_id, generation, knows_epochs, transactional = who
        if group_id not in self.groups:
            if generation >= 0:
                modern = knows_epochs and not transactional
                code = Code.GROUP_ID_NOT_FOUND if modern else Code.ILLEGAL_GENERATION
                raise ApiError(code, f"there is no group {group_id!r}")
            self._require_room(group_id)
            self.restore(group_id, {}, now_ms=now_ms)
            self.charge(group_id)
        if isinstance(group := self.groups[group_id], ClassicGroup):
            group.check_commit(
                member_id, instance_id, generation, transactional=transactional, now_ms=now_ms
            )
            return
        if transactional and (member_id, instance_id, generation) == ("", None, -1):
            return
        if not knows_epochs and member_id in group.members:
            raise ApiError(Code.UNSUPPORTED_VERSION, "this group needs OffsetCommit version 9")
        try:
            group.check_commit(member_id, generation, parts)
        except ApiError as refusal:
            if transactional and refusal.code == Code.STALE_MEMBER_EPOCH:
                raise ApiError(Code.ILLEGAL_GENERATION, str(refusal)) from None
            raise

    def require_empty(self, group_id: str) -> None:
        if not self.named(group_id).is_empty:
            raise ApiError(Code.NON_EMPTY_GROUP, f"group {group_id!r} has members; stop them first")

    def topics_in_use(self, group_id: str) -> set[str] | None:
        """Return the topics whose offsets may not be deleted. None means all of them."""
        group = self.named(group_id)
        if group.protocol_type != "consumer":
            self.require_empty(group_id)
        return group.subscribed_topics()

    def expired(self, group_id: str, catalog: Catalog, *, now_ms: int) -> list[Key]:
        """Return the offsets that have gone unused for too long, and those of deleted topics."""
        group = self.groups[group_id]
        in_use, pending = group.subscribed_topics(), self.offsets.pending(group_id)
        emptied_ms = group.metadata.emptied_ms if group.is_empty else 0
        found = []
        for key, value in self.offsets.of(group_id).items():
            deleted = key[0] not in catalog or catalog[key[0]][0] != value.topic_id
            unused = in_use is not None and key[0] not in in_use
            usual_ms = max(value.commit_ms, emptied_ms) + self.limits.retention_ms
            due = now_ms >= (usual_ms if value.expire_ms < 0 else value.expire_ms)
            if key not in pending and (deleted or (unused and due)):
                found.append(key)
        return found

    def is_spent(self, group_id: str) -> bool:
        """Say whether a group can be deleted: it has no members, pending members or offsets."""
        group = self.groups[group_id]
        has_offsets = self.offsets.of(group_id) or self.offsets.pending(group_id)
        return group.is_empty and group.next_deadline_ms() is None and not has_offsets
