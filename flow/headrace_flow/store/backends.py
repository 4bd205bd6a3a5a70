"""Back ends, which hold the store's files: the interface, and its implementation on a folder.

A file is named `XX/DIGEST.RANDOM.WRITER`, where XX is the start of the digest. The random part
means that no name is used twice, so a delayed deletion cannot hit a newer copy of the same bytes.
WRITER is a holder's id (see `holders.py`), by which garbage collection tells a file that a dead
process orphaned from one that a live process has yet to index.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Protocol
from uuid import uuid4

import msgspec

from headrace.errors import DataError, importing_extra
from headrace_flow.contents import chunks_of, verified
from headrace_flow.errors import Damaged, FlowStoreUnavailable

S3 = "s3://"
_STORED_NAME = re.compile(r"[0-9a-f]{2}/[0-9a-f]{64}\.[0-9a-f]+\.[0-9a-f]+")


class Location(msgspec.Struct, frozen=True, omit_defaults=True):
    """The address of a back end. It holds no secrets, since the index stores it."""

    url: str
    """A folder's path, or `s3://BUCKET/PREFIX`."""
    endpoint: str | None = None
    region: str | None = None
    host_credentials: bool = False


class StoredCopy(msgspec.Struct, frozen=True):
    """One stored file: its back end, and its name there."""

    location: Location
    name: str


class Backend(Protocol):
    """Storage for immutable files. Every method raises `FlowStoreUnavailable`."""

    def put(self, name: str, chunks: Iterable[bytes], size_bytes: int) -> None:
        """Write a file durably. `size_bytes` only chooses the part size of an upload to S3."""

    def get(self, name: str) -> Iterator[bytes]:
        """Read a file. Raises `FileNotFoundError` only if the back end is present and lacks it."""

    def delete(self, names: Sequence[str]) -> None: ...

    def sizes(self, folder: str | None = None) -> dict[str, int]:
        """Return the sizes of files by name: all of them, or those in one subfolder."""


@cache
def backend_at(location: Location) -> Backend:
    if not location.url.startswith(S3):
        return FolderBackend(Path(location.url))
    with importing_extra("a store on S3", extra="flow", obstore="obstore"):
        from headrace_flow.store.s3 import S3Backend
    return S3Backend(
        location.url,
        endpoint=location.endpoint,
        region=location.region,
        host_credentials=location.host_credentials,
    )


def read(copy: StoredCopy) -> Iterator[bytes]:
    """Yield a file's bytes, checking them against the digest in its name.

    Raises `Damaged` or `FlowStoreUnavailable`, before the last chunk at the latest.
    """
    digest = copy.name.partition("/")[2].partition(".")[0]
    wrong = Damaged(digest, f"in {copy.location.url} is damaged")
    try:
        yield from verified(backend_at(copy.location).get(copy.name), digest, wrong)
    except FileNotFoundError:
        raise Damaged(digest, f"is missing from {copy.location.url}") from None


def write(
    location: Location, digest: str, chunks: Iterable[bytes], *, writer: str, size_bytes: int = 0
) -> StoredCopy:
    """Store a file under a new, unique name. The bytes are not checked against `digest`."""
    name = f"{digest[:2]}/{digest}.{uuid4().hex[:12]}.{writer}"
    backend_at(location).put(name, chunks, size_bytes)
    return StoredCopy(location, name)


def upload(location: Location, digest: str, path: Path, *, writer: str) -> StoredCopy:
    """Store a local file, checking that it still matches `digest`.

    Raises `DataError` or `FlowStoreUnavailable`.
    """

    def chunks() -> Iterator[bytes]:
        changed = DataError(f"{path} changed while it was being stored; try again")
        try:
            yield from verified(chunks_of(path), digest, changed)
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}") from error

    try:
        size_bytes = path.stat().st_size
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    return write(location, digest, chunks(), writer=writer, size_bytes=size_bytes)


def is_stored_name(name: str) -> bool:
    """Say whether `write` could have made a name. A store deletes no other file."""
    return bool(_STORED_NAME.fullmatch(name))


def writer_of(name: str) -> str:
    return name.rpartition(".")[2]


def delete(copies: Iterable[StoredCopy]) -> None:
    names: dict[Location, list[str]] = {}
    for copy in copies:
        names.setdefault(copy.location, []).append(copy.name)
    for location, each in names.items():
        backend_at(location).delete(each)


class FolderBackend:
    """A `Backend` on a folder that must already exist.

    The root is never created here. If it is missing, a volume is not mounted or this is another
    host, and files written there would be lost to the store.
    """

    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, name: str, chunks: Iterable[bytes], size_bytes: int) -> None:
        path = self._root / name
        with self._translating():
            path.parent.mkdir(exist_ok=True)
            try:
                with path.open("xb") as file:
                    file.writelines(chunks)
                    file.flush()
                    os.fsync(file.fileno())
            except BaseException:
                path.unlink(missing_ok=True)
                raise
            sync_folder(path.parent)
            sync_folder(self._root)

    def get(self, name: str) -> Iterator[bytes]:
        with self._translating():
            try:
                yield from chunks_of(self._root / name)
            except FileNotFoundError:
                self._root.stat()
            else:
                return
        raise FileNotFoundError(name)

    def delete(self, names: Sequence[str]) -> None:
        with self._translating():
            for name in names:
                (self._root / name).unlink(missing_ok=True)

    def sizes(self, folder: str | None = None) -> dict[str, int]:
        sizes = {}
        with self._translating():
            self._root.stat()
            for path in self._root.glob(f"{folder or '*'}/*"):
                try:
                    sizes[f"{path.parent.name}/{path.name}"] = path.stat().st_size
                except FileNotFoundError:
                    continue
        return sizes

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FlowStoreUnavailable(
                f"the store's folder {self._root} is not on this host; mount it at that path, or "
                "move the store to S3 with `headrace flow store migrate`"
            ) from error
        except OSError as error:
            raise FlowStoreUnavailable(f"cannot use {self._root}: {error.strerror}") from error


def make_folder(path: Path) -> None:
    """Make the root of a `FolderBackend`. Raises `FlowStoreUnavailable`."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        sync_folder(path.parent)
    except OSError as error:
        raise FlowStoreUnavailable(f"cannot use {path.parent}: {error.strerror}") from error


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
