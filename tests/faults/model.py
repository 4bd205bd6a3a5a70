"""Both tiers as devices that keep only what was synced or flushed.

Each calls `on_step` before and after whatever changes it, and `after_power_cut` returns a new
device that holds one of the states that real hardware could be left in at that moment.
"""

import errno
from pathlib import Path

import numpy as np

from headrace_broker.tiers.device import Region

SECTOR_BYTES = 512
CACHE_LINE_BYTES = 64
ROOT = Path("/data")


def tear(old, new, unit, rng, keep):
    """Return `old` with each unit of `new` written over it with probability `keep`."""
    if old == new:
        return bytearray(old)
    size = len(new) if rng.random() < keep else len(old)
    if 0 < keep < 1 and rng.random() < 0.3:
        size = rng.randint(min(len(old), len(new)), max(len(old), len(new)))
    padded = [np.frombuffer(bytes(data[:size]).ljust(size, b"\0"), np.uint8) for data in (old, new)]
    draws = np.random.default_rng(rng.getrandbits(32)).random(size // unit + 1)
    written = np.repeat(draws < keep, unit)[:size] & (np.arange(size) < len(new))
    return bytearray(np.where(written, padded[1], padded[0]).tobytes())


class _File:
    def __init__(self, data=b""):
        self.now, self.synced = bytearray(data), bytes(data)

    def sync(self):
        self.synced = bytes(self.now)

    def after_power_cut(self, rng, keep):
        return _File(tear(self.synced, self.now, SECTOR_BYTES, rng, keep))


class _Folder:
    def __init__(self, entries=()):
        self.now, self.synced = dict(entries), dict(entries)
        self.renamed = {}
        """Since the last sync, each name's old one. A rename happens whole or not at all."""

    def sync(self):
        self.synced, self.renamed = dict(self.now), {}

    def after_power_cut(self, rng, keep):
        names = sorted(self.now | self.synced)
        lasts = {name: rng.random() < keep for name in names}
        lasts |= {new: lasts.get(old, lasts.get(new)) for new, old in self.renamed.items()}
        kept = {name: (self.now if lasts[name] else self.synced).get(name) for name in names}
        return _Folder({name: e.after_power_cut(rng, keep) for name, e in kept.items() if e})


class ModelDisk:
    def __init__(self, root=None):
        self.root = root or _Folder()
        self.on_step = lambda: None

    def after_power_cut(self, rng, keep):
        return ModelDisk(self.root.after_power_cut(rng, keep))

    def _find(self, path):
        entry = self.root
        for name in path.parts[len(ROOT.parts) :]:
            if (entry := entry.now.get(name)) is None:
                raise FileNotFoundError(errno.ENOENT, "No such file", str(path))
        return entry

    def write(self, path, position, parts):
        data = self._find(path.parent).now.setdefault(path.name, _File()).now
        new = b"".join(parts)
        if new:
            data.extend(bytes(max(0, position - len(data))))
            data[position : position + len(new)] = new
        self.on_step()

    write_bulk = write

    def read(self, path, position, size_bytes):
        return memoryview(bytes(self._find(path).now[position : position + size_bytes]))

    def size(self, path):
        return len(self._find(path).now)

    def truncate(self, path, size_bytes):
        del self._find(path).now[size_bytes:]
        self.on_step()

    def sync(self, path):
        self._find(path).sync()
        self.on_step()

    def rename(self, source, target):
        folder = self._find(source.parent)
        folder.now[target.name] = folder.now.pop(source.name)
        folder.renamed[target.name] = source.name
        self.on_step()

    def remove(self, path):
        self._find(path.parent).now.pop(path.name, None)
        self.on_step()

    def make_folder(self, path):
        self._find(path.parent).now.setdefault(path.name, _Folder())
        self.on_step()

    def names(self, folder):
        try:
            return sorted(self._find(folder).now)
        except FileNotFoundError:
            return []


class ModelMemory:
    def __init__(self, *, persistent):
        self.persistent = persistent
        self.on_step = lambda: None
        self.leased = set()
        self._regions = {}

    def after_power_cut(self, rng, keep):
        """Return what recovery would find of the blocks."""
        return [
            memoryview(tear(flushed, now, CACHE_LINE_BYTES, rng, keep))
            for now, flushed in self._regions.values()
        ]

    def create(self, name, size_bytes):
        now, flushed = self._regions[name] = bytearray(size_bytes), bytearray(size_bytes)

        def flush(position, size):
            self.on_step()
            self.flush_lines(now, flushed, position, size)
            self.on_step()

        return Region(name, memoryview(now), flush if self.persistent else None)

    @staticmethod
    def flush_lines(now, flushed, position, size):
        start, end = position - position % CACHE_LINE_BYTES, position + size
        end += -end % CACHE_LINE_BYTES
        flushed[start:end] = now[start:end]

    def remove(self, name):
        del self._regions[name]
        self.on_step()

    def lease(self, name):
        self.leased.add(name)
        return 0

    def is_leased(self, name):
        return name in self.leased
