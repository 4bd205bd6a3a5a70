"""Combines two copies of the schema registry's records, with no I/O.

That is needed when a data folder brings its schemas to a cluster, and when a recovery finds that
the store's history has branched. Both copies may have given one id to different schemas. A folder
is then refused. A recovery cannot refuse, and records on disk may carry that id in either meaning,
so it keeps both: the registry then answers for the id only when a subject tells which is meant.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from uuid import UUID

import msgspec
from msgspec.structs import replace

from headrace_broker.metadata.schema_records import (
    CONFIG,
    GLOBAL,
    KINDS,
    NEXT_ID,
    RETIRED,
    SCHEMA,
    VERSION,
    RecordKey,
    Records,
    Schema,
    SubjectVersion,
    VersionKey,
    next_id_after_loss,
    next_id_in,
)

_VERSION = msgspec.json.Decoder(SubjectVersion)


def clash(folder: Records, cluster: Records) -> str | None:
    """Describe an id or a version that means different schemas in two registries, if one does."""
    meanings = dict(_meanings(cluster))
    in_folder = set(_meanings(folder))
    for id, _ in sorted(in_folder):
        if id in meanings and (id, meanings[id]) not in in_folder:
            return f"a schema with id {id}"
    known = _versions(cluster)
    for key, version in _versions(folder).items():
        if key in known and (known[key].id, known[key].guid) != (version.id, version.guid):
            return f"a version {key.version} of subject {key.subject!r}"
    return None


def to_import(folder: Records, cluster: Records) -> dict[RecordKey, bytes]:
    """Return the folder's records that the cluster lacks, in the order in which to write them.

    The counter is left out. A registry that is in use keeps its own global settings.
    """
    missing = folder.keys() - cluster.keys() - {NEXT_ID}
    if any(kind == VERSION for kind, _ in cluster):
        missing.discard((CONFIG, GLOBAL))

    def order(key: RecordKey) -> tuple[int, int]:
        # A schema is older than those that refer to it.
        return KINDS.index(key[0]), _VERSION.decode(folder[key]).id if key[0] == VERSION else 0

    return {key: folder[key] for key in sorted(missing, key=order)}


def recovered(merged: Records, branches: Sequence[Records], *, now_ms: int) -> Records:
    """Return a recovered store's registry.

    `merged` is the branches' merge, key by key, which has lost one side of each conflict.
    """
    everything = {key: value for branch in branches for key, value in branch.items()}
    subjects: defaultdict[str, dict[int, SubjectVersion]] = defaultdict(dict)
    for key, version in _versions(merged).items():
        subjects[key.subject][key.version] = version
    in_branches = [each for branch in branches for each in sorted(_versions(branch).items())]

    def has(subject: str, guid: UUID) -> bool:
        return any(each.guid == guid for each in subjects[subject].values())

    def add(key: VersionKey, version: SubjectVersion) -> None:
        versions = subjects[key.subject]
        versions[max(versions) + 1 if key.version in versions else key.version] = version

    # Where two branches gave a version's number to different schemas, the loser gets the next one.
    for key, version in in_branches:
        versions = subjects[key.subject]
        if (winner := versions.get(key.version)) and not _is_same(winner, version):
            is_retired = merged.get((RETIRED, str(version.id))) == msgspec.json.encode(version.guid)
            if not is_retired and not any(_is_same(version, each) for each in versions.values()):
                add(key, version)
    # One branch may have deleted what the other went on to use. That comes back, soft-deleted.
    result = {key: value for key, value in merged.items() if key[0] not in (SCHEMA, VERSION)}
    by_guid = {(key.subject, version.guid): (key, version) for key, version in in_branches}
    needed = [each.guid for versions in subjects.values() for each in versions.values()]
    while needed:
        if (schema_key := (SCHEMA, needed.pop().hex)) in result:
            continue
        result[schema_key] = everything[schema_key]
        for reference in msgspec.json.decode(result[schema_key], type=Schema).references:
            if not has(reference.subject, reference.guid):
                key, version = by_guid[reference.subject, reference.guid]
                add(key, replace(version, is_deleted=True))
                needed.append(version.guid)
    for subject, versions in subjects.items():
        for number, version in versions.items():
            result[VersionKey(subject, number).record_key] = msgspec.json.encode(version)
    next_id = max(map(next_id_in, branches))
    return result | {NEXT_ID: b"%d" % next_id_after_loss(next_id, now_ms=now_ms)}


def _is_same(one: SubjectVersion, other: SubjectVersion) -> bool:
    return (one.id, one.guid) == (other.id, other.guid)


def _versions(records: Records) -> dict[VersionKey, SubjectVersion]:
    return {
        VersionKey.parse(key): _VERSION.decode(value)
        for (kind, key), value in records.items()
        if kind == VERSION
    }


def _meanings(records: Records) -> Iterator[tuple[int, UUID]]:
    """Yield each id that has been handed out, with the GUID of its schema."""
    for (kind, key), value in records.items():
        if kind == RETIRED:
            yield int(key), msgspec.json.decode(value, type=UUID)
    yield from ((each.id, each.guid) for each in _versions(records).values())
