"""Computes the contents of a recovered metadata store from the data folders, with no I/O.

Each folder has an *image*: a copy of the store's durable records at some revision. The store's
current contents count as one more image. Normally one image includes the history of all the others
(`metadata/store_image.py`), and that image is the result. No broker acts on a record before saving
it, so no later change can have affected any log.

Two cases need more work.

- *The history has branched*, because some brokers ran on a restored store before any broker with a
  newer image was started. Records are merged from the point where the branches forked. Each
  partition takes its state from the branch that has more of its ISR and ELR members, and the logs
  of other branches are marked as diverged, to be set aside. The schema registry keeps the schemas
  of every branch (`metadata/schema_merge.py`).
- *No image accounts for a log*, as when a folder was last used by a release that saved no image.
  The logs then decide: the replica with the highest leader epoch and end offset has every committed
  record.

Every partition ends up with no leader and a higher leader epoch. The controller then elects
leaders, as after any restart of the whole cluster.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from math import inf
from typing import NamedTuple
from uuid import UUID

import msgspec
from msgspec.structs import replace

from headrace.names import MAX_TOPIC_NAME
from headrace_broker.metadata import records, schema_merge, schema_records, store_image
from headrace_broker.metadata.folder_metadata import LocalTopic
from headrace_broker.metadata.partition_state import (
    NO_LEADER,
    PartitionState,
    TopicIdPartition,
    UncleanElection,
    initial_state,
)
from headrace_broker.metadata.records import TopicSpec
from headrace_broker.metadata.store_image import Image, VersionVector, includes

STORE = -1
"""Stands in for a node id, to identify the store's own image."""
EPOCH_GAP = 1000
"""How much a recovery raises leader epochs, to pass any that only a lost or absent folder saw."""
_SCHEMAS = tuple(f"{records.FACTS}{kind}/" for kind in schema_records.KINDS)
_USUAL_RETENTION = {"retention.ms": 7 * 24 * 60 * 60 * 1000, "retention.bytes": -1}


class LogEnd(NamedTuple):
    """Where a replica's log ends. A more up-to-date log compares as greater."""

    last_epoch: int
    end_offset: int


class FolderReport(msgspec.Struct, frozen=True):
    """A summary of a data folder's image, topics and logs, which its broker sends in a recovery."""

    versions: dict[str, int]
    """The version vector of the folder's image. Empty if the folder has no image."""
    last_revision: int
    members: list[int]
    topics: list[LocalTopic] = []
    logs: dict[TopicIdPartition, LogEnd] = {}
    """The end of each local log that is not empty."""

    @classmethod
    def of(cls, image: Image) -> "FolderReport":
        last_revision = max((entry.revision for entry in image.values()), default=0)
        members = list(map(int, store_image.under(image, records.MEMBERS)))
        return cls(store_image.version_vector(image), last_revision, members)


Reports = Mapping[int, FolderReport]
"""Folder reports, by node id."""


def branch_heads(reports: Reports) -> list[int]:
    """Return the node ids whose images no other image includes: one per branch of history.

    The head that includes the most folders' images comes first.
    """

    def followers(head: int) -> int:
        versions = reports[head].versions
        return sum(includes(versions, r.versions) for id, r in reports.items() if id != STORE)

    # An image sorts before those that it includes. On a tie a folder comes before the store.
    newest_first = sorted(
        reports,
        key=lambda id: (sum(reports[id].versions.values()), reports[id].last_revision, id),
        reverse=True,
    )
    heads: list[int] = []
    for id in newest_first:
        if not any(includes(reports[head].versions, reports[id].versions) for head in heads):
            heads.append(id)
    return sorted(heads, key=followers, reverse=True)


def rebuild(heads: Sequence[Image], reports: Reports, *, now_ms: int) -> dict[str, bytes]:
    """Return the store's durable records. `heads` are the images that `branch_heads` named."""
    branches = [_Branch.of(image) for image in heads]
    merged = reduce(_merge, branches)
    specs = _topics([merged, *branches], heads, reports)
    kept_prefixes = tuple(f"{records.NOTES}{spec.id.hex}/" for spec in specs.values())
    result = {
        key: record.value
        for key, record in merged.records.items()
        if not key.startswith((records.TOPICS, records.PARTITIONS, records.NOTES, *_SCHEMAS))
        or key.startswith(kept_prefixes)
    }
    schemas = schema_merge.recovered(
        merged.schemas(), [each.schemas() for each in branches], now_ms=now_ms
    )
    result |= {f"{records.FACTS}{kind}/{key}": value for (kind, key), value in schemas.items()}
    for name, spec in specs.items():
        partition_states = list(_partition_states(spec, branches, reports, now_ms))
        added = tuple(each.replicas for each in partition_states[len(spec.first_replicas) :])
        whole = replace(spec, first_replicas=spec.first_replicas + added)
        result[records.TOPICS + name] = msgspec.json.encode(whole)
        for index, partition_state in enumerate(partition_states):
            result[f"{records.PARTITIONS}{spec.id.hex}/{index}"] = msgspec.json.encode(
                partition_state
            )
    if reserved := [int(e.value or 0) for each in heads if (e := each.get(records.PRODUCER_IDS))]:
        result[records.PRODUCER_IDS] = b"%d" % max(reserved)
    return result | {key: b"%d" % revision for key, revision in merged.versions.items()}


