"""The metadata store: the few facts that are not in any partition, in SQLite.

Its methods block, return once their change is synced, and raise `OSError` if it cannot be.
"""

import base64
import errno
import json
import secrets
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from uuid import UUID, uuid4

from headrace_broker.cluster.row_sum import RowSum
from headrace_broker.errors import StartupError, require_version

VERSION = 1
_SCHEMA = (
    """CREATE TABLE cluster (
        id TEXT NOT NULL, next_producer_id INTEGER NOT NULL, secret BLOB NOT NULL)""",
    # A topic without a name is deleted, and its files may not all be gone yet.
    """CREATE TABLE topics (
        id BLOB PRIMARY KEY, name TEXT UNIQUE, partitions INTEGER NOT NULL,
        config TEXT NOT NULL, leader_epoch INTEGER NOT NULL)""",
    # Records that belong to a topic and go with it. Each kind's owner gives them their meaning.
    """CREATE TABLE notes (
        topic_id BLOB REFERENCES topics ON DELETE CASCADE, kind TEXT, key TEXT,
        value BLOB NOT NULL, written_ms INTEGER NOT NULL, PRIMARY KEY (kind, topic_id, key))""",
    "CREATE INDEX notes_by_age ON notes (kind, written_ms)",
    # Records that belong to no topic.
    "CREATE TABLE facts (kind TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (kind, key))",
    "CREATE TABLE checksum (value INTEGER NOT NULL)",
)

_INTEGER_COLUMNS = """SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND c.type = 'INTEGER'"""
MEMBER, LOSS = ("cluster", "member"), ("cluster", "loss")
"""Facts, by kind and key: this folder's place in a cluster, and a loss that is yet to be told."""
_NOTE = "WHERE kind = ? AND topic_id = ? AND key = ?"


class TopicRecord(NamedTuple):
    id: UUID
    name: str | None
    partitions: int
    config: Mapping[str, str]
    leader_epoch: int


