"""The interfaces for all storage I/O, so that a test can cut the power between any two steps.

`Disk` and `Memory` promise no more than real devices do: what was not synced or flushed may be
lost or torn, and so may a name whose folder was not synced. Their methods block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple, Protocol

PAGE_BYTES: Final = 4096


class FileWrite(NamedTuple):
    """Parts to write end to end, from a position in a file."""

    path: Path
    position: int
    parts: Sequence[memoryview]
    is_bulk: bool
    """Whether the parts are large, and nobody is about to read them back."""


class Disk(Protocol):
    """The file operations of the storage layer. `LocalDisk` is the real implementation."""

    def write(self, path: Path, position: int, parts: Sequence[memoryview]) -> None:
        """Write the parts end to end, creating the file if need be."""

    def write_each(self, writes: Sequence[FileWrite]) -> None:
        """As `write`, to several files and in any order. After an error, any may be partly made."""

    def read(self, path: Path, position: int, size_bytes: int) -> memoryview:
        """Return fewer bytes than asked only at the end of the file."""

    def read_once(self, path: Path, position: int, size_bytes: int) -> memoryview:
        """As `read`, for bytes that may never be wanted again, and so are not worth caching."""

    def size(self, path: Path) -> int: ...

    def space(self, folder: Path) -> tuple[int, int]:
        """Return the filesystem's size, and how much of that is free."""

    def truncate(self, path: Path, size_bytes: int) -> None: ...

    def sync(self, path: Path) -> None:
        """Make a file's bytes, or a folder's names, durable. Raises `SyncFailed`."""

    def sync_each(self, paths: Sequence[Path]) -> None:
        """As `sync`, for several paths and in any order."""

    def sync_bytes(self, path: Path) -> None:
        """As `sync`, but like `fdatasync`: the file's timestamps need not be durable."""

    def rename(self, source: Path, target: Path) -> None: ...

    def remove(self, path: Path) -> None:
        """Remove a file or a whole folder, if it exists."""

    def make_folder(self, path: Path) -> None:
        """Create a folder, unless it exists."""

    def names(self, folder: Path) -> list[str]:
        """Return a folder's names in order, or none if it does not exist."""


@dataclass(frozen=True, slots=True)
class Region:
    """A mapped file of the hot tier."""

    name: str
    view: memoryview
    flush: Callable[[int, int], None] | None
    """Makes the bytes at a position and size durable. None where the memory is volatile."""


class Memory(Protocol):
    """One run's folder on the hot tier."""

    @property
    def persistent(self) -> bool: ...

    def create(self, name: str, size_bytes: int) -> Region:
        """Return a zeroed region whose pages are all allocated and mapped."""

    def remove(self, name: str) -> None:
        """Unlink a region. Mappings of it stay valid."""

    def path_of(self, name: str) -> Path:
        """Return where another process of the broker's can open a region."""

    def lease(self, name: str) -> int:
        """Return a read-only descriptor whose lock lasts until it is closed and unmapped."""

    def is_leased(self, name: str) -> bool:
        """Say whether any descriptor from `lease` may still be open or mapped."""
