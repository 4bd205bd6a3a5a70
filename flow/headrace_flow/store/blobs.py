"""The contents that a store has, and where each of their files lies."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from headrace_flow.contents import CHUNK_BYTES, Content, Scanner, digest_of, verified
from headrace_flow.errors import Damaged, FlowStoreUnavailable, NotFound
from headrace_flow.store import backends
from headrace_flow.store.backends import Location, StoredCopy
from headrace_flow.store.index import Index, encoded
from headrace_flow.store.ownership import Ownership, kept_by_copies

OWN = ""
"""How the index names the store's own folder, so that the store can be moved."""
_SETTLED_NS = 2 * 10**9
"""A file that changed more recently could change again and keep its times."""


class _Collected(Exception):
    """A file that the store had has gone since."""


class BlobStore:
    def __init__(self, index: Index) -> None:
        self._index = index
        self.ownership = Ownership(index)

    @property
    def location(self) -> Location:
        """Where new files go."""
        return self.decode(self._index.get("location") or OWN)

    def decode(self, text: str) -> Location:
        own = Location(str(self._index.own_contents))
        return own if text == OWN else msgspec.json.decode(text, type=Location)

    def encode(self, location: Location) -> str:
        return OWN if location == self.decode(OWN) else encoded(location)

    def holdings(self) -> dict[str, tuple[int, int]]:
        """Return how many files and bytes each back end has."""
        query = "SELECT location, count(*), sum(size_bytes) FROM blobs GROUP BY location"
        found = {self.decode(place).url: (n, size) for place, n, size in self._index.rows(query)}
        return {self.location.url: (0, 0)} | found

    def scanner(self) -> Scanner:
        """Return one that does not read a file again until it has changed."""
        return Scanner(self._digest)

    def _digest(self, path: Path) -> str:
        facts, name = path.stat(), os.fsencode(path)
        stamp = f"{facts.st_ino} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
        is_settled = time.time_ns() - facts.st_ctime_ns > _SETTLED_NS
        query = "SELECT digest FROM digests WHERE path = ? AND stamp = ?"
        if not (digest := self._index.value(query, name, stamp)):
            digest = digest_of(path)
            if is_settled and facts.st_size > CHUNK_BYTES:
                self._index.run("REPLACE INTO digests VALUES (?, ?, ?)", name, stamp, digest)
        return str(digest)

    def has(self, id: str) -> bool:
        return bool(self._index.value("SELECT 1 FROM contents WHERE id = ?", id))

    def require(self, id: str, what: str) -> None:
        if not self.has(id):
            raise _gone(what)

    def content(self, id: str, what: str) -> Content:
        """Raises `NotFound`."""
        if not (listing := self._index.value("SELECT listing FROM contents WHERE id = ?", id)):
            raise _gone(what)
        return msgspec.json.decode(listing, type=Content)

    def copy_of(self, digest: str) -> StoredCopy | None:
        rows = self._index.rows("SELECT location, name FROM blobs WHERE digest = ?", digest)
        return StoredCopy(self.decode(rows[0][0]), rows[0][1]) if rows else None

    def read(self, digest: str) -> Iterator[bytes]:
        """It follows a file that is being migrated. Raises `Damaged`, having forgotten the file."""
        return verified(self._follow(digest), digest, Damaged(digest, "is damaged"))

    def _follow(self, digest: str) -> Iterator[bytes]:
        sent_bytes = 0
        while copy := self.copy_of(digest):
            try:
                position = 0
                for chunk in backends.read(copy):
                    if (position := position + len(chunk)) > sent_bytes:
                        yield chunk[sent_bytes - position :]
                        sent_bytes = position
                return
            except Damaged as error:
                if self.forget(digest, copy):
                    error.add_note("the store has forgotten it, so the next run makes it again")
                    raise
        raise Damaged(digest, "is no longer in the store")

    def forget(self, digest: str, copy: StoredCopy) -> bool:
        """Drop every content that has this copy in it, unless another has taken its place."""
        with self._index.transaction():
            if self.copy_of(digest) != copy:
                return False
            having = "SELECT content FROM parts WHERE digest = ?"
            self._index.run(f"DELETE FROM contents WHERE id IN ({having})", digest)
            self._index.run("DELETE FROM blobs WHERE digest = ?", digest)
        return True

    def bring_in(
        self, contents: Collection[Content], paths: Mapping[str, Path], record: Callable[[], None]
    ) -> None:
        """As `admit`, for files on this host. Only those that the store lacks are copied."""
        copies: dict[str, StoredCopy] = {}
        while True:
            for file in (f for each in contents if not self.has(each.id) for f in each.files):
                if file.digest not in copies and not self.copy_of(file.digest):
                    copies[file.digest] = backends.upload(
                        self.location,
                        file.digest,
                        paths[file.digest],
                        writer=self.ownership.writer(),
                    )
            with suppress(_Collected):
                return self.admit(contents, copies, record)

    def admit(
        self,
        contents: Iterable[Content],
        copies: Mapping[str, StoredCopy],
        record: Callable[[], None],
    ) -> None:
        """Index contents in one transaction with `record`, which must give each a reason to stay.

        The copies that are not needed are deleted, which is all of them if `record` raises.
        """
        try:
            with self._index.transaction():
                for content in contents:
                    self._add(content, copies)
                record()
        except _Collected:
            raise
        except Exception:
            self._tidy(copies)
            raise
        self._tidy(copies)

    def _add(self, content: Content, copies: Mapping[str, StoredCopy]) -> None:
        run, id = self._index.run, content.id
        if not run("INSERT OR IGNORE INTO contents VALUES (?, ?)", id, encoded(content)):
            return
        for file in content.files:
            if not self.copy_of(file.digest):
                if not (copy := copies.get(file.digest)):
                    raise _Collected
                place = (self.encode(copy.location), copy.name)
                run("INSERT INTO blobs VALUES (?, ?, ?, ?)", file.digest, file.size_bytes, *place)
            run("INSERT OR IGNORE INTO parts VALUES (?, ?)", id, file.digest)

    def _tidy(self, copies: Mapping[str, StoredCopy]) -> None:
        with suppress(FlowStoreUnavailable, Damaged):  # A collection or a migration will do it.
            spare = []
            for digest, copy in copies.items():
                if self.copy_of(digest) != copy:
                    spare.append(copy)
                elif copy.location != self.location:  # A migration began after it was written.
                    self.move(digest, copy)
            backends.delete(spare)

    def move(self, digest: str, old: StoredCopy) -> bool:
        """Bring a file to where new ones go. Say no if someone else has moved or dropped it."""
        size_bytes = self._index.value("SELECT size_bytes FROM blobs WHERE digest = ?", digest) or 0
        writer, chunks = self.ownership.writer(), backends.read(old)
        new = backends.write(self.location, digest, chunks, writer=writer, size_bytes=size_bytes)
        change = "UPDATE blobs SET location = ?, name = ? WHERE digest = ? AND name = ?"
        won = self._index.run(change, self.encode(new.location), new.name, digest, old.name)
        if won:
            self.release(self.encode(old.location), [old.name])
        else:
            backends.delete([new])
        return bool(won)

    def release(self, place: str, names: list[str]) -> list[str]:
        """Delete files that the index has let go of, unless a copy of the store may need them.

        Returns the names that were deleted.
        """
        location = self.decode(place)
        if names and place != OWN:
            if self.ownership.is_borrowed(place):
                return []
            keep_lists = kept_by_copies(location)
            names = [name for name in names if not any(name in kept for kept in keep_lists)]
        backends.delete(StoredCopy(location, name) for name in names)
        return names


def _gone(what: str) -> NotFound:
    return NotFound(f"the store no longer has {what}; it expired, or was damaged")
