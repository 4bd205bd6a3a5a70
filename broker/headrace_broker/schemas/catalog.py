"""The registry's contents, decoded and indexed. It follows the metadata cache, and does no I/O."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar
from uuid import UUID

import msgspec

from headrace.connection.feed import SchemaImport
from headrace.units import MIB, format_size
from headrace_broker.metadata import schema_records as records
from headrace_broker.metadata.schema_records import (
    GLOBAL,
    Config,
    RecordKey,
    Reference,
    Schema,
    SubjectVersion,
    VersionKey,
)
from headrace_broker.schemas.errors import RegistryCode, RegistryError

K = TypeVar("K")
V = TypeVar("V")

LATEST = -1
DEFAULTS = Config(compatibility="BACKWARD", policy="STRICT", normalize=False, mode="READWRITE")
MAX_IMPORTS = 256
MAX_IMPORT_BYTES = 4 * MIB

_RECORD_OVERHEAD_BYTES = 256
"""What a record counts for beyond its own size, so that the size limit bounds their number too."""

SchemaId = int | UUID
"""Either of the two ways in which a record names its schema."""


class Entry(NamedTuple):
    """One version of a subject, with its schema."""

    key: VersionKey
    version: SubjectVersion
    schema: Schema


def size_of(key: RecordKey, value: bytes | None) -> int:
    """Return how much of `max_registry_size` a record uses."""
    return 0 if value is None else len(key[1]) + len(value) + _RECORD_OVERHEAD_BYTES


class Catalog:
    """The registry at one revision of the metadata store. Only `apply` changes it."""

    def __init__(self) -> None:
        self.subjects: dict[str, dict[int, SubjectVersion]] = {}
        self.schemas: dict[UUID, Schema] = {}
        self.configs: dict[str, Config] = {}
        self.retired: dict[int, UUID] = {}
        self.next_id = 1
        self.size_bytes = 0
        self._sizes: dict[RecordKey, int] = {}
        self._uses: dict[SchemaId, set[VersionKey]] = {}
        self._referrers: dict[tuple[str, UUID], set[UUID]] = {}
        """For a subject and one of its schemas, the schemas that refer to it there."""

    def apply(self, key: RecordKey, value: bytes | None) -> None:
        """Take in a cluster record's new value, or with None its deletion."""
        kind, name = key
        if kind not in records.KINDS:
            return
        self.size_bytes += size_of(key, value) - self._sizes.pop(key, 0)
        if value is not None:
            self._sizes[key] = size_of(key, value)
        if kind == records.VERSION:
            self._set_version(VersionKey.parse(name), _decoded(value, SubjectVersion))
        elif kind == records.SCHEMA:
            self._set_schema(UUID(name), _decoded(value, Schema))
        elif kind == records.CONFIG:
            _set(self.configs, name, _decoded(value, Config))
        elif kind == records.RETIRED:
            _set(self.retired, int(name), _decoded(value, UUID))
        else:
            self.next_id = int(value or 1)

    def _set_version(self, key: VersionKey, new: SubjectVersion | None) -> None:
        versions = self.subjects.get(key.subject, {})
        for id in _ids_of(versions.get(key.version)):
            _discard(self._uses, id, key)
        for id in _ids_of(new):
            self._uses.setdefault(id, set()).add(key)
        _set(versions, key.version, new)
        _set(self.subjects, key.subject, versions or None)

    def _set_schema(self, guid: UUID, new: Schema | None) -> None:
        for each in old.references if (old := self.schemas.get(guid)) else ():
            _discard(self._referrers, (each.subject, each.guid), guid)
        for each in new.references if new else ():
            self._referrers.setdefault((each.subject, each.guid), set()).add(guid)
        _set(self.schemas, guid, new)

    def config_of(self, subject: str) -> Config:
        """Return the settings in effect: the subject's own, or the registry's, or the defaults."""
        levels = [self.configs[each] for each in (subject, GLOBAL) if each in self.configs]
        columns = zip(*map(msgspec.structs.astuple, [*levels, DEFAULTS]), strict=True)
        return Config(*(next(each for each in column if each is not None) for column in columns))

    def at(self, key: VersionKey) -> Entry:
        version = self.subjects[key.subject][key.version]
        return Entry(key, version, self.schemas[version.guid])

    def entries(self, subject: str, *, deleted: bool = False) -> list[Entry]:
        """Return a subject's versions, oldest first, with the soft-deleted ones if `deleted`."""
        versions = self.subjects.get(subject, {})
        numbers = sorted(n for n, each in versions.items() if deleted or not each.is_deleted)
        return [self.at(VersionKey(subject, number)) for number in numbers]

    def existing(self, subject: str, *, deleted: bool = False) -> list[Entry]:
        """As `entries`, but raise `RegistryError` if there are none."""
        if not (found := self.entries(subject, deleted=deleted)):
            raise RegistryError(
                RegistryCode.SUBJECT_NOT_FOUND,
                f"there is no subject {subject!r}; see `headrace schema list`",
            )
        return found

    def find(self, subject: str, version: int, *, deleted: bool = False) -> Entry:
        """Return a version by its number, or the `LATEST`. Raises `RegistryError`."""
        found = self.subjects.get(subject, {}).get(version)
        if found and (deleted or not found.is_deleted):
            return self.at(VersionKey(subject, version))
        latest = self.existing(subject, deleted=deleted)[-1]
        if version != LATEST:
            raise RegistryError(
                RegistryCode.VERSION_NOT_FOUND,
                f"subject {subject!r} has no version {version}; its latest is {latest.key.version}",
            )
        return latest

    def uses(self, id: SchemaId) -> list[Entry]:
        """Return every version that has an id or a GUID, soft-deleted or not."""
        return [self.at(key) for key in sorted(self.keys_of(id))]

    def is_ambiguous(self, id: int) -> bool:
        """Say whether a recovery has left an id with two meanings (`metadata/schema_merge.py`)."""
        guids = {self.subjects[subject][n].guid for subject, n in self.keys_of(id)}
        return len(guids | ({self.retired[id]} if id in self.retired else set())) > 1

    def locate(self, reference: Reference) -> VersionKey:
        """Return the version that a reference stands for, which a recovery may have renumbered."""
        versions, number = self.subjects.get(reference.subject, {}), reference.version
        if number not in versions or versions[number].guid != reference.guid:
            numbers = (n for n, each in versions.items() if each.guid == reference.guid)
            number = max(numbers, default=number)
        return VersionKey(reference.subject, number)

    def keys_of(self, id: SchemaId) -> list[VersionKey]:
        """Return the names of the versions that have an id or a GUID, in no order."""
        return list(self._uses.get(id, ()))

    def referring(self, subject: str, guid: UUID) -> list[UUID]:
        """Return the schemas that refer directly to a schema of a subject, in any version."""
        return list(self._referrers.get((subject, guid), ()))

    def referrers(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        """Yield the versions, soft-deleted or not, whose schemas refer directly to any of these."""
        keys, targets = {e.key for e in entries}, {(e.key.subject, e.version.guid) for e in entries}
        for guid in sorted({each for target in targets for each in self.referring(*target)}):
            if not keys.isdisjoint(map(self.locate, self.schemas[guid].references)):
                yield from self.uses(guid)

    def has(self, reference: Reference) -> bool:
        subject, number = self.locate(reference)
        found = self.subjects.get(subject, {}).get(number)
        return found is not None and found.guid == reference.guid

    def imports(self, references: Iterable[Reference]) -> tuple[SchemaImport, ...]:
        """Return all that references need, directly or not, each after those that it needs.

        Of two schemas with one name, the first is taken. Raises `RegistryError` past the limits.
        """
        found: list[SchemaImport] = []
        names: set[str] = set()

        def visit(reference: Reference) -> None:
            if reference.name in names:
                return
            names.add(reference.name)
            if len(names) > MAX_IMPORTS:
                raise _too_many_imports()
            schema = self.schemas[reference.guid]
            for each in schema.references:
                visit(each)
            found.append(SchemaImport(reference.name, schema.descriptor or schema.text))

        for reference in references:
            visit(reference)
        if sum(len(each.text) for each in found) > MAX_IMPORT_BYTES:
            raise _too_many_imports()
        return tuple(found)


def _too_many_imports() -> RegistryError:
    return RegistryError(
        RegistryCode.SCHEMA_TOO_LARGE,
        f"a schema may refer, directly or not, to {MAX_IMPORTS} others of "
        f"{format_size(MAX_IMPORT_BYTES)} in all; give it fewer references",
    )


def _ids_of(version: SubjectVersion | None) -> set[SchemaId]:
    ids = (version.id, version.guid, version.imported_guid) if version else ()
    return {each for each in ids if each is not None}


def _decoded(value: bytes | None, kind: type[V]) -> V | None:
    return None if value is None else msgspec.json.decode(value, type=kind)


def _set(table: dict[K, V], key: K, value: V | None) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value


def _discard(index: dict[K, set[V]], key: K, member: V) -> None:
    members = index.get(key, set())
    members.discard(member)
    _set(index, key, members or None)
