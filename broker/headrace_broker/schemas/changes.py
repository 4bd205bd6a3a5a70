"""Decides what each change to the registry writes, from the catalog alone.

Every function returns the records to commit, or raises `RegistryError`. None checks rights or
compatibility.
"""

from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple
from uuid import UUID

import msgspec
from msgspec.structs import replace

from headrace_broker.metadata.schema_records import (
    CONFIG,
    GLOBAL,
    MAX_ID,
    NEXT_ID,
    RETIRED,
    SCHEMA,
    Changes,
    Config,
    Schema,
    SubjectVersion,
    VersionKey,
)
from headrace_broker.schemas.catalog import Catalog, Entry
from headrace_broker.schemas.errors import RegistryCode, RegistryError

MAX_VERSIONS = 1000
MAX_SUBJECT_CHARACTERS = 500
LEVELS = (
    *("BACKWARD", "FORWARD", "FULL", "NONE"),
    *("BACKWARD_TRANSITIVE", "FORWARD_TRANSITIVE", "FULL_TRANSITIVE"),
)
POLICIES = ("STRICT", "LENIENT")
MODES = ("READWRITE", "READONLY", "READONLY_OVERRIDE", "IMPORT")

_DELETED_AT_ONCE = 40
"""How many versions one commit deletes. Each takes up to three of its operations."""
_MAX_HOLDERS = 32


class Candidate(NamedTuple):
    """A parsed schema that a client wants in a subject, with whatever numbers it has chosen."""

    schema: Schema
    guid: UUID
    id: int | None = None
    version: int | None = None
    imported_guid: UUID | None = None


def check_subject(subject: str) -> None:
    if subject.startswith(":"):
        cause = "names a context, and this registry has only the default one; leave the context out"
    elif len(subject) > MAX_SUBJECT_CHARACTERS or not (
        subject.isprintable() and subject.strip(".")
    ):
        cause = f"is not a subject; use up to {MAX_SUBJECT_CHARACTERS} printable characters"
    else:
        return
    raise RegistryError(RegistryCode.INVALID_SUBJECT, f"{subject!r} {cause}")


def registered(catalog: Catalog, subject: str, new: Candidate) -> Entry | None:
    """Return the live version that makes a registration unnecessary, if there is one.

    A version whose id is ambiguous does not count, so that new records get an id that is not.
    """
    for entry in reversed(catalog.entries(subject)):
        numbers = new.id in (None, entry.version.id) and new.version in (None, entry.key.version)
        is_same = entry.version.guid == new.guid and numbers
        if is_same and (new.id is not None or not catalog.is_ambiguous(entry.version.id)):
            return entry
    return None


def register(
    catalog: Catalog, subject: str, new: Candidate, *, holder: str | None = None
) -> tuple[Entry, Changes]:
    """Add a version to a subject."""
    is_import = _require_mode(catalog, subject, has_id=new.id is not None)
    versions = catalog.subjects.get(subject, {})
    following = max(versions, default=0) + 1
    key = VersionKey(subject, new.version or following)
    if len(versions) >= MAX_VERSIONS or key.version > MAX_ID:
        raise _not_permitted(
            f"subject {subject!r} has reached the limit of {MAX_VERSIONS:,} versions, or the last "
            "version number; delete some permanently"
        )
    if key.version != following and not is_import:
        raise RegistryError(
            RegistryCode.INVALID_SCHEMA,
            f"the next version of {subject!r} is {following}, not {key.version}; leave it out",
        )
    id = _choose_id(catalog, new)
    if (taken := versions.get(key.version)) and (taken.id, taken.guid) != (id, new.guid):
        raise _not_permitted(
            f"version {key.version} of {subject!r} has another schema or id; import it as another"
        )
    imported_guid = new.imported_guid if is_import and new.imported_guid != new.guid else None
    if imported_guid and any(e.version.guid != new.guid for e in catalog.uses(imported_guid)):
        raise _not_permitted(f"GUID {imported_guid} belongs to another schema; leave it out")
    holders = () if holder is None else (holder,)
    version = SubjectVersion(id, new.guid, imported_guid=imported_guid, holders=holders)
    changes: Changes = {
        key.record_key: msgspec.json.encode(version),
        NEXT_ID: b"%d" % max(catalog.next_id, id + 1),
    }
    if new.guid not in catalog.schemas:
        changes[SCHEMA, new.guid.hex] = msgspec.json.encode(new.schema)
    return Entry(key, version, catalog.schemas.get(new.guid, new.schema)), changes


def _choose_id(catalog: Catalog, new: Candidate) -> int:
    if new.id is not None:
        meanings = {each.version.guid for each in catalog.uses(new.id)}
        if meanings.union([catalog.retired.get(new.id, new.guid)]) != {new.guid}:
            raise _not_permitted(
                f"id {new.id} has been given to another schema, and records may carry it; import "
                "into a registry that has never used that id"
            )
        return new.id
    for id in sorted({each.version.id for each in catalog.uses(new.guid)}):
        if not catalog.is_ambiguous(id):
            return id
    if catalog.next_id > MAX_ID:
        raise _not_permitted("the registry has handed out its highest id; import with a free one")
    return catalog.next_id


def add_holder(entry: Entry, user: str) -> Changes:
    """Note that a user has registered an import. The earliest holders are forgotten."""
    holders = (*entry.version.holders, user)[-_MAX_HOLDERS:]
    return {entry.key.record_key: msgspec.json.encode(replace(entry.version, holders=holders))}


