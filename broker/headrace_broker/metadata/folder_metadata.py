"""A data folder's own metadata, in the SQLite file `metadata.db`.

This is not the cluster's metadata store, which is etcd or `cluster.db`. The file always lists the
topics that have partitions in the folder. What else it holds depends on whether the folder belongs
to a cluster, even a cluster of one:

- A member's folder has its `NodeIdentity` (`controller/admission.py`) and a copy of the store's
  durable records (`saved_image.py`).
- Any other folder keeps its users, ACLs, schemas, snapshots and producer ids in the tables here,
  and imports them into the cluster that it founds or joins (`portable.py`).
"""

import base64
import errno
import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from math import inf
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

from headrace_broker.clock import new_id, now_ms
from headrace_broker.errors import StartupError, require_version
from headrace_broker.metadata.stores.row_sum import RowSum

VERSION = 1
_SCHEMA = (
    # The `secret` column is unused.
    """CREATE TABLE cluster (
        id TEXT NOT NULL, next_producer_id INTEGER NOT NULL, secret BLOB NOT NULL)""",
    # A topic without a name is deleted, and its files may not all be gone yet.
    """CREATE TABLE topics (
        id BLOB PRIMARY KEY, name TEXT UNIQUE, partitions INTEGER NOT NULL,
        config TEXT NOT NULL, leader_epoch INTEGER NOT NULL)""",
    # Topic records, which are deleted with their topic. The module that owns a kind defines its
    # keys and values.
    """CREATE TABLE notes (
        topic_id BLOB REFERENCES topics ON DELETE CASCADE, kind TEXT, key TEXT,
        value BLOB NOT NULL, written_ms INTEGER NOT NULL, PRIMARY KEY (kind, topic_id, key))""",
    "CREATE INDEX notes_by_age ON notes (kind, written_ms)",
    # Cluster records, which belong to no topic.
    "CREATE TABLE facts (kind TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (kind, key))",
    "CREATE TABLE checksum (value INTEGER NOT NULL)",
)
_TABLES = ("cluster", "topics", "notes", "facts")
_INTEGER_COLUMNS = """SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND c.type = 'INTEGER'"""
MEMBER, LOSS = ("cluster", "member"), ("cluster", "loss")
"""The kind and key of two cluster records: the folder's `NodeIdentity`, and a flag that records may
have been lost, which stays until the broker has reported the loss to its cluster."""
FORMER_IDS = "former-folder-id"
"""A kind of cluster record, whose keys are this folder's ids in clusters that it has left."""


class LocalTopic(NamedTuple):
    """A row of the `topics` table. `name` is None for a deleted topic whose files may remain."""

    id: UUID
    name: str | None
    partitions: int
    config: Mapping[str, str]
    leader_epoch: int


class KeyedRecord(NamedTuple):
    """A topic record of some kind, with the id of its topic."""

    topic_id: UUID
    key: str
    value: bytes


