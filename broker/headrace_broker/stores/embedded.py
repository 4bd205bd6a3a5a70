"""The store of one host's shards: a SQLite file that they share, with no process in charge.

The file is in write-ahead mode, so readers wait for nobody, and a process that is killed leaves
neither a lock nor half a commit. Each process polls it, in a thread that wakes the event loop only
if there is news, and ends the leases that it finds overdue.
"""

import asyncio
import sqlite3
import threading
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from headrace_broker.errors import StartupError, require_version, warn_seldom
from headrace_broker.stores import embedded_tables as tables
from headrace_broker.stores.store import (
    ABSENT,
    Delete,
    Entry,
    Listing,
    Put,
    Unreachable,
    check_commit,
)

T = TypeVar("T")

_TIMEOUT_S = 4
_LOCK_TIMEOUT_S = 3
_LOCK_RETRY_S = 0.001
_POLL_S = 0.02
_POLLS_PER_EXPIRY = 5
_SETTINGS = (
    "fullfsync = ON",
    "secure_delete = ON",
    "temp_store = MEMORY",
    f"journal_size_limit = {8 << 20}",
)


class _Lane:
    """A connection, and the thread that uses it."""

    def __init__(self, path: Path, *, is_synced: bool) -> None:
        self._path = path
        self._is_closed = False
        self._thread = ThreadPoolExecutor(1, "store")
        self.db = sqlite3.connect(path, timeout=0, check_same_thread=False, isolation_level=None)
        self._settings = (*_SETTINGS, f"synchronous = {'FULL' if is_synced else 'NORMAL'}")

    def configure(self) -> None:
        for setting in (*self._settings, "journal_mode = WAL"):
            _when_unlocked(partial(self.db.execute, f"PRAGMA {setting}")).fetchall()

    def transact(self, work: Callable[[sqlite3.Connection], T], *, writes: bool) -> T:
        def attempt() -> T:
            with self.db:
                self.db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work(self.db)

        return _when_unlocked(attempt)

    async def run(self, work: Callable[[sqlite3.Connection], T], *, writes: bool) -> T:
        if self._is_closed:
            raise Unreachable(f"{self._path} has been closed")
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                done = self._thread.submit(self.transact, work, writes=writes)
                return await asyncio.wrap_future(done)
        except sqlite3.DatabaseError as error:
            raise Unreachable(f"cannot use {self._path} ({error})") from error
        except TimeoutError as error:
            raise Unreachable(f"cannot use {self._path} (no answer in time)") from error

    def refuse_more(self) -> None:
        self._is_closed = True

    def close(self) -> None:
        self._thread.shutdown()
        self.db.close()


def _when_unlocked(attempt: Callable[[], T]) -> T:
    # SQLite's own waits grow to 100 ms, so a run of commits would keep a renewal out for long.
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(_LOCK_RETRY_S)


class EmbeddedStore:
    def __init__(self, path: Path) -> None:
        """Raises `StartupError`."""
        self._path = path
        self._watches: set[Callable[[], object]] = set()
        self._closing = threading.Event()
        try:
            self._open()
        except (sqlite3.Error, OSError) as error:
            cause = getattr(error, "strerror", error)
            raise StartupError(
                f"cannot open {path} ({cause}); if it is damaged, remove {path.name}* and start "
                "with --recover"
            ) from error
        self._poller = threading.Thread(target=self._poll, name="store-poll", daemon=True)
        self._poller.start()

    def _open(self) -> None:
        with suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)  # SQLite would let everyone read it.
        with ExitStack() as opened:

            def lane(*, is_synced: bool = True) -> _Lane:
                opened.callback((new := _Lane(self._path, is_synced=is_synced)).close)
                found = new.transact(tables.version, writes=False)
                require_version(found, tables.VERSION, of=self._path)
                new.configure()
                return new

            # Apart, so that no read or renewal queues behind this process's syncs.
            self._reads, self._commits, self._polls = lane(), lane(), lane()
            self._renewals = lane(is_synced=False)
            self._commits.transact(tables.create, writes=True)
            self._commits.transact(tables.expire, writes=True)
            self._lanes = opened.pop_all()

    async def get(self, key: str) -> Entry | None:
        return await self._reads.run(lambda db: tables.get(db, key), writes=False)

    async def first_revision(self, key: str) -> int:
        return entry.revision if (entry := await self.get(key)) else ABSENT

    async def list(self, prefix: str) -> Listing:
        return await self._reads.run(lambda db: tables.listing(db, prefix), writes=False)

    async def commit(
        self, expect: Mapping[str, int], changes: Sequence[Put | Delete]
    ) -> int | None:
        check_commit(expect, changes)
        work = partial(tables.commit, expect=dict(expect), changes=tuple(changes))
        revision = await self._commits.run(work, writes=True)
        self._wake_watches()
        return revision

    async def watch(self, prefix: str, *, after: int) -> AsyncGenerator[Sequence[Entry], None]:
        news = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, news.set)
        self._watches.add(wake)
        try:
            while True:
                news.clear()
                work = partial(tables.history, prefix=prefix, after=after)
                changes, reached = await self._reads.run(work, writes=False)
                if changes:
                    yield changes
                if reached == after:
                    await news.wait()
                after = reached
        finally:
            self._watches.remove(wake)

    async def grant(self, ttl_s: int) -> int:
        return await self._renewals.run(lambda db: tables.grant(db, ttl_s), writes=True)

    async def renew(self, lease: int) -> bool:
        return await self._renewals.run(lambda db: tables.renew(db, lease), writes=True)

    async def revoke(self, lease: int) -> None:
        await self._commits.run(lambda db: tables.revoke(db, lease), writes=True)
        self._wake_watches()

    async def close(self) -> None:
        self._closing.set()
        for lane in (self._reads, self._commits, self._renewals):
            lane.refuse_more()
        self._wake_watches()
        await asyncio.to_thread(self._poller.join)
        await asyncio.to_thread(self._lanes.close)

    def _wake_watches(self) -> None:
        for wake in self._watches.copy():
            with suppress(RuntimeError):  # Its loop has closed.
                wake()

    def _poll(self) -> None:
        seen = polls = 0
        while not self._closing.wait(_POLL_S):
            polls += 1
            try:
                if polls % _POLLS_PER_EXPIRY == 0 and self._peek(tables.overdue):
                    self._polls.transact(tables.expire, writes=True)
                if self._watches and seen != (seen := self._peek(tables.revision)):
                    self._wake_watches()
            except sqlite3.DatabaseError as error:
                warn_seldom(f"cannot use {self._path} ({error})")
                self._wake_watches()  # Each reads for itself, and raises if it cannot.

    def _peek(self, query: Callable[[sqlite3.Connection], T]) -> T:
        return _when_unlocked(partial(query, self._polls.db))
