"""The tables of `cluster.db`, and the operations on them. Each must run inside a transaction.

- `keys` holds the current value, revision and lease of every key.
- `changes` holds recent history, for watches.
- `commits` has a row for every revision, from the oldest that a watch may start after to the
  current one, with the cumulative bytes changed up to it.
- `leases` holds each lease's time to live and last renewal.
- `checksum` covers `keys` (`row_sum.py`). Version 1 of the format lacks only this table.

Leases are timed by the monotonic clock, which a host's processes share and nobody can set. That
clock restarts at a reboot, so a lease whose last renewal appears to be in the future has ended too.
"""

import secrets
import time
from collections.abc import Mapping, Sequence
from sqlite3 import Connection

from headrace_broker.metadata.stores.row_sum import RowSum
from headrace_broker.metadata.stores.store import (
    ABSENT,
    AtLeast,
    Compacted,
    Delete,
    Put,
    StoreEntry,
    StoreListing,
    end_of,
)

VERSION = 2
_ROW_BYTES = 64
_REVISIONS_PER_READ = 1000

_SCHEMA = (
    "CREATE TABLE keys (key BLOB PRIMARY KEY, value BLOB NOT NULL, revision INTEGER NOT NULL,"
    " lease INTEGER NOT NULL)",
    "CREATE INDEX leased_keys ON keys (lease) WHERE lease != 0",
    "CREATE TABLE changes (key BLOB NOT NULL, value BLOB, revision INTEGER NOT NULL)",
    "CREATE INDEX changes_by_revision ON changes (revision)",
    "CREATE TABLE commits (revision INTEGER PRIMARY KEY, total_bytes INTEGER NOT NULL)",
    "CREATE TABLE leases (id INTEGER PRIMARY KEY, ttl_s INTEGER NOT NULL, renewed_s REAL NOT NULL)",
    "INSERT INTO commits VALUES (1, 0)",
)
# Not INSERT OR REPLACE, whose deletion would not run the checksum's trigger.
_PUT = """INSERT INTO keys VALUES (?1, ?2, ?3, ?4)
    ON CONFLICT (key) DO UPDATE SET value = ?2, revision = ?3, lease = ?4"""
_IS_LIVE = "(:now BETWEEN renewed_s AND renewed_s + ttl_s)"

_Change = tuple[bytes, bytes | None]


