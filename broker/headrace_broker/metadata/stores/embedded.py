"""The metadata store of a single broker or of one host's shards: the SQLite file `cluster.db`.

A single broker has the file to itself (`EmbeddedStore`). It makes every commit, so it never polls,
and its lease lasts as long as its process.

Shards share the file with no process in charge (`SharedEmbeddedStore`). The file is in SQLite's
WAL mode, so readers never block, and a killed process leaves neither a lock nor half a commit. Each
shard polls for the others' commits, and revokes any expired lease that it finds.
"""

import asyncio
import sqlite3
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from headrace.units import KIB, MIB
from headrace_broker.errors import Code, StartupError, require_version, warn_seldom
from headrace_broker.metadata.stores import embedded_tables as tables
from headrace_broker.metadata.stores.row_sum import RowSum
from headrace_broker.metadata.stores.store import (
    ABSENT,
    Delete,
    Put,
    StoreEntry,
    StoreListing,
    StoreUnavailable,
    check_commit,
)
from headrace_broker.tiers.threads import Offload

T = TypeVar("T")
Query = Callable[[sqlite3.Connection], T]

_TIMEOUT_S = 4
_LOCK_TIMEOUT_S = 3
_LOCK_RETRY_S = 0.001
_POLL_S = 0.02
_POLLS_PER_EXPIRY = 5
_ENDLESS_S = 2**40
_PRAGMAS = (
    "fullfsync = ON",
    "secure_delete = ON",
    "temp_store = MEMORY",
    # Keep SQLite's write-ahead log well below the broker's disk reserve, which is the only space
    # that it can grow into on a full disk.
    "wal_autocheckpoint = 128",
    f"journal_size_limit = {MIB}",
    "journal_mode = WAL",
)


class Database(Protocol):
    """A connection to the store's tables. The methods raise `sqlite3.DatabaseError`."""

    path: Path

    def transact(self, query: Query[T], *, writes: bool) -> T:
        """Run a query in a transaction. Blocks, and any thread may call it."""

    async def offload(self, work: Callable[[], T]) -> T:
        """Run blocking work in this connection's thread."""

    def close(self) -> None: ...


class _FileDatabase:
    """A `Database` on a SQLite file, with a thread of its own."""

    def __init__(self, path: Path, *, is_synced: bool = True) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "store")
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)  # SQLite would let everyone read it.
        self._db = sqlite3.connect(path, timeout=0, check_same_thread=False, isolation_level=None)
        try:
            require_version(self.transact(tables.version, writes=False), tables.VERSION, of=path)
            for pragma in (f"synchronous = {'FULL' if is_synced else 'NORMAL'}", *_PRAGMAS):
                _when_unlocked(partial(self._db.execute, f"PRAGMA {pragma}")).fetchall()
            self.checksum: RowSum = self.transact(tables.prepare, writes=True)
        except BaseException:
            self._db.close()
            raise

    def transact(self, query: Query[T], *, writes: bool) -> T:
        def attempt() -> T:
            with self._lock, self._db:
                self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                return query(self._db)

        return _when_unlocked(attempt)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def close(self) -> None:
        self._thread.shutdown()
        with self._lock:
            self._db.close()


def _when_unlocked(attempt: Callable[[], T]) -> T:
    """Call `attempt`, retrying for up to `_LOCK_TIMEOUT_S` while the database is locked."""
    # SQLite's own busy handler backs off to 100 ms, so a burst of commits could starve a lease
    # renewal.
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(_LOCK_RETRY_S)


