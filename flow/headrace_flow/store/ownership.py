"""Which files of a migrated back end a store may delete, given that its folder can be copied.

A store writes under a prefix that ends in its id. A copy of its folder starts with the same id, and
with an index that names the same files, so each would delete what only the other still needs.

A store therefore *forks* as soon as it learns that it is one of several: it takes a new id, and so
a new prefix. The old prefixes become *borrowed*. It reads from them, deletes nothing there, and
leaves a *keep list* in each, which names the files that it needs. Whoever owns a prefix deletes no
file on a keep list. There are two ways to learn of a copy:

- The folder's inode is not the one in the index. That is a copy made by `cp`, `rsync` or `tar`, and
  the original remains the owner.
- The prefix has a file from a writer that this index never registered. That is a volume snapshot,
  which keeps inodes, or a copy made before stores recorded theirs.

A store cannot tell whether another copy still exists. `reclaim` is the user saying that none does.
"""

from collections.abc import Iterable, Set
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from headrace_flow.contents import CHUNK_BYTES, fingerprint
from headrace_flow.errors import FlowStoreUnavailable
from headrace_flow.store.backends import (
    S3,
    Location,
    backend_at,
    is_stored_name,
    make_folder,
    writer_of,
)
from headrace_flow.store.index import Index, encoded

_KEEP_LISTS = "kept"
_NO_FILES = fingerprint([])
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS writers (id TEXT PRIMARY KEY)",
    # `listed` is the fingerprint of the keep list there, or null until one is written.
    "CREATE TABLE IF NOT EXISTS borrowed (location TEXT PRIMARY KEY, listed TEXT)",
)


class Ownership:
    """The record of which prefixes a store owns and which it borrows.

    A `place` is a location as the index encodes it. Every method raises `FlowStoreUnavailable`.
    """

    def __init__(self, index: Index) -> None:
        self._index = index

    def fork_if_copied(self) -> None:
        """Fork if the folder is a copy, and write any pending keep lists. Call this on opening."""
        index = self._index
        if index.get("identity") != (identity := index.identity()):
            with index.transaction():
                if (recorded := index.get("identity")) is None:
                    self._start_records()
                elif recorded != identity:
                    self._fork()
                index.set("identity", identity)
        for (place,) in index.rows("SELECT location FROM borrowed WHERE listed IS NULL"):
            with suppress(FlowStoreUnavailable):  # Reading the records must not need the back end.
                self._write_keep_list(place)

    def fork_if_shared(self, names: Iterable[str]) -> bool:
        """Fork, and return True, if another copy wrote any of these files in an owned prefix."""
        writers = {writer_of(name) for name in names if is_stored_name(name)}
        if writers <= {id for (id,) in self._index.rows("SELECT id FROM writers")}:
            return False
        with self._index.transaction():
            self._fork()
        self.update_keep_lists()
        return True

    def writer(self) -> str:
        """Register and return the id under which this process may write files.

        Call this outside any transaction, so that the id is committed before a file carries it.
        """
        self._register([id := self._index.holder.id])
        return id

    def is_borrowed(self, place: str) -> bool:
        return bool(self._index.value("SELECT 1 FROM borrowed WHERE location = ?", place))

    def borrowed_urls(self) -> list[str]:
        """Return the borrowed prefixes in which this store still has files."""
        query = "SELECT location FROM borrowed WHERE listed IS NOT ?"
        return [_decode(place).url for (place,) in self._index.rows(query, _NO_FILES)]

    def update_keep_lists(self) -> None:
        for (place,) in self._index.rows("SELECT location FROM borrowed"):
            self._write_keep_list(place)

    def reclaim(self) -> None:
        """Take ownership of every prefix that this store has used, and delete the keep lists."""
        index = self._index
        query = "SELECT location, NULL FROM locations UNION SELECT location, listed FROM borrowed"
        for place, listed in index.rows(query):
            backend = backend_at(_decode(place))
            try:
                names = backend.sizes()
            except FlowStoreUnavailable:
                if listed == _NO_FILES:  # This back end is unused, and may have been shut down.
                    continue
                raise
            backend.delete([name for name in names if name.startswith(f"{_KEEP_LISTS}/")])
            with index.transaction():
                self._register(writer_of(name) for name in names if is_stored_name(name))
                index.run("DELETE FROM borrowed WHERE location = ?", place)
                index.run("INSERT OR IGNORE INTO locations VALUES (?)", place)

    def _start_records(self) -> None:
        """Create this module's tables, and register the writers that the index already knows."""
        index = self._index
        for statement in _SCHEMA:
            index.run(statement)
        self._register(writer_of(name) for (name,) in index.rows("SELECT name FROM blobs"))
        self._register(holder for (holder,) in index.rows("SELECT holder FROM runs"))
        self._register(index.live_holders())

    def _register(self, writers: Iterable[str]) -> None:
        for id in set(writers):
            self._index.run("INSERT OR IGNORE INTO writers VALUES (?)", id)

    def _fork(self) -> None:
        index = self._index
        index.set("id", id := uuid4().hex)
        index.run("UPDATE borrowed SET listed = NULL WHERE listed != ?", _NO_FILES)
        index.run("REPLACE INTO borrowed SELECT location, NULL FROM locations")
        index.run("DELETE FROM locations")
        if place := index.get("location"):
            old = _decode(place)
            place = encoded(replace(old, url=f"{old.url.rpartition('/')[0]}/{id}"))
            index.set("location", place)
            index.run("INSERT INTO locations VALUES (?)", place)

    def _write_keep_list(self, place: str) -> None:
        index, location = self._index, _decode(place)
        rows = index.rows("SELECT name FROM blobs WHERE location = ? ORDER BY name", place)
        names = [name for (name,) in rows]
        listed = index.value("SELECT listed FROM borrowed WHERE location = ?", place)
        if listed == fingerprint(names):
            return
        backend, ours = backend_at(location), f"{_KEEP_LISTS}/{index.get('id')}."
        # List the old keep lists before writing the new one. Then, if two processes do this at
        # once, they cannot both delete the other's new list.
        earlier = [name for name in backend.sizes(_KEEP_LISTS) if name.startswith(ours)]
        self._make_own_folder(beside=location)
        if data := "\n".join(names).encode():
            chunks = (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))
            backend.put(ours + uuid4().hex, chunks, len(data))
        backend.delete(earlier)
        index.run("UPDATE borrowed SET listed = ? WHERE location = ?", fingerprint(names), place)

    def _make_own_folder(self, *, beside: Location) -> None:
        """Create the store's new folder after a fork, if it is next to a borrowed one.

        Call this only after reading `beside`, which proves that its volume is mounted.
        """
        if not beside.url.startswith(S3) and (place := self._index.get("location")):
            own = Path(_decode(place).url)
            if own.parent == Path(beside.url).parent:
                make_folder(own)


def kept_by_copies(location: Location) -> list[Set[str]]:
    """Return the keep lists in a prefix. Raises `FlowStoreUnavailable`."""
    while True:
        with suppress(FileNotFoundError):  # A copy has just replaced its list.
            names = backend_at(location).sizes(_KEEP_LISTS).items()
            return [_read_keep_list(location, *each) for each in names]


@lru_cache(maxsize=16)
def _read_keep_list(location: Location, name: str, size_bytes: int) -> Set[str]:
    """The size is part of the cache's key, because a list in a folder may be half written."""
    return frozenset(b"".join(backend_at(location).get(name)).decode(errors="replace").split())


def _decode(place: str) -> Location:
    return msgspec.json.decode(place, type=Location)
