"""A broker's mirror of the cluster's store.

It is always the store as it was at some revision, and perhaps not the latest. So a change names the
revisions of the records that it was decided on, and fails if any has moved.

A view never goes back. If the store turns out to have lost history (`store_image.py`), the view
*halts*: it keeps what it has, commits nothing more, and tells its broker to stop. While the store
is being recovered, a view follows only who is running, and no partition has a leader.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, Generic, TypeVar
from uuid import UUID

import msgspec
from msgspec.structs import replace

from headrace.errors import Error
from headrace_broker.clock import new_id
from headrace_broker.errors import ApiError, Code, require_version, warn_seldom
from headrace_broker.metadata import store_image
from headrace_broker.metadata.partition_state import (
    NO_LEADER,
    PartitionState,
    TopicIdPartition,
    initial_state,
)
from headrace_broker.metadata.records import (
    CLOCK,
    CLUSTER_IDENTITY,
    RECOVERY,
    STATE,
    TOPICS,
    VERSION,
    WRITERS,
    BrokerRecord,
    BrokerRegistration,
    ClusterIdentity,
    RecoveryRecord,
    TopicSpec,
)
from headrace_broker.metadata.store_image import Image, is_durable
from headrace_broker.metadata.stores.store import (
    ABSENT,
    MAX_CHANGES,
    AtLeast,
    Compacted,
    Delete,
    MetadataStore,
    Put,
    StoreEntry,
    StoreListing,
    StoreUnavailable,
    in_commits,
)

K = TypeVar("K")
V = TypeVar("V")

_RETRY_S = 0.2
_CATCH_UP_S = 5.0


class StoreBehind(Error):
    """The store lacks something that this broker knows. Nothing in the data folder has changed."""

    def __init__(self, how: str) -> None:
        super().__init__(
            f"the cluster's store is behind this data folder: {how}. Start every broker with "
            "--recover, to rebuild the store from their folders (see docs/recovery.md)"
        )


LOST_HISTORY = "it lacks changes that this broker has seen, as it would after a restore"


class CacheTable(dict[K, V], Generic[K, V]):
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
        return f"{STATE}{self.name}{self._show(key)}"

    def prefix(self, topic_id: UUID) -> str:
        """Return how the paths of one topic's records begin."""
        return f"{STATE}{self.name}/{topic_id.hex}/"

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

    def apply(self, rest: str, entry: StoreEntry) -> K:
        key = self._parse(rest)
        if (data := entry.value) is None:
            self.pop(key, None)
            self._revisions.pop(key, None)
        else:
            value: Any = data if self._is_raw else self._decode(data)
            self[key], self._revisions[key] = value, entry.revision
        return key


def _part(text: str) -> TopicIdPartition:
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


def _single(name: str, kind: type[V]) -> CacheTable[None, V]:
    return CacheTable(name, kind, lambda _: None, lambda _: "")


async def list_state(store: MetadataStore) -> StoreListing:
    """Raises `StoreUnavailable`, or `StartupError` if the store's format is too new."""
    listing = await store.list(STATE)
    identity = next((each.value for each in listing.entries if each.key == CLUSTER_IDENTITY), None)
    found = msgspec.json.decode(identity) if identity else {}
    require_version(found.get("version", VERSION), VERSION, of="the cluster's store")
    return listing


async def begin_recovery(
    store: MetadataStore, recovery: RecoveryRecord, *, identity: ClusterIdentity | None
) -> None:
    """Stop the cluster until its store is rebuilt, unless that has been done.

    An empty store needs a `identity`, whose secret lets the brokers talk to each other.
    """
    wanted = {RECOVERY: recovery} | ({CLUSTER_IDENTITY: identity} if identity else {})
    puts = [Put(key, msgspec.json.encode(value)) for key, value in wanted.items()]
    await store.commit(dict.fromkeys(wanted, ABSENT), [*puts, Put(CLOCK, b"")])