class MetadataStore:
    def __init__(self, path: Path, *, as_it_is: bool = False) -> None:
        """With `as_it_is`, rows that fail their checksum are taken, and given a new one."""
        self._path = path
        self._lock = threading.Lock()
        try:
            if not path.exists():
                path.touch(0o600)  # SQLite would let everyone read it.
            self._db = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
            self._db.execute("PRAGMA synchronous = EXTRA")
            self._db.execute("PRAGMA fullfsync = ON")
            self._db.execute("PRAGMA secure_delete = ON")
            self._db.execute("PRAGMA foreign_keys = ON")
            self._db.execute("PRAGMA temp_store = MEMORY")
            with self._transaction() as db:
                [version] = db.execute("PRAGMA user_version").fetchone()
                require_version(version, VERSION, of=path)
                if version == 0:
                    self._create(db)
                self.was_altered = self._check(db, as_it_is=as_it_is or version == 0)
                self.cluster_id: str = db.execute("SELECT id FROM cluster").fetchone()[0]
        except (sqlite3.Error, OSError, ValueError, TypeError) as error:
            cause = " ".join(str(getattr(error, "strerror", error)).split())
            raise StartupError(f"cannot open {path} ({cause}); restore a backup") from error

    def _check(self, db: sqlite3.Connection, *, as_it_is: bool) -> bool:
        if (fault := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise ValueError(fault)
        if (checksum := RowSum(db)).holds():
            return False
        if not as_it_is:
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
        cluster_id = base64.urlsafe_b64encode(uuid4().bytes).decode().rstrip("=")
        db.execute("INSERT INTO cluster VALUES (?, 0, ?)", [cluster_id, secrets.token_bytes()])
        db.execute(f"PRAGMA user_version = {VERSION}")

    def image(self) -> bytes:
        """Return the whole store, as its file would be."""
        with self._lock:
            return self._db.serialize()

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield self._db
        except sqlite3.DatabaseError as error:
            is_full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            number = errno.ENOSPC if is_full else errno.EIO
            raise OSError(number, str(error), str(self._path)) from error

    def topics(self) -> list[TopicRecord]:
        with self._transaction() as db:
            rows = db.execute("SELECT * FROM topics").fetchall()
        return [
            TopicRecord(UUID(bytes=id), name, partitions, json.loads(config), leader_epoch)
            for id, name, partitions, config, leader_epoch in rows
        ]

    def partitions(self) -> list[tuple[UUID, int]]:
        live = (topic for topic in self.topics() if topic.name is not None)
        return [(topic.id, index) for topic in live for index in range(topic.partitions)]

    def add_topic(self, topic: TopicRecord) -> None:
        id, name, partitions, config, leader_epoch = topic
        with self._transaction() as db:
            row = [id.bytes, name, partitions, json.dumps(config), leader_epoch]
            db.execute("INSERT INTO topics VALUES (?, ?, ?, ?, ?)", row)

    def mark_deleted(self, topic_id: UUID) -> None:
        with self._transaction() as db:
            db.execute("UPDATE topics SET name = NULL WHERE id = ?", [topic_id.bytes])

    def forget(self, topic_id: UUID) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM topics WHERE id = ?", [topic_id.bytes])

    def change_topic(self, topic: TopicRecord) -> None:
        with self._transaction() as db:
            row = [topic.name, topic.partitions, json.dumps(topic.config), topic.id.bytes]
            db.execute("UPDATE topics SET name = ?, partitions = ?, config = ? WHERE id = ?", row)

    def raise_leader_epochs(self) -> None:
        """Note that records may have been lost, and that their offsets may be used again."""
        with self._transaction() as db:
            db.execute("UPDATE topics SET leader_epoch = leader_epoch + 1")
            insert = "INSERT OR IGNORE INTO facts SELECT ?, ?, x'' FROM facts"
            db.execute(f"{insert} WHERE kind = ? AND key = ?", [*LOSS, *MEMBER])

    def reserve_producer_ids(self, count: int) -> range:
        with self._transaction() as db:
            [start] = db.execute("SELECT next_producer_id FROM cluster").fetchone()
            db.execute("UPDATE cluster SET next_producer_id = ?", [start + count])
        return range(start, start + count)

    def secret(self) -> bytes:
        with self._transaction() as db:
            return bytes(db.execute("SELECT secret FROM cluster").fetchone()[0])

    def facts(self, kind: str) -> dict[str, bytes]:
        with self._transaction() as db:
            return dict(db.execute("SELECT key, value FROM facts WHERE kind = ?", [kind]))

    def change_facts(self, kind: str, changes: Mapping[str, bytes | None]) -> None:
        """Write facts by key, or remove those that are None."""
        with self._transaction() as db:
            for key, value in changes.items():
                db.execute("DELETE FROM facts WHERE kind = ? AND key = ?", [kind, key])
                if value is not None:
                    db.execute("INSERT INTO facts VALUES (?, ?, ?)", [kind, key, value])

    def notes(self, kind: str) -> list[tuple[UUID, str, bytes]]:
        with self._transaction() as db:
            rows = db.execute("SELECT topic_id, key, value FROM notes WHERE kind = ?", [kind])
            return [(UUID(bytes=topic_id), key, value) for topic_id, key, value in rows]

    def note(self, kind: str, topic_id: UUID, key: str) -> bytes | None:
        with self._transaction() as db:
            row = db.execute(
                f"SELECT value FROM notes {_NOTE}", [kind, topic_id.bytes, key]
            ).fetchone()
        return row[0] if row else None

    def change_notes(
        self, kind: str, changes: Mapping[tuple[UUID, str], bytes | None], now_ms: int
    ) -> None:
        """Write notes by topic and key, or remove those that are None."""
        with self._transaction() as db:
            for (topic_id, key), value in changes.items():
                db.execute(f"DELETE FROM notes {_NOTE}", [kind, topic_id.bytes, key])
                if value is not None:
                    insert = "INSERT INTO notes SELECT id, ?, ?, ?, ? FROM topics WHERE id = ?"
                    db.execute(insert, [kind, key, value, now_ms, topic_id.bytes])

    def drop_notes(self, kind: str, *, before_ms: int) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM notes WHERE kind = ? AND written_ms < ?", [kind, before_ms])
