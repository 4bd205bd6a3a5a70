"""Topics as inputs: taking, naming and pinning snapshots on the broker.

A snapshot is a range of offsets in each partition. Naming one makes the broker hold its rows
against retention. The name is a hash of the snapshot, so runs over the same rows share it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from uuid import UUID, uuid4

import msgspec

from headrace.connection import feed
from headrace.connection.bootstrap import FAILOVER_S, Bootstrap
from headrace.connection.times import TimeRequest
from headrace.errors import AccessDenied, Error, SnapshotUnavailable
from headrace.reports import SnapshotInfo, TopicInfo
from headrace.stream.remote import FeedClient
from headrace_flow.contents import fingerprint
from headrace_flow.definition.model import TopicSnapshot

_PREFIX = "flow-"


class Topics:
    """A client for one broker's snapshots. Every method raises the client library's errors."""

    def __init__(self, address: str) -> None:
        self._target = Bootstrap(address)

    def take(
        self, topic: str, times: TimeRequest | None = None, *, after: feed.Snapshot | None = None
    ) -> TopicSnapshot:
        """Take and name a snapshot of the topic now. Its rows are held until the name expires.

        It has only the rows that follow `after`, unless the topic has been made again since.
        """
        is_same = after and after.topic_id == UUID(self._describe(topic).id)
        offsets = after.ends if after and is_same else ()
        with self._holding(topic, None, times, offsets) as (remote, snapshot):
            if any(
                start < min(at, end)
                for start, at, end in zip(snapshot.starts, offsets, snapshot.ends, strict=False)
            ):
                raise Error("the broker is too old to give only new rows; upgrade it")
            # Delete flows' expired names first, since they count towards the broker's limit on
            # names. `ensure_snapshot` can create one again.
            for each in self._names(topic):
                if each.expired and each.name.startswith(_PREFIX):
                    with suppress(AccessDenied, SnapshotUnavailable):
                        self._target.call("DELETE", "topics", topic, "snapshots", each.name)
            return self._name(remote, snapshot)

    def has_lost_rows(self, topic: str, *, after: feed.Snapshot) -> bool:
        """Say whether retention has deleted any of the rows that follow a snapshot."""
        with self._holding(topic, None, None, after.ends) as (_, rest):
            pairs = zip_longest(after.ends, rest.starts, fillvalue=0)
            return rest.topic_id == after.topic_id and any(end < start for end, start in pairs)

    def ensure_snapshot(self, rows: TopicSnapshot) -> None:
        """Make sure that the snapshot's name exists and refers to these rows, creating it if not.

        Raises `SnapshotUnavailable` if the rows are gone, or may have been compacted.
        """
        with self._holding(rows.topic, rows.snapshot) as (remote, _):
            if self._name(remote, rows.snapshot).id != rows.id:
                raise SnapshotUnavailable(
                    f"{rows.topic!r} may have been compacted since snapshot {rows.name} expired; "
                    "to keep a run's rows, pin it"
                )

    def pin(self, rows: TopicSnapshot, *, pinned: bool) -> None:
        if pinned:
            self.ensure_snapshot(rows)
        body = msgspec.json.encode({"pinned": pinned})
        self._target.call("PATCH", "topics", rows.topic, "snapshots", rows.name, body=body)

    def ends(self, topic: str) -> object:
        """Return the topic's id and end offsets, as a cheap way to detect that it has grown."""
        info = self._describe(topic)
        return info.id, [partition.end_offset for partition in info.partitions]

    def count_since(self, topic: str, earlier: feed.Snapshot | None) -> int:
        """Count the rows added after a snapshot, or the records if this is not a table topic."""
        with self._holding(topic, None) as (remote, now):
            had = earlier.ends if earlier and earlier.topic_id == now.topic_id else ()
            return remote.lag(feed.LagRequest(now.topic_id, feed.Backlog(had, had, 0))).rows

    @contextmanager
    def _holding(
        self,
        topic: str,
        given: feed.Snapshot | None,
        times: TimeRequest | None = None,
        after_offsets: tuple[int, ...] = (),
    ) -> Iterator[tuple[FeedClient, feed.Snapshot]]:
        """Open a snapshot, by default of the topic as it is now, and hold it during the block."""
        remote = FeedClient(self._target, topic, reconnect_s=FAILOVER_S)
        wanted = feed.OpenRequest(
            uuid4(), topic, None, given, times=times, after_offsets=after_offsets
        )
        snapshot = remote.open(wanted).snapshot
        try:
            yield remote, snapshot
        finally:
            remote.release()

    def _name(self, remote: FeedClient, snapshot: feed.Snapshot) -> TopicSnapshot:
        topic, id = remote.topic, fingerprint(snapshot)
        name = _PREFIX + id[:24]
        remote.name(name)
        named = next((each for each in self._names(topic) if each.name == name), None)
        if (
            not named
            or (*named.start_offsets, *named.end_offsets) != snapshot.starts + snapshot.ends
        ):
            raise SnapshotUnavailable(
                f"snapshot {name} of {topic!r} has been given to other rows; drop it"
            )
        if "compact" in self._describe(topic).config.get("cleanup.policy", ""):
            # Compaction can change the rows at the same offsets whenever no name holds them. So the
            # id also depends on when the name was created.
            id = fingerprint((id, named.created_ms))
        return TopicSnapshot(topic, name, snapshot, id, records=named.records, rows=named.rows)

    def _describe(self, topic: str) -> TopicInfo:
        return msgspec.json.decode(self._target.call("GET", "topics", topic), type=TopicInfo)

    def _names(self, topic: str) -> list[SnapshotInfo]:
        answer = self._target.call("GET", "topics", topic, "snapshots")
        return msgspec.json.decode(answer, type=list[SnapshotInfo])
