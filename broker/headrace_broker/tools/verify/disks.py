"""Two `Disk`s for examining damage: one reads past bad sectors, and one keeps writes in memory."""

import errno
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from headrace_broker.tiers.device import PAGE_BYTES, Disk, FileWrite
from headrace_broker.tiers.disk import LocalDisk


class SalvagingDisk(LocalDisk):
    """A local disk that reads an unreadable page as zeros, which makes it damage like any other."""

    def read(self, path: Path, position: int, size_bytes: int) -> memoryview:
        try:
            return super().read(path, position, size_bytes)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
        end = max(position, min(position + size_bytes, self.size(path)))
        middle = (position // PAGE_BYTES + -(-end // PAGE_BYTES)) // 2 * PAGE_BYTES
        if middle <= position:
            return memoryview(bytes(end - position))
        halves = self.read(path, position, middle - position), self.read(path, middle, end - middle)
        return memoryview(b"".join(halves))


@dataclass
class _File:
    """An overlay's file: a prefix of a real file, with writes laid over it in order."""

    source: Path
    source_bytes: int
    """How many bytes of the real file show through."""
    size_bytes: int
    writes: list[tuple[int, memoryview]] = field(default_factory=list)


class Overlay:
    """A copy-on-write `Disk` whose changes stay in memory.

    `write` keeps the views that it is given, not copies, so their bytes must not change.
    """

    def __init__(self, real: Disk) -> None:
        self.real = real
        self._folders: defaultdict[Path, dict[str, _File | None]] = defaultdict(dict)
        """The files that have been opened or changed, by folder and name. None is a removed
        file."""

    def _open(self, path: Path) -> _File:
        files = self._folders[path.parent]
        if path.name not in files:
            size_bytes = self.real.size(path)
            files[path.name] = _File(path, size_bytes, size_bytes)
        if file := files[path.name]:
            return file
        raise FileNotFoundError(errno.ENOENT, "No such file", str(path))

    def write(self, path: Path, position: int, parts: Sequence[memoryview]) -> None:
        try:
            file = self._open(path)
        except FileNotFoundError:
            file = self._folders[path.parent][path.name] = _File(path, 0, 0)
        for part in parts:
            file.writes.append((position, part))
            position += len(part)
            file.size_bytes = max(file.size_bytes, position)

    def write_each(self, writes: Sequence[FileWrite]) -> None:
        for path, position, parts, _ in writes:
            self.write(path, position, parts)

    def read(self, path: Path, position: int, size_bytes: int) -> memoryview:
        file = self._open(path)
        end = max(position, min(position + size_bytes, file.size_bytes))
        shown_bytes = min(end, file.source_bytes) - position
        shown = self.real.read(file.source, position, shown_bytes) if shown_bytes > 0 else b""
        if len(shown) == end - position and not file.writes:
            return memoryview(shown)
        data = bytearray(shown).ljust(end - position, b"\0")
        for at, part in file.writes:
            if (start := max(at, position)) < (stop := min(at + len(part), end)):
                data[start - position : stop - position] = part[start - at : stop - at]
        return memoryview(data)

    def overruled(self, path: Path) -> list[int]:
        """Return the positions at which the overlay's writes contradict the real file.

        A zero in the real file does not count, since it may be a byte that was never written.
        """
        file, found = self._open(path), set()
        for at, part in file.writes:
            if at < file.source_bytes:
                old = bytes(self.real.read(file.source, at, len(part)))
                if old != bytes(part[: len(old)]):
                    found |= {at + n for n, byte in enumerate(old) if byte not in (0, part[n])}
        return sorted(found)

    read_once = read

    def size(self, path: Path) -> int:
        return self._open(path).size_bytes

    def space(self, folder: Path) -> tuple[int, int]:
        return self.real.space(folder)

    def truncate(self, path: Path, size_bytes: int) -> None:
        file = self._open(path)
        file.source_bytes, file.size_bytes = min(file.source_bytes, size_bytes), size_bytes
        file.writes = [(at, part[: size_bytes - at]) for at, part in file.writes if at < size_bytes]

    def sync(self, path: Path) -> None:
        pass

    sync_bytes = sync

    def sync_each(self, paths: Sequence[Path]) -> None:
        pass

    def rename(self, source: Path, target: Path) -> None:
        self._folders[target.parent][target.name] = self._open(source)
        self.remove(source)

    def remove(self, path: Path) -> None:
        self._folders[path.parent][path.name] = None

    def make_folder(self, path: Path) -> None:
        pass

    def names(self, folder: Path) -> list[str]:
        present = dict.fromkeys(self.real.names(folder), True) | self._folders[folder]
        return sorted(name for name, file in present.items() if file)

    def source(self, path: Path) -> tuple[Path, int | None]:
        """Return the real file behind a name, and its size unless it is missing."""
        source = self._open(path).source
        try:
            return source, self.real.size(source)
        except FileNotFoundError:
            return source, None
