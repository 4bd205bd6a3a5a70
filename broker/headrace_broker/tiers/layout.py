"""The names of the files and folders within a broker's data folder."""

from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

from headrace_broker.clock import new_id
from headrace_broker.tiers.block import ChannelId

SEGMENT_SUFFIX = ".log"
DRAFT_SUFFIX = ".draft"


class FolderLayout:
    """The paths within one data folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.lock = root / "lock"
        self.metadata = root / "metadata.db"
        self.run = root / "run.json"
        self.reserve = root / "reserve"
        self.backup = root / "backup"
        self.removed = root / "removed"
        self.uploads = root / "uploads"
        self.owner_tokens = root / "owner"
        self.journal = root / "journal"
        self.partitions = root / "partitions"
        self.store = root / "cluster.db"

    def store_files(self) -> list[Path]:
        """Return `cluster.db` and SQLite's companion files, if they exist, with the store last."""
        return sorted(self.root.glob(f"{self.store.name}*"), reverse=True)

    def shard(self, number: int) -> "FolderLayout":
        return FolderLayout(self.root / "shards" / str(number)) if number else self

    def shards(self) -> list["FolderLayout"]:
        """Return the layout of every shard in order. Shard 0 is this folder itself."""
        others = (each for each in self.root.glob("shards/*") if each.name.isdecimal())
        return [self, *map(FolderLayout, sorted(others, key=lambda each: int(each.name)))]

    def new_removed(self) -> Path:
        """Return a fresh path under `removed/`, for saving files about to be changed or deleted."""
        return self.removed / datetime.now(UTC).strftime("%Y%m%dT%H%M%S-%f")

    def partition(self, topic_id: UUID, index: int) -> Path:
        # By id, not by name: a topic that is deleted and made again shares nothing with its past.
        return self.partitions / f"{topic_id.hex}-{index}"

    def segment(self, channel: ChannelId) -> Path:
        folder = self.partition(channel.topic_id, channel.partition)
        return folder / f"{channel.base_offset:020d}{SEGMENT_SUFFIX}"


def draft_path(segment: Path) -> Path:
    """Return a temporary path beside a segment file, for a replacement or a download."""
    # The name is unique, since a killed broker's cleaner process may still be writing its draft.
    return segment.with_name(f"{segment.stem}.{new_id().hex}{DRAFT_SUFFIX}")