class FolderMetadata:
    """An open `metadata.db`, which any thread may use.

    The methods block, return once their change is synced, and raise `OSError` if it cannot be.
    """

    def __init__(self, path: Path | None, *, accept_bad_checksum: bool = False) -> None:
        """Open or create the file, or an in-memory database if `path` is None.

        Raises `StartupError`. With `accept_bad_checksum`, a file that fails its checksum is
        accepted and given a new checksum, and `was_altered` is set.
        """
        self._path = path
        self._lock = threading.RLock()
        try:
            if path and not path.exists():
                path.touch(0o600)  # SQLite would let everyone read it.
            self._db = sqlite3.connect(
                path or ":memory:", check_same_thread=False, isolation_level=None
            )
            self._db.execute("PRAGMA synchronous = EXTRA")
            self._db.execute("PRAGMA fullfsync = ON")
            self._db.execute("PRAGMA secure_delete = ON")
            self._db.execute("PRAGMA foreign_keys = ON")
            self._db.execute("PRAGMA temp_store = MEMORY")
            with self.transaction() as db:
                [version] = db.execute("PRAGMA user_version").fetchone()
                require_version(version, VERSION, of=path)
                if version == 0:
                    self._create(db)
                self.was_altered = self._check(
                    db, accept_bad_checksum=accept_bad_checksum or version == 0
                )
                self.cluster_id: str = db.execute("SELECT id FROM cluster").fetchone()[0]
        except (sqlite3.Error, OSError, ValueError, TypeError) as error:
            cause = " ".join(str(getattr(error, "strerror", error)).split())
            raise StartupError(f"cannot open {path} ({cause}); restore a backup") from error

    def _check(self, db: sqlite3.Connection, *, accept_bad_checksum: bool) -> bool:
        """Verify the checksum, and say whether it had to be reset."""
        if (checksum := RowSum(db, _TABLES)).holds():
            return False
        if not accept_bad_checksum:
            raise StartupError(
                f"{self._path} fails its checksum; restore a backup, "
                "or take it as it is by `headrace verify --repair`"
            )
        for table, column in db.execute(_INTEGER_COLUMNS).fetchall():
            odd = f"""SELECT 1 FROM "{table}" WHERE typeof("{column}") NOT IN ('integer', 'null')"""
            if db.execute(odd).fetchone():
                raise ValueError(f"{column} in its {table} is not a number")
        checksum.reset()
        return True

    @staticmethod
    def _create(db: sqlite3.Connection) -> None:
        for statement in _SCHEMA:
            db.execute(statement)
        cluster_id = base64.urlsafe_b64encode(new_id().bytes).decode().rstrip("=")
        db.execute("INSERT INTO cluster VALUES (?, 0, x'')", [cluster_id])
        db.execute(f"PRAGMA user_version = {VERSION}")

    def image(self) -> bytes:
        """Return the whole database, serialised as a SQLite file."""
        with self._lock:
            return self._db.serialize()

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Make the changes in the block atomic. A nested block joins the outer transaction."""
        try:
            with self._lock, ExitStack() as stack:
                if not self._db.in_transaction:
                    stack.enter_context(self._db)
                    self._db.execute("BEGIN IMMEDIATE")
                yield self._db
        except sqlite3.DatabaseError as error:
            is_full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            number = errno.ENOSPC if is_full else errno.EIO
            raise OSError(number, str(error), str(self._path)) from error

    def topics(self) -> list[LocalTopic]:
        with self.transaction() as db:
            rows = db.execute("SELECT * FROM topics").fetchall()
        return [
            LocalTopic(UUID(bytes=id), name, partitions, json.loads(config), leader_epoch)
            for id, name, partitions, config, leader_epoch in rows
        ]

    def partitions(self) -> list[tuple[UUID, int]]:
        live = (topic for topic in self.topics() if topic.name is not None)
        return [(topic.id, index) for topic in live for index in range(topic.partitions)]

    def add_topic(self, topic: LocalTopic) -> None:
        id, name, partitions, config, leader_epoch = topic
        with self.transaction() as db:
            row = [id.bytes, name, partitions, json.dumps(config), leader_epoch]
            db.execute("INSERT INTO topics VALUES (?, ?, ?, ?, ?)", row)

    def mark_deleted(self, topic_id: UUID) -> None:
        with self.transaction() as db:
            db.execute("UPDATE topics SET name = NULL WHERE id = ?", [topic_id.bytes])

    def forget(self, topic_id: UUID) -> None:
        """Delete a topic's row, and its topic records with it."""
        with self.transaction() as db:
            db.execute("DELETE FROM topics WHERE id = ?", [topic_id.bytes])

    def change_topic(self, topic: LocalTopic) -> None:
        with self.transaction() as db:
            row = [topic.name, topic.partitions, json.dumps(topic.config), topic.id.bytes]
            db.execute("UPDATE topics SET name = ?, partitions = ?, config = ? WHERE id = ?", row)

    def raise_leader_epochs(self) -> None:
        """Increment the leader epoch at which each topic begins when a cluster imports it."""
        with self.transaction() as db:
            db.execute("UPDATE topics SET leader_epoch = leader_epoch + 1")

    def record_loss(self) -> None:
        """Flag that records may have been lost, for the broker to report when it next joins."""
        self.change_cluster_records(LOSS[0], {LOSS[1]: b""})

    def replace_contents(self, cluster_id: str, topics: Iterable[LocalTopic]) -> None:
        """Replace the cluster id and the topics. Topics that are left out are marked as deleted."""
        with self.transaction() as db:
            db.execute("UPDATE cluster SET id = ?", [cluster_id])
            db.execute("UPDATE topics SET name = NULL")
            for topic in topics:
                self.forget(topic.id)
                self.add_topic(topic)
        self.cluster_id = cluster_id

    def reserve_producer_ids(self, count: int) -> range:
        with self.transaction() as db:
            [start] = db.execute("SELECT next_producer_id FROM cluster").fetchone()
            db.execute("UPDATE cluster SET next_producer_id = ?", [start + count])
        return range(start, start + count)

    def cluster_records(self, kind: str) -> dict[str, bytes]:
        with self.transaction() as db:
            return dict(db.execute("SELECT key, value FROM facts WHERE kind = ?", [kind]))

    def change_cluster_records(self, kind: str, changes: Mapping[str, bytes | None]) -> None:
        """Write cluster records by key, and delete those whose value is None."""
        with self.transaction() as db:
            for key, value in changes.items():
                db.execute("DELETE FROM facts WHERE kind = ? AND key = ?", [kind, key])
                if value is not None:
                    db.execute("INSERT INTO facts VALUES (?, ?, ?)", [kind, key, value])

    def drop_cluster_records(self, kind: str) -> None:
        with self.transaction() as db:
            db.execute("DELETE FROM facts WHERE kind = ?", [kind])

    def topic_records(self, kind: str, *, max_bytes: float = inf) -> list[KeyedRecord]:
        """Return the newest records of a kind whose values fit in `max_bytes`, newest first."""
        query = "SELECT topic_id, key, value FROM notes WHERE kind = ? ORDER BY written_ms DESC"
        found = []
        with self.transaction() as db, closing(db.execute(query, [kind])) as rows:
            for topic_id, key, value in rows:
                if (max_bytes := max_bytes - len(value)) < 0:
                    break
                found.append(KeyedRecord(UUID(bytes=topic_id), key, value))
        return found

    def add_topic_records(self, kind: str, notes: Iterable[KeyedRecord]) -> None:
        """Add topic records, skipping any that already exist or whose topic is unknown."""
        insert = "INSERT OR IGNORE INTO notes SELECT id, ?, ?, ?, ? FROM topics WHERE id = ?"
        with self.transaction() as db:
            for topic_id, key, value in notes:
                db.execute(insert, [kind, key, value, now_ms(), topic_id.bytes])

    def drop_topic_records(self) -> None:
        with self.transaction() as db:
            db.execute("DELETE FROM notes")
