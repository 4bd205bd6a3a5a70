"""Both tiers and the SQLite files, as devices that keep only what was synced or flushed.

Each calls `on_step` at whatever changes it. `copy` gives the device as a killed process leaves it,
and `after_power_cut` one of the states that real hardware could be left in at that moment.
"""

import errno
import os
import sqlite3
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from headrace.units import KIB
from headrace_broker.errors import SyncFailed
from headrace_broker.metadata.folder_metadata import FolderMetadata
from headrace_broker.metadata.stores import embedded_tables
from headrace_broker.tiers.device import Region
from headrace_broker.tuning import Tuning

SECTOR_BYTES = 512
CACHE_LINE_BYTES = 64
ROOT = Path("/data")
SMALL = Tuning(
    slab_bytes=20 * KIB,
    bulk_bytes=4 * KIB,
    copies_per_slice=2,
    spill_retry_s=0.01,
    writer_poll_s=0.02,
    journal_bytes=8 * KIB,
    journal_growth_bytes=12 * KIB,
    checkpoint_syncs_per_write=1,
    unindexed_bytes=4 * KIB,
    disk_reserve_bytes=8 * KIB,
    deletion_reserve_bytes=0,
    object_part_bytes=4 * KIB,
    object_chunk_bytes=3 * KIB,
    internal_partitions=1,
    internal_segment_bytes=KIB,
)
"""So that a short run recycles blocks, rolls segments and turns the journal over."""


