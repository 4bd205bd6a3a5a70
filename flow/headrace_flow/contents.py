"""A file or a folder, known by its bytes alone."""

import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from headrace.errors import DataError
from headrace.units import MIB

CHUNK_BYTES = MIB


class File(msgspec.Struct, frozen=True, array_like=True):
    path: str
    """Within its folder. It is empty if the file is the whole content."""
    digest: str
    size_bytes: int
    executable: bool


class Artifact(msgspec.Struct, frozen=True):
    """What a run records of a content."""

    id: str
    size_bytes: int
    is_folder: bool


class Content(msgspec.Struct, frozen=True):
    files: tuple[File, ...]
    folders: tuple[str, ...] = ()
    """Those with nothing in them."""

    @property
    def is_folder(self) -> bool:
        return len(self.files) != 1 or bool(self.files[0].path)

    @property
    def id(self) -> str:
        """For a plain file, it is what `sha256sum` prints."""
        if not (self.is_folder or self.files[0].executable):
            return self.files[0].digest
        # The dash keeps it apart from that of a file which holds this very listing.
        return f"{fingerprint(self)}-tree"

    @property
    def aliases(self) -> list[str]:
        """Its id, and those it may have had: a download or another disk changes what can be run."""
        modes = (tuple(replace(f, executable=x) for f in self.files) for x in (False, True))
        return [self.id, *(replace(self, files=files).id for files in modes)]

    @property
    def artifact(self) -> Artifact:
        return Artifact(self.id, sum(file.size_bytes for file in self.files), self.is_folder)


def fingerprint(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def verified(chunks: Iterable[bytes], digest: str, otherwise: Exception) -> Iterator[bytes]:
    """Hold the last chunk back until all are known to be right, so nobody gets a wrong whole."""
    hasher, held = hashlib.sha256(), b""
    for chunk in chunks:
        hasher.update(chunk)
        if held and chunk:
            yield held
        held = chunk or held
    if hasher.hexdigest() != digest:
        raise otherwise
    yield held


def unpack(content: Content, to: Path, read: Callable[[str], Iterable[bytes]]) -> None:
    """Write a copy, which is its user's to change. `read` takes a digest."""
    for folder in content.folders or ([""] if content.is_folder else []):
        (to / folder).mkdir(parents=True, exist_ok=True)
    for file in content.files:
        (path := to / file.path).parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as copy:
            copy.writelines(read(file.digest))
        if file.executable:
            path.chmod(path.stat().st_mode | 0o111)


def remove_tree(folder: Path) -> None:
    """Even if a step has left parts of it read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in (".", *names)):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


class Scanner:
    """Reads contents from the filesystem, and remembers where it saw each file.

    Links are followed. Its methods raise `DataError`.
    """

    def __init__(self, digest: Callable[[Path], str] = digest_of) -> None:
        self.paths: dict[str, Path] = {}
        self.contents: dict[str, Content] = {}
        self._digest = digest

    def scan(self, path: Path) -> Content:
        return self.gather({"": path})

    def gather(
        self, members: Mapping[str, Path], *, skip: Callable[[Path], bool] = lambda _: False
    ) -> Content:
        """Return a folder that has these members, without what `skip` picks out within them."""
        files: dict[str, File] = {}
        empty: set[str] = set()
        todo = [(name, path, frozenset[tuple[int, int]]()) for name, path in members.items()]
        while todo:
            name, path, above = todo.pop()
            try:
                name.encode()
                facts = path.stat()
                if stat.S_ISREG(facts.st_mode):
                    self.paths[digest := self._digest(path)] = path
                    files[name] = File(name, digest, facts.st_size, bool(facts.st_mode & 0o100))
                elif not stat.S_ISDIR(facts.st_mode):
                    raise DataError(f"{path} is neither a file nor a folder")
                elif (place := (facts.st_dev, facts.st_ino)) in above:
                    raise DataError(f"{path} links to a folder that it is in")
                elif inside := [each for each in path.iterdir() if not skip(each)]:
                    todo += [(_within(name, each), each, above | {place}) for each in inside]
                elif name:
                    empty.add(name)
            except OSError as error:
                raise DataError(f"cannot read {path}: {error.strerror}") from error
            except UnicodeError:
                raise DataError(f"the name {os.fsencode(path)!r} is not UTF-8") from None
        content = Content(tuple(files[name] for name in sorted(files)), tuple(sorted(empty)))
        self.contents[content.id] = content
        return content


def _within(folder: str, path: Path) -> str:
    return f"{folder}/{path.name}" if folder else path.name