def to_delete(
    catalog: Catalog, subject: str, version: int | None, *, permanent: bool
) -> list[Entry]:
    """Return what deleting a version, or with None a whole subject, removes."""
    _require_writable(catalog, subject)
    if version is None:
        what, entries = f"subject {subject!r}", catalog.existing(subject, deleted=True)
        codes = RegistryCode.SUBJECT_SOFT_DELETED, RegistryCode.SUBJECT_NOT_SOFT_DELETED
    else:
        # A soft deletion of the latest version means the latest that is still live.
        entries = [catalog.find(subject, version, deleted=permanent or version > 0)]
        what = f"version {entries[0].key.version} of {subject!r}"
        codes = RegistryCode.VERSION_SOFT_DELETED, RegistryCode.VERSION_NOT_SOFT_DELETED
    live = [each for each in entries if not each.version.is_deleted]
    if not permanent and not live:
        raise RegistryError(codes[0], f"{what} is soft-deleted already; delete it permanently")
    if permanent and live:
        raise RegistryError(codes[1], f"{what} is not soft-deleted; do that first")
    return entries if permanent else live


def delete(catalog: Catalog, entries: Sequence[Entry], *, permanent: bool) -> Changes:
    """Delete the newest of some versions of one subject: as many as fit in a commit."""
    keys, subject = {each.key for each in entries}, entries[0].key.subject
    for referrer in catalog.referrers(entries):
        if referrer.key not in keys and (permanent or not referrer.version.is_deleted):
            used = min(keys.intersection(map(catalog.locate, referrer.schema.references)))
            raise RegistryError(
                RegistryCode.REFERENCE_EXISTS,
                f"schema {referrer.version.id} refers to version {used.version} of {subject!r}; "
                f"delete that first{', permanently' * permanent}",
            )
    some, changes = _referrers_first(catalog, entries)[:_DELETED_AT_ONCE], Changes()
    gone = {each.key for each in some}
    for key, version, _ in some:
        if not permanent:
            changes[key.record_key] = msgspec.json.encode(replace(version, is_deleted=True))
            continue
        changes[key.record_key] = None
        if version.id not in catalog.retired:
            changes[RETIRED, str(version.id)] = msgspec.json.encode(version.guid)
        if gone.issuperset(catalog.keys_of(version.guid)):
            changes[SCHEMA, version.guid.hex] = None
    if permanent and len(some) == len(catalog.subjects[subject]) and subject in catalog.configs:
        changes[CONFIG, subject] = None
    return changes


def _referrers_first(catalog: Catalog, entries: Sequence[Entry]) -> list[Entry]:
    """Order versions so that deleting only the first few leaves no reference dangling."""
    needs = {e.key: list(map(catalog.locate, e.schema.references)) for e in entries}
    graph = TopologicalSorter({key: [k for k in keys if k in needs] for key, keys in needs.items()})
    return [catalog.at(key) for key in reversed(list(graph.static_order()))]


def configure(catalog: Catalog, subject: str, **settings: str | bool | None) -> Changes:
    """Change some of the fields of a subject's `Config`, or of the `GLOBAL` one."""
    if "mode" not in settings:
        _require_writable(catalog, subject)
    for name, choices, code in (
        ("compatibility", LEVELS, RegistryCode.INVALID_COMPATIBILITY_LEVEL),
        ("policy", POLICIES, RegistryCode.INVALID_COMPATIBILITY_LEVEL),
        ("mode", MODES, RegistryCode.INVALID_MODE),
    ):
        if (value := settings.get(name)) not in (None, *choices):
            raise RegistryError(code, f"{value!r} is not a {name}; use {', '.join(choices)}")
    config = replace(catalog.configs.get(subject, Config()), **settings)
    return {(CONFIG, subject): None if config == Config() else msgspec.json.encode(config)}


def require_empty(catalog: Catalog, subject: str) -> None:
    """Refuse to begin an import into a subject, or with `GLOBAL` a registry, that is in use."""
    subjects = catalog.subjects if subject == GLOBAL else [subject]
    if catalog.config_of(subject).mode != "IMPORT" and any(map(catalog.entries, subjects)):
        raise _not_permitted(
            f"{_scope(subject)} has schemas already; to import all the same, add force=true"
        )


def _require_writable(catalog: Catalog, subject: str) -> str | None:
    """Return the mode in effect, unless it is read-only."""
    is_overridden = catalog.config_of(GLOBAL).mode == "READONLY_OVERRIDE"
    mode = catalog.config_of(subject).mode
    if is_overridden or mode in ("READONLY", "READONLY_OVERRIDE"):
        raise _not_permitted(f"{_scope(subject)} is in read-only mode; set the mode to READWRITE")
    return mode


def _require_mode(catalog: Catalog, subject: str, *, has_id: bool) -> bool:
    """Check that the mode allows a registration, and say whether that is an import."""
    is_import = _require_writable(catalog, subject) == "IMPORT"
    if has_id and not is_import:
        raise _not_permitted(
            f"{_scope(subject)} is not in import mode; leave the id out, or set the mode to IMPORT"
        )
    if is_import and not has_id:
        raise _not_permitted(
            f"{_scope(subject)} is in import mode; give an id, or set the mode to READWRITE"
        )
    return is_import


def _scope(subject: str) -> str:
    return "the registry" if subject == GLOBAL else f"subject {subject!r}"


def _not_permitted(message: str) -> RegistryError:
    return RegistryError(RegistryCode.OPERATION_NOT_PERMITTED, message)