def tear(old, new, unit, rng, keep):
    """Return `old` with each unit of `new` written over it with probability `keep`."""
    if old == new:
        return old
    size = len(new) if rng.random() < keep else len(old)
    if 0 < keep < 1 and rng.random() < 0.3:
        size = rng.randint(min(len(old), len(new)), max(len(old), len(new)))
    padded = [np.frombuffer(data[:size].ljust(size, b"\0"), np.uint8) for data in (old, new)]
    draws = np.frombuffer(rng.randbytes(size // unit + 1), np.uint8)
    written = np.repeat(draws < keep * 256, unit)[:size]
    written[len(new) :] = False
    return np.where(written, padded[1], padded[0]).tobytes()


@dataclass
class _File:
    now: bytes = b""
    synced: bytes = b""
    dropped: frozenset[int] = frozenset()
    """Sectors whose sync failed. As on Linux they stay readable, and no later sync writes them."""

    def write(self, position, data):
        end = position + len(data)
        self.now = self.now[:position].ljust(position, b"\0") + data + self.now[end:]
        self.dropped -= set(range(position // SECTOR_BYTES, -(-end // SECTOR_BYTES)))

    def _sector(self, data, number):
        return data[number * SECTOR_BYTES : (number + 1) * SECTOR_BYTES].ljust(SECTOR_BYTES, b"\0")

    def sync(self):
        sectors = range(-(-len(self.now) // SECTOR_BYTES)) if self.dropped else ()
        parts = (self._sector(self.synced if n in self.dropped else self.now, n) for n in sectors)
        self.synced = b"".join(parts)[: len(self.now)] or self.now

    def fail_to_sync(self):
        sectors = range(-(-len(self.now) // SECTOR_BYTES))
        self.dropped = frozenset(
            n for n in sectors if self._sector(self.now, n) != self._sector(self.synced, n)
        )

    def copy(self, copies):
        return replace(self)

    def after_power_cut(self, rng, keep):
        data = tear(self.synced, self.now, SECTOR_BYTES, rng, keep)
        return _File(data, data)


class _Folder:
    def __init__(self, entries=()):
        self.now, self.synced = dict(entries), dict(entries)
        self.renamed = {}
        """Since the last sync, each name's old one. A rename happens whole or not at all."""

    def sync(self):
        self.synced, self.renamed = dict(self.now), {}

    def fail_to_sync(self):
        pass

    def copy(self, copies):
        for entry in (*self.now.values(), *self.synced.values()):
            if id(entry) not in copies:
                copies[id(entry)] = entry.copy(copies)
        folder = _Folder()
        folder.now = {name: copies[id(entry)] for name, entry in self.now.items()}
        folder.synced = {name: copies[id(entry)] for name, entry in self.synced.items()}
        folder.renamed = dict(self.renamed)
        return folder

    def after_power_cut(self, rng, keep):
        names = sorted(self.now | self.synced)
        lasts = {name: rng.random() < keep for name in names}
        lasts |= {new: lasts.get(old, lasts.get(new)) for new, old in self.renamed.items()}
        kept = {name: (self.now if lasts[name] else self.synced).get(name) for name in names}
        return _Folder({name: e.after_power_cut(rng, keep) for name, e in kept.items() if e})


class Faults:
    """What the disk does wrong, and how often it has."""

    def __init__(self, rng=None):
        self.rng = rng
        self.injected = {"ENOSPC": 0, "EIO": 0, "failed syncs": 0}
        self.mend()

    def mend(self):
        self.full = self.says_full = False
        self.error_rate = self.sync_failure_rate = 0

    def maybe_fail(self, *, grows=False):
        if grows and self.full:
            self._fail("ENOSPC")
        if self.error_rate and self.rng.random() < self.error_rate:
            self._fail("EIO")

    def _fail(self, name):
        self.injected[name] += 1
        raise OSError(number := getattr(errno, name), os.strerror(number))

    def fails_sync(self):
        fails = bool(self.sync_failure_rate) and self.rng.random() < self.sync_failure_rate
        self.injected["failed syncs"] += fails
        return fails


class ModelDisk:
    def __init__(self, root=None):
        self.root = root or _Folder()
        self.faults = Faults()
        self.on_step = lambda: None

    def copy(self):
        return ModelDisk(self.root.copy({}))

    def after_power_cut(self, rng, keep):
        return ModelDisk(self.root.after_power_cut(rng, keep))

    def _find(self, parts):
        entry = self.root
        for name in parts[2:]:
            if (entry := entry.now.get(name)) is None:
                raise FileNotFoundError(errno.ENOENT, "No such file", "/".join(parts))
        return entry

    def write(self, path, position, parts):
        folder, data = self._find(path.parts[:-1]), b"".join(parts)
        if path.name not in folder.now:
            self.faults.maybe_fail()
        file = folder.now.setdefault(path.name, _File())
        try:
            self.faults.maybe_fail(grows=position + len(data) > len(file.now))
        except OSError:
            data = data[: self.faults.rng.randint(0, len(data))]
            raise
        finally:
            if data:
                file.write(position, data)
            self.on_step()

    def write_each(self, writes):
        for path, position, parts, _ in self._in_any_order(writes):
            self.write(path, position, parts)

    def sync_each(self, paths):
        for path in self._in_any_order(paths):
            self.sync(path)

    def _in_any_order(self, items):
        return self.faults.rng.sample(items, len(items)) if self.faults.rng else items

    def read(self, path, position, size_bytes):
        self.faults.maybe_fail()
        return memoryview(self._find(path.parts).now)[position : position + size_bytes]

    read_once = read

    def size(self, path):
        return len(self._find(path.parts).now)

    def space(self, folder):
        return 2**30, 0 if self.faults.says_full else 2**30

    def truncate(self, path, size_bytes):
        self.faults.maybe_fail()
        file = self._find(path.parts)
        file.now = file.now[:size_bytes]
        self.on_step()

    def sync(self, path):
        entry = self._find(path.parts)
        self.faults.maybe_fail()  # As when the file cannot be opened.
        if self.faults.fails_sync():
            entry.fail_to_sync()
            raise SyncFailed(f"cannot sync {path}")
        entry.sync()
        self.on_step()

    def sync_bytes(self, path):
        self.sync(path)

    def rename(self, source, target):
        self.faults.maybe_fail()
        folder = self._find(source.parts[:-1])
        folder.now[target.name] = folder.now.pop(source.name)
        folder.renamed[target.name] = source.name
        self.on_step()

    def remove(self, path):
        self.faults.maybe_fail()
        try:
            self._find(path.parts[:-1]).now.pop(path.name)
        except (FileNotFoundError, KeyError):
            return
        self.on_step()

    def make_folder(self, path):
        if path.name not in (folder := self._find(path.parts[:-1])).now:
            self.faults.maybe_fail(grows=True)
            folder.now[path.name] = _Folder()
            self.on_step()

    def names(self, folder):
        try:
            return sorted(self._find(folder.parts).now)
        except FileNotFoundError:
            return []


class ModelMemory:
    def __init__(self, *, persistent, regions=()):
        self.persistent = persistent
        self.on_step = lambda: None
        self._regions = dict(regions)

    def copy(self):
        regions = {name: tuple(map(bytes, pair)) for name, pair in self._regions.items()}
        return ModelMemory(persistent=self.persistent, regions=regions)

    def after_power_cut(self, rng, keep):
        if not self.persistent:
            return None
        regions = {
            name: (tear(flushed, now, CACHE_LINE_BYTES, rng, keep),) * 2
            for name, (now, flushed) in self._regions.items()
        }
        return ModelMemory(persistent=True, regions=regions)

    def slabs(self):
        return {Path(name): memoryview(now) for name, (now, _) in self._regions.items()}

    def create(self, name, size_bytes):
        now, flushed = self._regions[name] = bytearray(size_bytes), bytearray(size_bytes)

        def flush(position, size):
            self.on_step()  # Before, since any part of it may reach the media by itself.
            self.flush_lines(now, flushed, position, size)

        return Region(name, memoryview(now), flush if self.persistent else None)

    @staticmethod
    def flush_lines(now, flushed, position, size):
        start, end = position - position % CACHE_LINE_BYTES, position + size
        end += -end % CACHE_LINE_BYTES
        flushed[start:end] = now[start:end]

    def remove(self, name):
        del self._regions[name]
        self.on_step()


class _ModelSqlite:
    """A database in memory. SQLite is trusted to make each transaction whole and durable."""

    def _load(self, image):
        self._db = sqlite3.connect(":memory:", isolation_level=None)
        self._db.deserialize(image)
        self.saved = image
        self.faults = Faults()
        self.on_step = lambda: None

    @contextmanager
    def _saving(self, transaction):
        before, is_nested = self._db.total_changes, self._db.in_transaction
        with transaction:
            yield self._db
            self.faults.maybe_fail(grows=self._db.total_changes != before)
        if self._db.total_changes != before and not is_nested:
            self.saved = self._db.serialize()
            self.on_step()


def _new_database(create):
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        db.execute("PRAGMA page_size = 512")  # Each crash keeps an image.
        create(db)
        return db.serialize()


class ModelMetadata(_ModelSqlite, FolderMetadata):
    def __init__(self, image):
        self._path, self._lock = ROOT, threading.RLock()
        self._load(image or _new_database(self._create))
        self._db.execute("PRAGMA foreign_keys = ON")
        [self.cluster_id] = self._db.execute("SELECT id FROM cluster").fetchone()

    def transaction(self):
        return self._saving(super().transaction())


class ModelStoreFile(_ModelSqlite):
    """`cluster.db`, as the embedded store's `Database`."""

    path = ROOT / "cluster.db"

    def __init__(self, image, offload):
        self.offload = offload
        self._load(image or _new_database(embedded_tables.prepare))

    def transact(self, query, *, writes):
        try:
            with self._saving(self._db) as db:
                db.execute("BEGIN")
                return query(db)
        except OSError as error:
            failure = sqlite3.OperationalError(error.strerror)
            is_full = error.errno == errno.ENOSPC
            failure.sqlite_errorcode = sqlite3.SQLITE_FULL if is_full else sqlite3.SQLITE_IOERR
            raise failure from error