class _VersionedValue(NamedTuple):
    """A record's value, with a version that can be compared across recoveries."""

    version: tuple[int, int]
    """The generation and the revision at which the value was written."""
    value: bytes


class _Branch(NamedTuple):
    """One branch of the store's history: the records of its newest image, or of a merge."""

    records: Mapping[str, _VersionedValue]
    versions: VersionVector
    specs: Mapping[UUID, tuple[str, TopicSpec]]
    """Each topic's name and record."""

    @classmethod
    def of(cls, image: Image) -> "_Branch":
        versions = store_image.version_vector(image)
        generation = store_image.generation_of(versions)
        found = {
            k: _VersionedValue((generation, e.revision), e.value or b"") for k, e in image.items()
        }
        return cls.having(found, versions)

    @classmethod
    def having(cls, found: Mapping[str, _VersionedValue], versions: VersionVector) -> "_Branch":
        specs = {}
        for key, record in found.items():
            if key.startswith(records.TOPICS):
                spec = msgspec.json.decode(record.value, type=TopicSpec)
                specs[spec.id] = key.removeprefix(records.TOPICS), spec
        return cls(found, versions, specs)

    def schemas(self) -> schema_records.Records:
        found = {}
        for key, record in self.records.items():
            if key.startswith(_SCHEMAS):
                kind, _, rest = key.removeprefix(records.FACTS).partition("/")
                found[kind, rest] = record.value
        return found

    def partition_state(self, part: TopicIdPartition) -> PartitionState | None:
        topic_id, index = part
        if record := self.records.get(f"{records.PARTITIONS}{topic_id.hex}/{index}"):
            return msgspec.json.decode(record.value, type=PartitionState)
        if topic_id in self.specs and index < len((spec := self.specs[topic_id][1]).first_replicas):
            return initial_state(spec.first_replicas[index], spec.first_epoch)
        return None


def _merge(first: _Branch, second: _Branch) -> _Branch:
    """Keep what either branch did after the fork. Where both changed a key, `first` wins."""
    # A folder writes on one branch only, so the lesser of its two version vector entries dates from
    # before the fork.
    fork = max(
        (
            (store_image.generation_of([key]), min(first.versions[key], second.versions[key]))
            for key in first.versions.keys() & second.versions.keys()
        ),
        default=(0, 0),
    )
    merged = {}
    for key in first.records.keys() | second.records.keys():
        found = [each.records[key] for each in (first, second) if key in each.records]
        changed = [record for record in found if record.version > fork]
        if changed or len(found) == 2:  # Otherwise one branch has deleted it.
            merged[key] = (changed or found)[0]
    return _Branch.having(merged, Counter(first.versions) | Counter(second.versions))


def _topics(
    branches: Sequence[_Branch], heads: Sequence[Image], reports: Reports
) -> dict[str, TopicSpec]:
    """Return every topic that a branch or a folder has, unless a tombstone says it was deleted."""
    found: dict[UUID, tuple[str, TopicSpec]] = {}
    for branch in reversed(branches):
        found |= branch.specs
    held: dict[UUID, list[LocalTopic]] = {}
    for report in reports.values():
        for topic in report.topics:
            held.setdefault(topic.id, []).append(topic)
    has_image = any(report.versions for report in reports.values())
    for topic_id, copies in held.items():
        if topic_id not in found or not has_image:
            usual = max(copies, key=lambda copy: (_retention_rank(copy), copies.count(copy)))
            assert usual.name is not None
            unknown = TopicSpec(topic_id, {}, (), has_default_factor=False)
            spec = found[topic_id][1] if topic_id in found else unknown
            found[topic_id] = usual.name, replace(spec, config=dict(usual.config))
    deleted = set().union(*map(store_image.deleted_topics, heads))
    specs: dict[str, TopicSpec] = {}
    for topic_id in sorted(found.keys() - deleted, key=lambda id: (-len(held.get(id, ())), id)):
        name, spec = found[topic_id]
        if name in specs:  # Two branches used this name. Rename the topic that fewer brokers have.
            name = f"{name[: MAX_TOPIC_NAME - 9]}-{topic_id.hex[:8]}"
        specs[name] = spec
    return specs


