"""A broker's mirror of the cluster's store.

It is always the store as it was at some revision, and perhaps not the latest. So a change names the
revisions of the records that it was decided on, and fails if any has moved.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, Generic, TypeVar
from uuid import UUID

import msgspec

from headrace.errors import Error
from headrace_broker.cluster.placement import NOBODY, Part, Placement, first_placement
from headrace_broker.cluster.records import VERSION, Charter, Member, Registration, TopicSpec
from headrace_broker.errors import require_version, warn_seldom
from headrace_broker.stores.store import (
    ABSENT,
    MAX_OPERATIONS,
    Compacted,
    Delete,
    Entry,
    Put,
    Store,
    Unreachable,
)

K = TypeVar("K")
V = TypeVar("V")

MAX_CHANGES = MAX_OPERATIONS - 1
_STATE = "state/"
_CLOCK = f"{_STATE}clock"
_RETRY_S = 0.2
_CATCH_UP_S = 5.0


class Table(dict[K, V], Generic[K, V]):
    """One kind of record. Only the view changes it."""

    def __init__(
        self,
        name: str,
        kind: type[V],
        parse: Callable[[str], K],
        show: Callable[[K], str] = lambda key: f"/{key}",
    ) -> None:
        self.name = name
        self.observers: list[Callable[[set[K]], None]] = []
        """Called with the keys that have changed, once the whole view has."""
        self._is_raw = kind is bytes
        self._decode = msgspec.json.Decoder(kind).decode
        self._parse = parse
        self._show = show
        self._revisions: dict[K, int] = {}

    def path(self, key: K) -> str:
        return f"{_STATE}{self.name}{self._show(key)}"

    def prefix(self, topic_id: UUID) -> str:
        """Return how the paths of one topic's records begin."""
        return f"{_STATE}{self.name}/{topic_id.hex}/"

    def revision(self, key: K) -> int:
        return self._revisions.get(key, ABSENT)

    def as_seen(self, key: K) -> dict[str, int]:
        """Return the condition that a record is still as it is here."""
        return {self.path(key): self.revision(key)}

    def change(self, key: K, value: V | None, lease: int = 0) -> Put | Delete:
        if value is None:
            return Delete(self.path(key))
        data = value if isinstance(value, bytes) else msgspec.json.encode(value)
        return Put(self.path(key), data, lease)

    def apply(self, rest: str, entry: Entry) -> K:
        key = self._parse(rest)
        if (data := entry.value) is None:
            self.pop(key, None)
            self._revisions.pop(key, None)
        else:
            value: Any = data if self._is_raw else self._decode(data)
            self[key], self._revisions[key] = value, entry.revision
        return key


def _part(text: str) -> Part:
    topic, index = text.split("/")
    return UUID(topic), int(index)


def _fact(text: str) -> tuple[str, str]:
    kind, key = text.split("/", 1)
    return kind, key


def _note(text: str) -> tuple[UUID, str, str]:
    topic, kind, key = text.split("/", 2)
    return UUID(topic), kind, key


def _path(key: Iterable[object]) -> str:
    return "".join(f"/{each.hex if isinstance(each, UUID) else each}" for each in key)


