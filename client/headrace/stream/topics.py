"""`TopicReader`: what a stream, a scan or a dataset needs in order to read one topic."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from headrace.connection import feed
from headrace.connection.bootstrap import Bootstrap
from headrace.errors import SnapshotUnavailable
from headrace.names import check_topic_name
from headrace.stream.choice import RowChoice
from headrace.stream.manifests import ManifestLoader
from headrace.stream.prefetch import ThreadGroup
from headrace.stream.reader import BlockReader
from headrace.stream.remote import FeedClient, Hold
from headrace.stream.source import Layout, Source

_NO_BLOCKS_DIGEST = 0
_REMEMBERED_SNAPSHOTS = 256


class SnapshotFacts(NamedTuple):
    """What a stream remembers of a snapshot once it has moved on to another manifest."""

    digest: int
    """`Source.digest`."""
    layout: Layout | None
    skipped: Counter[str]
    """The records that have been left out so far, by cause."""


class TopicReader:
    """One topic's connections, and the manifest of the snapshot that was last used."""

    def __init__(
        self, target: Bootstrap, name: str, choice: RowChoice, *, transport: str, reconnect_s: float
    ) -> None:
        check_topic_name(name)
        self.name = name
        self.remote = FeedClient(target, name, reconnect_s=reconnect_s)
        self.blocks = BlockReader(self.remote, transport)
        self.manifests = ManifestLoader(self.remote, self.blocks, choice)
        self._source: Source | None = None
        self._facts: dict[feed.Snapshot, SnapshotFacts] = {}
        """Kept for recent snapshots, because a following stream reads ahead of its state."""
        self._skipped_earlier = Counter[str]()
        """What a following stream has skipped before its current snapshot."""

    def new_hold(
        self,
        name: str | None,
        thread_group: ThreadGroup,
        *,
        follows: bool = False,
        is_handed_over: Callable[[], bool] | None = None,
    ) -> Hold:
        return Hold(
            self.remote,
            name,
            self.blocks.drop_kept,
            thread_group,
            follows=follows,
            is_handed_over=is_handed_over,
            times=self.manifests.choice.times,
        )

    def open(self, hold: Hold) -> Source:
        """Take a hold's named snapshot, or a new one, and return its blocks."""
        snapshot = hold.take(None).snapshot
        self.blocks.choose_transport()
        (source := self.source(snapshot)).require_some(self.name)
        return source

    def source(self, snapshot: feed.Snapshot, *, is_increment: bool = False) -> Source:
        """Return a snapshot's blocks, loading the manifest unless it was the last one used."""
        source = self._source
        if source is None or source.snapshot != snapshot:
            source = self._source = self.manifests.load(snapshot, is_increment=is_increment)
            self._remember(snapshot, source.digest, self._skipped_earlier + source.skipped)
        return source

    def _remember(self, snapshot: feed.Snapshot, digest: int, skipped: Counter[str]) -> None:
        latest = list(self._facts.items())[-_REMEMBERED_SNAPSHOTS:]
        facts = SnapshotFacts(digest, self.manifests.layout, skipped)
        self._facts = dict([*latest, (snapshot, facts)])

    def facts(self, snapshot: feed.Snapshot) -> SnapshotFacts:
        if facts := self._facts.get(snapshot):
            return facts
        source = self.source(snapshot)
        return SnapshotFacts(source.digest, self.manifests.layout, source.skipped)

    def shrink(self, snapshot: feed.Snapshot, rest: feed.Snapshot, *, has_rows: bool) -> None:
        """Note that a following stream goes on with only the `rest` of a snapshot."""
        left = self.manifests.load(rest) if has_rows else None
        skipped = self.facts(snapshot).skipped
        self._skipped_earlier = skipped - left.skipped if left else skipped
        self._remember(rest, left.digest if left else _NO_BLOCKS_DIGEST, skipped)

    def start_over(
        self, snapshot: feed.Snapshot, layout: Layout | None, *, widens: bool = False
    ) -> None:
        """Switch to another snapshot, such as a loaded state's. With no layout, it settles one."""
        self.blocks.drop_kept(idle_s=0)
        self._source, self._skipped_earlier = None, Counter()
        self.manifests.start_over(layout)
        self.source(snapshot, is_increment=widens)

    def require_unexpired(self, snapshot: feed.Snapshot) -> None:
        """Raise `SnapshotUnavailable` if the topic once had rows and the snapshot has none.

        Otherwise a loop of zero steps would look like successful training.
        """
        has_no_blocks = snapshot.starts == snapshot.ends or self.manifests.layout is None
        if has_no_blocks and any(snapshot.starts) and not snapshot.times:
            raise SnapshotUnavailable(
                f"all the rows of topic {self.name!r} have expired or been deleted; write "
                "them again, and keep them with `headrace topic alter --config retention.ms=-1`"
            )