class StoreDamaged(StartupError):
    """`cluster.db` is corrupt, or fails its checksum."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"{path} is damaged ({cause}); run `headrace verify --repair`, or remove {path.name}* "
            "and start with --recover"
        )
        self.cause = cause


@contextmanager
def _opening(path: Path) -> Iterator[ExitStack]:
    """Yield a stack that is unwound if opening fails. Raises `StartupError`."""
    try:
        with ExitStack() as stack:
            yield stack
            stack.pop_all()
    except (sqlite3.OperationalError, OSError) as error:
        if (
            getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR
        ):  # A missing table, say.
            raise StoreDamaged(path, error) from error
        cause = getattr(error, "strerror", error)
        raise StartupError(f"cannot open {path} ({cause}); check that disk") from error
    except (sqlite3.DatabaseError, ValueError) as error:
        raise StoreDamaged(path, " ".join(str(error).split())) from error


def open_database(path: Path) -> Database:
    """Open the file, make or upgrade its tables, and check them. Raises `StartupError`."""
    with _opening(path) as stack:
        stack.callback((database := _FileDatabase(path)).close)
        if not database.transact(lambda _: database.checksum.holds(), writes=False):
            raise ValueError("it fails its checksum")
    return database


class EmbeddedStore:
    """A `MetadataStore` on a SQLite file that only this process uses."""

    is_shared = False
    history_bytes = 256 * KIB
    """How many bytes of changes are kept for watches. An older watch gets `Compacted`."""

    def __init__(self, database: Database) -> None:
        self.with_reserve: Offload | None = None
        """Releases the disk reserve and runs a change again, after it failed on a full disk."""
        self._reads = self._commits = self._renewals = database
        self._timeout_s: float | None = None
        self._watches: set[Callable[[], object]] = set()
        self._is_closed = False

    async def _run(self, database: Database, query: Query[T], *, writes: bool = False) -> T:
        if self._is_closed:
            raise StoreUnavailable(f"{database.path} has been closed")

        def work() -> T:
            result = database.transact(query, writes=writes)
            # Wake watches from the worker thread, since the awaiting caller may be cancelled.
            if writes and database is self._commits:
                self._wake_watches()
            return result

        try:
            async with asyncio.timeout(self._timeout_s):
                try:
                    return await database.offload(work)
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode != sqlite3.SQLITE_FULL or not self.with_reserve:
                        raise
                return await self.with_reserve(work)
        except sqlite3.DatabaseError as error:
            is_busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
            code = Code.REQUEST_TIMED_OUT if is_busy else Code.KAFKA_STORAGE_ERROR
            raise StoreUnavailable(f"cannot use {database.path} ({error})", code) from error
        except TimeoutError as error:
            raise StoreUnavailable(f"cannot use {database.path} (no answer in time)") from error
        except OSError as error:  # From releasing the reserve.
            cause = f"cannot use {database.path} ({error})"
            raise StoreUnavailable(cause, Code.KAFKA_STORAGE_ERROR) from error

    async def get(self, key: str) -> StoreEntry | None:
        return await self._run(self._reads, lambda db: tables.get(db, key))

    async def first_revision(self, key: str) -> int:
        return entry.revision if (entry := await self.get(key)) else ABSENT

    async def list(self, prefix: str) -> StoreListing:
        return await self._run(self._reads, lambda db: tables.listing(db, prefix))

    async def commit(
        self, expect: Mapping[str, int], changes: Sequence[Put | Delete]
    ) -> int | None:
        check_commit(expect, changes)
        expect, changes = dict(expect), tuple(changes)

        def commit(db: sqlite3.Connection) -> int | None:
            revision = tables.commit(db, expect, changes)
            tables.trim_history(db, self.history_bytes)
            return revision

        return await self._run(self._commits, commit, writes=True)

    async def watch(self, prefix: str, *, after: int) -> AsyncGenerator[Sequence[StoreEntry], None]:
        news = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, news.set)
        self._watches.add(wake)
        try:
            while True:
                news.clear()
                query = partial(tables.history, prefix=prefix, after=after)
                changes, after, is_current = await self._run(self._reads, query)
                if changes:
                    yield changes
                if is_current:
                    await news.wait()
        finally:
            self._watches.remove(wake)

    async def grant(self, ttl_s: int) -> int:
        ttl_s = ttl_s if self.is_shared else _ENDLESS_S
        return await self._run(self._renewals, lambda db: tables.grant(db, ttl_s), writes=True)

    async def renew(self, lease: int) -> bool:
        return await self._run(self._renewals, lambda db: tables.renew(db, lease), writes=True)

    async def revoke(self, lease: int) -> None:
        await self._run(self._commits, lambda db: tables.revoke(db, lease), writes=True)

    async def end_leases(self) -> None:
        """Revoke dead processes' leases: the expired ones if the file is shared, or else all."""
        expire = partial(tables.expire, everything=not self.is_shared)
        await self._run(self._commits, expire, writes=True)

    async def close(self) -> None:
        self._is_closed = True
        self._wake_watches()
        for database in {self._reads, self._commits, self._renewals}:
            await asyncio.to_thread(database.close)

    def _wake_watches(self) -> None:
        for wake in self._watches.copy():
            with suppress(RuntimeError):  # The watch's loop has closed.
                wake()


class SharedEmbeddedStore(EmbeddedStore):
    """A `MetadataStore` on a SQLite file that the shards of one host share."""

    is_shared = True
    history_bytes = 32 * MIB

    def __init__(self, path: Path) -> None:
        """Raises `StartupError`."""
        super().__init__(open_database(path))
        with _opening(path) as stack:

            def connect(*, is_synced: bool = True) -> Database:
                stack.callback((database := _FileDatabase(path, is_synced=is_synced)).close)
                return database

            stack.callback(self._commits.close)
            # Separate connections, so that no read or renewal queues behind this process's syncs.
            self._reads, self._renewals = connect(), connect(is_synced=False)
            self._polls = connect()
        self._timeout_s = _TIMEOUT_S
        self._closing = threading.Event()
        self._poller = threading.Thread(target=self._poll, name="store-poll", daemon=True)
        self._poller.start()

    async def close(self) -> None:
        self._closing.set()
        await super().close()
        await asyncio.to_thread(self._poller.join)
        self._polls.close()

    def _poll(self) -> None:
        """Revoke expired leases, and wake watches after other processes' commits, until closed."""
        seen = polls = 0
        read = partial(self._polls.transact, writes=False)
        while not self._closing.wait(_POLL_S):
            polls += 1
            try:
                if polls % _POLLS_PER_EXPIRY == 0 and read(tables.overdue):
                    self._polls.transact(tables.expire, writes=True)
                if self._watches and seen != (seen := read(tables.revision)):
                    self._wake_watches()
            except sqlite3.DatabaseError as error:
                warn_seldom(f"cannot use {self._polls.path} ({error})")
                self._wake_watches()  # Each watch reads for itself, and raises if it cannot.