def version(db: Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def prepare(db: Connection) -> RowSum:
    """Make or upgrade the tables, and have this connection keep their checksum."""
    found = version(db)
    for statement in _SCHEMA if found == 0 else ():
        db.execute(statement)
    if found < VERSION:
        db.execute("CREATE TABLE checksum (value INTEGER NOT NULL)")
        db.execute(f"PRAGMA user_version = {VERSION}")
    checksum = RowSum(db, ["keys"])
    if found < VERSION:
        checksum.reset()
    return checksum


def revision(db: Connection) -> int:
    return int(db.execute("SELECT max(revision) FROM commits").fetchone()[0])


def get(db: Connection, key: str) -> StoreEntry | None:
    row = db.execute("SELECT value, revision FROM keys WHERE key = ?", [key.encode()]).fetchone()
    return StoreEntry(key, *row) if row else None


def listing(db: Connection, prefix: str) -> StoreListing:
    query = "SELECT key, value, revision FROM keys WHERE key >= ? AND key < ? ORDER BY key"
    rows = db.execute(query, _bounds(prefix))
    return StoreListing(
        [StoreEntry(key.decode(), value, at) for key, value, at in rows], revision(db)
    )


def history(db: Connection, prefix: str, after: int) -> tuple[list[StoreEntry], int, bool]:
    """Return a batch of the changes after a revision. Raises `Compacted`.

    Also returns the revision that the batch reaches, and whether that is the current one.
    """
    [oldest], newest = db.execute("SELECT min(revision) FROM commits").fetchone(), revision(db)
    if not oldest <= max(after, 1) <= newest:
        raise Compacted(f"the store's history runs from revision {oldest} to {newest}")
    reached = min(newest, after + _REVISIONS_PER_READ)
    rows = db.execute(
        "SELECT * FROM changes WHERE revision > ? AND revision <= ? AND key >= ? AND key < ?"
        " ORDER BY revision, rowid",
        [after, reached, *_bounds(prefix)],
    )
    return (
        [StoreEntry(key.decode(), value, at) for key, value, at in rows],
        reached,
        reached == newest,
    )


def commit(
    db: Connection, expect: Mapping[str, int], changes: Sequence[Put | Delete]
) -> int | None:
    for key, expected in expect.items():
        row = db.execute("SELECT revision FROM keys WHERE key = ?", [key.encode()]).fetchone()
        found = row[0] if row else ABSENT
        if found < expected if isinstance(expected, AtLeast) else found != expected:
            return None
    leases = {change.lease for change in changes if isinstance(change, Put) and change.lease}
    if not all(_is_live(db, lease) for lease in leases):
        return None
    next_revision = revision(db) + 1
    made: list[_Change] = []
    for change in changes:
        encoded = change.key.encode()
        if isinstance(change, Put):
            row = encoded, change.value, next_revision, change.lease
            db.execute(_PUT, row)
            made.append((encoded, change.value))
        elif change.is_prefix:
            made += _delete(db, "key >= ? AND key < ?", _bounds(change.key))
        else:
            made += _delete(db, "key = ?", [encoded])
    return _record(db, made)


def grant(db: Connection, ttl_s: int) -> int:
    # Lease ids are random. A counter could repeat an id, since a power cut may undo a grant.
    lease = 1 + secrets.randbits(62)
    db.execute("INSERT INTO leases VALUES (?, ?, ?)", [lease, ttl_s, time.monotonic()])
    return lease


def renew(db: Connection, lease: int) -> bool:
    update = f"UPDATE leases SET renewed_s = :now WHERE id = :id AND {_IS_LIVE}"
    return db.execute(update, {"id": lease, "now": time.monotonic()}).rowcount > 0


def revoke(db: Connection, lease: int) -> None:
    db.execute("DELETE FROM leases WHERE id = ?", [lease])
    _record(db, _delete(db, "lease = ? AND lease != 0", [lease]))


def overdue(db: Connection) -> list[int]:
    """Return the ids of the expired leases."""
    rows = db.execute(f"SELECT id FROM leases WHERE NOT {_IS_LIVE}", {"now": time.monotonic()})
    return [lease for [lease] in rows]


def expire(db: Connection, *, everything: bool = False) -> None:
    for lease in (
        [id for [id] in db.execute("SELECT id FROM leases")] if everything else overdue(db)
    ):
        revoke(db, lease)


def _is_live(db: Connection, lease: int) -> bool:
    query = f"SELECT 1 FROM leases WHERE id = :id AND {_IS_LIVE}"
    return db.execute(query, {"id": lease, "now": time.monotonic()}).fetchone() is not None


def _bounds(prefix: str) -> tuple[bytes, bytes]:
    return prefix.encode(), end_of(prefix.encode())


def _delete(db: Connection, where: str, arguments: Sequence[object]) -> list[_Change]:
    query = f"SELECT key, NULL FROM keys WHERE {where} ORDER BY key"
    deleted = db.execute(query, arguments).fetchall()
    db.execute(f"DELETE FROM keys WHERE {where}", arguments)
    return deleted


def _record(db: Connection, made: Sequence[_Change]) -> int:
    """Add any changes to the history under a new revision, and return the current revision."""
    newest = revision(db)
    if not made:
        return newest
    [[total_bytes]] = db.execute("SELECT total_bytes FROM commits WHERE revision = ?", [newest])
    newest += 1
    total_bytes += sum(_ROW_BYTES + len(key) + len(value or b"") for key, value in made)
    db.executemany("INSERT INTO changes VALUES (?, ?, ?)", [(*each, newest) for each in made])
    db.execute("INSERT INTO commits VALUES (?, ?)", [newest, total_bytes])
    return newest


def trim_history(db: Connection, kept_bytes: int) -> None:
    """Delete history beyond the newest `kept_bytes` of changes, keeping only whole commits."""
    [oldest_kept] = db.execute(
        "SELECT revision FROM commits WHERE total_bytes + ? >"
        " (SELECT total_bytes FROM commits ORDER BY revision DESC LIMIT 1)"
        " ORDER BY revision LIMIT 1",
        [kept_bytes],
    ).fetchone()
    db.execute("DELETE FROM changes WHERE revision < ?", [oldest_kept])
    db.execute("DELETE FROM commits WHERE revision < ?", [oldest_kept - 1])