class View:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.revision = 0
        self.charter = Table[None, Charter]("charter", Charter, lambda _: None, lambda _: "")
        self.controller = Table[None, int]("controller", int, lambda _: None, lambda _: "")
        self.members = Table[int, Member]("members", Member, int)
        self.live = Table[int, Registration]("live", Registration, int)
        self.topics = Table[str, TopicSpec]("topics", TopicSpec, str)
        self.placements = Table[Part, Placement]("partitions", Placement, _part, _path)
        self.facts = Table[tuple[str, str], bytes]("facts", bytes, _fact, _path)
        self.notes = Table[tuple[UUID, str, str], bytes]("notes", bytes, _note, _path)
        self.names: dict[UUID, str] = {}
        self._tables: dict[str, Table[Any, Any]] = {
            each.name: each for each in vars(self).values() if isinstance(each, Table)
        }
        self._moved = asyncio.Event()

    @property
    def controller_id(self) -> int:
        return self.controller.get(None, NOBODY)

    def placement(self, part: Part) -> Placement | None:
        """Return None for a partition that does not exist."""
        if (name := self.names.get(part[0])) is None:
            return None
        if placement := self.placements.get(part):
            return placement
        spec = self.topics[name]
        if not 0 <= part[1] < len(spec.first_replicas):
            return None
        return first_placement(spec.first_replicas[part[1]], spec.first_epoch)

    def parts(self, names: Iterable[str] | None = None) -> Iterator[Part]:
        for name in self.topics if names is None else names:
            if spec := self.topics.get(name):
                yield from ((spec.id, index) for index in range(len(spec.first_replicas)))

    def all_placements(self) -> dict[Part, Placement]:
        return {part: found for part in self.parts() if (found := self.placement(part))}

    def usable_racks(self) -> dict[int, str]:
        """Return the brokers that may be given more partitions, and where each is."""
        return {
            node_id: member.rack
            for node_id, member in self.members.items()
            if node_id in self.live and not (member.is_draining or self.live[node_id].is_stopping)
        }

    async def load(self) -> None:
        entries, revision = await self.store.list(_STATE)
        charter = next((e.value for e in entries if e.key == self.charter.path(None)), None)
        found = msgspec.json.decode(charter) if charter else {}
        require_version(found.get("version", VERSION), VERSION, of="the cluster's store")
        if self.charter and found.get("id") != self.charter[None].id:
            raise Error("the cluster is no longer in its store; restore that, and start again")
        listed = {entry.key for entry in entries}
        known = (table.path(key) for table in self._tables.values() for key in table)
        gone = [Entry(path, None, revision) for path in known if path not in listed]
        self._apply([*gone, *entries], revision)

    async def run(self) -> None:
        while True:
            try:
                with suppress(Compacted):
                    async with aclosing(self.store.watch(_STATE, after=self.revision)) as changes:
                        async for entries in changes:
                            self._apply(entries, entries[-1].revision)
                await self.load()
            except Unreachable as error:
                warn_seldom(f"cannot follow the cluster's store: {error}")
                await asyncio.sleep(_RETRY_S)

    def _apply(self, entries: Sequence[Entry], revision: int) -> None:
        changed: dict[str, set[Any]] = {}
        for entry in entries:
            name, _, rest = entry.key.removeprefix(_STATE).partition("/")
            if (table := self._tables.get(name)) is not None:
                changed.setdefault(name, set()).add(table.apply(rest, entry))
        if self.charter.name in changed and not self.charter:
            raise Error(
                "the cluster has been deleted from its store; restore that, and start again"
            )
        if self.topics.name in changed:
            self.names = {spec.id: name for name, spec in self.topics.items()}
        self.revision = revision
        for name, keys in changed.items():
            for observer in self._tables[name].observers:
                observer(keys)
        self._moved.set()
        self._moved.clear()

    async def reach(self, revision: int) -> None:
        """Raises `Unreachable`, as do the methods below."""
        try:
            async with asyncio.timeout(_CATCH_UP_S):
                while self.revision < revision:
                    await self._moved.wait()
        except TimeoutError:
            raise Unreachable("the cluster's store does not tell of its changes") from None

    async def catch_up(self) -> None:
        """Wait until this has every commit that has returned, to anyone."""
        if clock := await self.store.get(_CLOCK):
            await self.reach(clock.revision)

    async def commit(self, expect: Mapping[str, int], changes: Sequence[Put | Delete]) -> bool:
        """Say whether it was made. Either way, the view then has what decided that."""
        revision = await self.store.commit(expect, [*changes, Put(_CLOCK, b"")])
        await (self.catch_up() if revision is None else self.reach(revision))
        return revision is not None

    async def commit_all(self, changes: Sequence[Put | Delete]) -> None:
        """Make any number of changes, on no condition and not all at once."""
        for start in range(0, len(changes), MAX_CHANGES):
            await self.commit({}, changes[start : start + MAX_CHANGES])

    async def place(self, changes: Mapping[Part, Placement], also: Mapping[str, int]) -> set[Part]:
        """Replace placements, each only if it is as it is here now, and return those that were not.

        `also` has further conditions.
        """
        parts, step = list(changes), MAX_CHANGES - len(also)
        commits = []
        for start in range(0, len(parts), step):
            some, expect = parts[start : start + step], dict(also)
            for part in some:
                expect |= self.placements.as_seen(part)
            commits.append((some, expect, [self.placements.change(p, changes[p]) for p in some]))
        failed = [some for some, expect, puts in commits if not await self.commit(expect, puts)]
        return {part for some in failed for part in some}