class MetadataCache:
    def __init__(
        self, store: MetadataStore, saved: Image | None = None, folder_id: UUID | None = None
    ) -> None:
        """`saved` is what the broker's data folder knows, which the store must include."""
        self.store = store
        self.folder_id = folder_id or new_id()
        self.revision = 0
        self.is_recovering = False
        self.failure: Error | None = None
        """Why the view has halted."""
        self.has_halted = asyncio.Event()
        self.durable_observers: list[Callable[[Sequence[StoreEntry]], None]] = []
        """Called with each run of changes to durable records, before the tables' observers."""
        self.identity = _single("charter", ClusterIdentity)
        self.controller = _single("controller", int)
        self.recovery = _single("recovery", RecoveryRecord)
        self.producer_ids = _single("producer-ids", int)
        self.members = CacheTable[int, BrokerRecord]("members", BrokerRecord, int)
        self.live = CacheTable[int, BrokerRegistration]("live", BrokerRegistration, int)
        self.topics = CacheTable[str, TopicSpec]("topics", TopicSpec, str)
        self.deleted = CacheTable[UUID, bytes]("deleted", bytes, UUID, lambda id: _path([id]))
        self.partition_states = CacheTable[TopicIdPartition, PartitionState](
            "partitions", PartitionState, _part, _path
        )
        self.cluster_records = CacheTable[tuple[str, str], bytes]("facts", bytes, _fact, _path)
        self.topic_records = CacheTable[tuple[UUID, str, str], bytes]("notes", bytes, _note, _path)
        self.names: dict[UUID, str] = {}
        self._tables: dict[str, CacheTable[Any, Any]] = {
            each.name: each for each in vars(self).values() if isinstance(each, CacheTable)
        }
        self._entries: dict[str, StoreEntry] = {}
        self._generation = 0
        self._moved = asyncio.Event()
        self._apply(list((saved or {}).values()), 0)

    @property
    def controller_id(self) -> int:
        return self.controller.get(None, NO_LEADER)

    def partition_state(self, part: TopicIdPartition) -> PartitionState | None:
        """Return None for a partition that does not exist."""
        if (name := self.names.get(part[0])) is None:
            return None
        if (partition_state := self.partition_states.get(part)) is None:
            spec = self.topics[name]
            if not 0 <= part[1] < len(spec.first_replicas):
                return None
            partition_state = initial_state(spec.first_replicas[part[1]], spec.first_epoch)
        return replace(partition_state, leader=NO_LEADER) if self.is_recovering else partition_state

    def parts(self, names: Iterable[str] | None = None) -> Iterator[TopicIdPartition]:
        for name in self.topics if names is None else names:
            if spec := self.topics.get(name):
                yield from ((spec.id, index) for index in range(len(spec.first_replicas)))

    def all_partition_states(self) -> dict[TopicIdPartition, PartitionState]:
        return {part: found for part in self.parts() if (found := self.partition_state(part))}

    def cluster_records_of(self, kind: str) -> dict[str, bytes]:
        return {
            key: value
            for (its_kind, key), value in self.cluster_records.items()
            if its_kind == kind
        }

    def while_topic_exists(self, topic_id: UUID) -> dict[str, int]:
        """Return the condition under which a record cannot outlive its topic. Raises `ApiError`."""
        if topic_id not in self.names:
            raise ApiError(Code.UNKNOWN_TOPIC_ID, "the topic has been deleted")
        return self.topics.as_seen(self.names[topic_id])

    def usable_racks(self) -> dict[int, str]:
        """Return the brokers that may be given more partitions, and where each is."""
        return {
            node_id: member.rack
            for node_id, member in self.members.items()
            if node_id in self.live and not (member.is_draining or self.live[node_id].is_stopping)
        }

    async def load(self) -> None:
        """Raises `StoreUnavailable` or `StoreBehind`, as does `adopt`."""
        self.adopt(await list_state(self.store), is_recovering=self.is_recovering)

    def adopt(self, listing: StoreListing, *, is_recovering: bool) -> None:
        """Take the whole store as listed. Only here does a view begin or end a recovery."""
        listed = {entry.key: entry for entry in listing.entries}
        changes = store_image.differences(self._entries, listed, listing.revision)
        if not is_recovering:
            self._check(changes, is_marked=RECOVERY in listed)
        self.is_recovering = is_recovering
        self._apply(changes, listing.revision)

    async def run(self) -> None:
        """Follow the store until cancelled, or until the view halts."""
        while not self.failure:
            try:
                # List before every watch. A store that has been restored meanwhile may have passed
                # this view's revision, and a watch would then just go on from there.
                await self.load()
                with suppress(Compacted):
                    await self._watch()
            except StoreUnavailable as error:
                warn_seldom(f"cannot follow the cluster's store: {error}")
                await asyncio.sleep(_RETRY_S)
            except StoreBehind as error:
                self.halt(error)
                await self._stop_the_others()

    async def _watch(self) -> None:
        async with aclosing(self.store.watch(STATE, after=self.revision)) as runs:
            async for changes in runs:
                revision = changes[-1].revision
                if not self.is_recovering:
                    changes = [*changes, *await self._add_tombstones(changes)]
                    self._check(changes, is_marked=any(e.key == RECOVERY for e in changes))
                self._apply(changes, revision)

    def _check(self, changes: Sequence[StoreEntry], *, is_marked: bool) -> None:
        if store_image.loses_history(self._entries, changes):
            raise StoreBehind(LOST_HISTORY)
        if is_marked:
            raise StoreBehind("another broker has begun to recover it")
        # A recovery has weighed every record that this broker knew, and its result stands.
        is_rebuilt = _generation_in(changes) > self._generation
        if not is_rebuilt and (how := store_image.lost_record(self._entries, changes)):
            raise StoreBehind(how)

    async def _add_tombstones(self, changes: Sequence[StoreEntry]) -> list[StoreEntry]:
        """Record the deletions of a broker that has yet to be upgraded, which leaves no tombstone.

        The clock tells a broker's commit from a key that somebody has deleted by hand.
        """
        keys = {each.key for each in changes}
        by_brokers = {each.revision for each in changes if each.key == CLOCK}
        tombstones = []
        for key, value, revision in changes:
            if key.startswith(TOPICS) and value is None and revision in by_brokers:
                spec = self.topics.get(name := key.removeprefix(TOPICS))
                if spec and (path := self.deleted.path(spec.id)) not in keys:
                    await self.store.commit({path: ABSENT}, [Put(path, name.encode())])
                    tombstones.append(StoreEntry(path, name.encode(), revision))
        return tombstones

    async def _stop_the_others(self) -> None:
        """Keep brokers that have seen less than this one from carrying on with a restored store."""
        with suppress(StoreUnavailable):
            image = store_image.image_of((await list_state(self.store)).entries)
            if store_image.is_restored(image, known=self._entries):
                await begin_recovery(self.store, RecoveryRecord(), identity=None)

    def halt(self, failure: Error) -> None:
        self.failure = self.failure or failure
        self.has_halted.set()
        self._wake()

    def _apply(self, changes: Sequence[StoreEntry], revision: int) -> None:
        if self.failure:
            return
        durable = [each for each in changes if is_durable(each.key)]
        if self.is_recovering:
            changes = [each for each in changes if not is_durable(each.key)]
        elif durable:
            self._generation = max(self._generation, _generation_in(durable))
            for save in self.durable_observers:
                save(durable)
        changed: dict[str, set[Any]] = {}
        for entry in changes:
            if entry.value is None:
                self._entries.pop(entry.key, None)
            else:
                self._entries[entry.key] = entry
            name, _, rest = entry.key.removeprefix(STATE).partition("/")
            if (table := self._tables.get(name)) is not None:
                changed.setdefault(name, set()).add(table.apply(rest, entry))
        if self.topics.name in changed:
            self.names = {spec.id: name for name, spec in self.topics.items()}
        self.revision = revision
        for name, keys in changed.items():
            for observer in self._tables[name].observers:
                observer(keys)
        self._wake()

    def _wake(self) -> None:
        self._moved.set()
        self._moved.clear()

    def require_writable(self) -> None:
        """Raises `StoreUnavailable`, as do the methods below."""
        if self.failure:
            raise StoreUnavailable(str(self.failure))
        if self.is_recovering:
            awaited = ", ".join(map(str, self.recovery.get(None, RecoveryRecord()).awaited))
            waits = f", and waits for broker {awaited}" if awaited else ""
            raise StoreUnavailable(f"the cluster is recovering its store{waits}")

    async def reach(self, revision: int) -> None:
        try:
            async with asyncio.timeout(_CATCH_UP_S):
                while self.revision < revision and not self.failure:
                    await self._moved.wait()
        except TimeoutError:
            raise StoreUnavailable("the cluster's store does not tell of its changes") from None
        if self.failure:
            raise StoreUnavailable(str(self.failure))

    async def catch_up(self) -> None:
        """Wait until this has every commit that has returned, to anyone."""
        if clock := await self.store.get(CLOCK):
            await self.reach(clock.revision)

    async def commit(self, expect: Mapping[str, int], changes: Sequence[Put | Delete]) -> bool:
        """Say whether it was made. Either way, the view then has what decided that."""
        guards = {RECOVERY: AtLeast(1) if self.is_recovering else ABSENT}
        added = [Put(CLOCK, b"")]
        if self.failure or any(is_durable(each.key) for each in changes):
            self.require_writable()
            added.append(Put(key := store_image.writer_key(self._generation, self.folder_id), b""))
            if seen := self._entries.get(key):
                guards[key] = AtLeast(seen.revision)
        revision = await self.store.commit({**expect, **guards}, [*changes, *added])
        if revision is not None:
            await self.reach(revision)
            return True
        if await self.store.commit(guards, []) is None:
            raise StoreUnavailable("the cluster's store has been restored, or is being recovered")
        await self.catch_up()
        return False

    async def commit_all(self, changes: Sequence[Put | Delete]) -> None:
        """Make any number of changes, on no condition and not all at once."""
        for some in in_commits(changes):
            await self.commit({}, some)

    async def place(
        self, changes: Mapping[TopicIdPartition, PartitionState], also: Mapping[str, int]
    ) -> set[TopicIdPartition]:
        """Replace placements, each only if it is as it is here now, and return those that were not.

        `also` has further conditions.
        """
        parts, step = list(changes), MAX_CHANGES - len(also)
        commits = []
        for start in range(0, len(parts), step):
            some, expect = parts[start : start + step], dict(also)
            for part in some:
                expect |= self.partition_states.as_seen(part)
            commits.append(
                (some, expect, [self.partition_states.change(p, changes[p]) for p in some])
            )
        failed = [some for some, expect, puts in commits if not await self.commit(expect, puts)]
        return {part for some in failed for part in some}


def _generation_in(changes: Sequence[StoreEntry]) -> int:
    return store_image.generation_of(key for key, _, _ in changes if key.startswith(WRITERS))
