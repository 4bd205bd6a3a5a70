"""The content-addressed part of the store: which contents it has, and where their files are.

A *blob* is one stored file, identified by its digest and shared by all the contents that have it. A
*place* is a `Location` as the index encodes it.

Invariants: every file of an indexed content has a blob, and the index names exactly one stored copy
of each blob. A file is written before it is indexed, and deleted after it is unindexed.
"""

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
"""The place of the store's own folder. It is not a path, so that the store can be moved."""
_SETTLED_NS = 2 * 10**9
"""How long a file must be unchanged before its digest is cached.

A newer file could change again within the resolution of its timestamps.
"""


class _Collected(Exception):
    """A blob that was not uploaded, because the store had it, has since been removed."""


class BlobStore:
    """The store's contents and blobs, in the index and across its back ends."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.ownership = Ownership(index)

    @property
    def location(self) -> Location:
        """The back end that new files are written to."""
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
        """Return a scanner that caches large files' digests in the index until they change."""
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
        """Return a content's listing. Raises `NotFound`, which describes the content as `what`."""
        if not (listing := self._index.value("SELECT listing FROM contents WHERE id = ?", id)):
            raise _gone(what)
        return msgspec.json.decode(listing, type=Content)

    def copy_of(self, digest: str) -> StoredCopy | None:
        rows = self._index.rows("SELECT location, name FROM blobs WHERE digest = ?", digest)
        return StoredCopy(self.decode(rows[0][0]), rows[0][1]) if rows else None

    def read(self, digest: str) -> Iterator[bytes]:
        """Yield a blob's verified bytes, continuing from its new copy if it is migrated meanwhile.

        A missing or corrupt blob is dropped from the index, and `Damaged` is raised.
        """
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
        """Unindex a damaged blob and every content that includes it.

        Does nothing, and returns False, if the index does not name this copy any more.
        """
        with self._index.transaction():
            if self.copy_of(digest) != copy:
                return False
            having = "SELECT content FROM parts WHERE digest = ?"
            self._index.run(f"DELETE FROM contents WHERE id IN ({having})", digest)
            self._index.run("DELETE FROM blobs WHERE digest = ?", digest)
        return True

    def upload_and_index(
        self, contents: Collection[Content], paths: Mapping[str, Path], record: Callable[[], None]
    ) -> None:
        """Upload the local files that the store lacks, and then `admit` the contents.

        `paths` gives the files by digest. If garbage collection removes a blob between the check
        and the transaction, that blob is uploaded and the transaction is repeated.
        """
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
        """Index contents whose files are uploaded, and call `record` in the same transaction.

        `record` must add a reference to each content, or the next garbage collection deletes it.
        Afterwards the copies that the index does not name are deleted: duplicates of existing
        blobs, or all of them if `record` raises.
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
        """Delete uploads that were not indexed, and move indexed ones to the current back end."""
        # A later collection or migration finishes this.
        with suppress(FlowStoreUnavailable, Damaged):
            spare = []
            for digest, copy in copies.items():
                if self.copy_of(digest) != copy:
                    spare.append(copy)
                elif copy.location != self.location:  # A migration began after it was written.
                    self.move(digest, copy)
            backends.delete(spare)

    def move(self, digest: str, old: StoredCopy) -> bool:
        """Move a blob to the current back end. Return False if it moved or was dropped first."""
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
        """Delete unindexed files, except those that a copy of the store may need (`ownership.py`).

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