def _retention_rank(topic: LocalTopic) -> tuple[float, ...]:
    """Rank a topic's settings by how much data they retain.

    When folders with no image disagree about the settings, those that retain the most win.
    """
    policies = topic.config.get("cleanup.policy", "delete")
    limits = (int(topic.config.get(name, usual)) for name, usual in _USUAL_RETENTION.items())
    return "compact" not in policies, *(inf if limit < 0 else limit for limit in limits)


def _partition_states(
    spec: TopicSpec, branches: Sequence[_Branch], reports: Reports, now_ms: int
) -> Iterator[PartitionState]:
    """Yield the recovered state of each of a topic's partitions, leaderless and in a new epoch."""
    sizes = [len(b.specs[spec.id][1].first_replicas) for b in branches if spec.id in b.specs]
    sizes += [t.partitions for report in reports.values() for t in report.topics if t.id == spec.id]
    parts = [(spec.id, index) for index in range(max(sizes))]
    all_logs = [{id: r.logs[p] for id, r in reports.items() if p in r.logs} for p in parts]
    brokers, widest = sorted(reports), max(map(len, all_logs)) or 1
    for part, logs in zip(parts, all_logs, strict=True):
        known = [(branch, found) for branch in branches if (found := branch.partition_state(part))]
        epochs = [each.leader_epoch for _, each in known]
        epoch = max(epochs + [end.last_epoch for end in logs.values()], default=0) + EPOCH_GAP
        is_recorded = all(
            reports[id].versions and end.last_epoch <= max(epochs, default=-1)
            for id, end in logs.items()
        )
        if known and is_recorded:
            partition_state = _from_branches(
                known, logs, reports, UncleanElection(epoch, elected_ms=now_ms)
            )
        else:
            turn = part[1] % len(brokers)
            spread = tuple(brokers[turn:] + brokers[:turn])[:widest]
            partition_state = _from_logs(known[0][1] if known else initial_state(spread), logs)
        yield replace(partition_state, leader=NO_LEADER, leader_epoch=epoch)


def _from_branches(
    known: Sequence[tuple[_Branch, PartitionState]],
    logs: Mapping[int, LogEnd],
    reports: Reports,
    loss: UncleanElection,
) -> PartitionState:
    """Take a partition's state from the strongest branch, and mark rival logs as diverged."""

    def followers(branch: _Branch) -> set[int]:
        return {id for id, report in reports.items() if includes(branch.versions, report.versions)}

    def strength(candidate: tuple[_Branch, PartitionState]) -> tuple[int, int]:
        branch, partition_state = candidate
        complete = followers(branch).intersection(partition_state.isr + partition_state.elr)
        ends = [logs[id].end_offset for id in complete if id in logs]
        return len(ends), max(ends, default=0)

    branch, partition_state = max(known, key=strength)
    # A branch can have written to the partition only if one of its own brokers could lead it.
    rivals = [each[0] for each in known if each[1] != partition_state and any(strength(each))]
    diverged = set().union(*map(followers, rivals)).intersection(logs) - followers(branch)
    # Drop from the ISR any broker of another branch whose log is behind: it may have been truncated
    # on that branch, or have a new folder.
    own = followers(branch)
    best = max(
        (logs[id] for id in own.intersection(partition_state.isr) if id in logs), default=None
    )
    if best:
        behind = {id for id in reports.keys() - own if id not in logs or logs[id] < best}
        isr = tuple(id for id in partition_state.isr if id not in behind)
        partition_state = replace(partition_state, isr=isr)
    if not diverged:
        return partition_state
    return replace(
        partition_state,
        isr=tuple(id for id in partition_state.isr if id not in diverged),
        elr=tuple(id for id in partition_state.elr if id not in diverged),
        log_ends=tuple(each for each in partition_state.log_ends if each.node_id not in diverged),
        diverged=tuple(sorted(diverged.union(partition_state.diverged))),
        loss=loss,
    )


def _from_logs(guess: PartitionState, logs: Mapping[int, LogEnd]) -> PartitionState:
    """Derive a partition's state from its logs alone. The most up-to-date logs form the ISR.

    Every broker with a log becomes a replica. Replicas from `guess` make up its replication factor.
    """
    spare = [id for id in guess.replicas if id not in logs][
        : max(len(guess.replicas) - len(logs), 0)
    ]
    replicas = tuple(id for id in dict.fromkeys([*guess.replicas, *logs]) if id in (*logs, *spare))
    best = max(logs.values(), default=None)
    isr = tuple(id for id in replicas if logs.get(id) == best)
    return PartitionState(replicas, NO_LEADER, 0, isr, guess.loss)
