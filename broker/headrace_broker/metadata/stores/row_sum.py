"""A checksum for a SQLite file, which has none of its own: the sum of every row's CRC-32C.

Triggers update the sum within each transaction, so a change costs only the rows that it touches.
The triggers are temporary and belong to the connection. So the file stays plain SQLite, and a
manual edit shows up as damage.
"""

import sqlite3
from collections.abc import Sequence

from headrace.checksum import crc32c

_TERMS = {"INSERT": "+ {new}", "DELETE": "- {old}", "UPDATE": "+ {new} - {old}"}


class RowSum:
    """The checksum of a database's schema and of some of its tables, kept by one connection."""

    def __init__(self, db: sqlite3.Connection, tables: Sequence[str]) -> None:
        """The file must have the table `checksum`, with one row and the one column `value`."""
        self._db = db
        db.create_function("crc32c", 1, crc32c, deterministic=True)
        self._tables = tables
        for table in self._tables:
            crcs = {row: self._crc(table, row) for row in ("new", "old")}
            for event, terms in _TERMS.items():
                db.execute(
                    f"CREATE TEMP TRIGGER {table}_{event} AFTER {event} ON {table} "
                    f"BEGIN UPDATE checksum SET value = value {terms.format(**crcs)}; END"
                )

    def holds(self) -> bool:
        """Say whether the stored checksum matches the contents.

        Raises `ValueError` if SQLite finds the file's pages or indexes damaged.
        """
        if (fault := self._db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise ValueError(fault)
        return self._db.execute("SELECT value FROM checksum").fetchall() == [(self._total(),)]

    def reset(self) -> None:
        """Store the checksum of the current contents."""
        self._db.execute("DELETE FROM checksum")
        self._db.execute("INSERT INTO checksum VALUES (?)", [self._total()])

    def _total(self) -> int:
        schema = "SELECT CAST(sql AS BLOB) FROM sqlite_master WHERE sql NOT NULL"
        total = sum(crc32c(text) for [text] in self._db.execute(schema))
        for table in self._tables:
            rows = self._db.execute(f"SELECT {self._crc(table, table)} FROM {table}")
            total += sum(crc for [crc] in rows)
        return total

    def _crc(self, table: str, row: str) -> str:
        columns = (
            f"{row}.{name}" for _, name, *_ in self._db.execute(f"PRAGMA table_info({table})")
        )
        text = " || ".join(f"typeof({each}) || hex({each})" for each in columns)
        return f"crc32c(CAST({text} AS BLOB))"
