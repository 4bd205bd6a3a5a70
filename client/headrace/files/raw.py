"""Access to an input's decompressed bytes, in a form that can be read more than once.

A pipe, a zip member, or text in an encoding other than UTF-8 is first copied to a scratch file.
"""

import hashlib
import io
import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, BinaryIO

import pyarrow as pa
from xopen import xopen

from headrace.errors import DataError, Error
from headrace.units import KIB, MIB

ZIP_MAGIC = b"PK\x03\x04"


@dataclass(frozen=True)
class RawFile:
    """A local, possibly compressed file: an input itself, or a scratch copy of one."""

    name: str
    """The name to show the user. `path` differs from it for a scratch copy."""
    path: Path

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file for reading, decompressed. Reading to the end verifies its checksums."""
        # Open by descriptor to hide the name, since xopen trusts an extension over the contents.
        with (
            os.fdopen(os.open(self.path, os.O_RDONLY), "rb") as file,
            xopen(file, "rb", threads=0) as source,
        ):
            if source is file:
                yield source
                return
            # In a multi-stream file, Python's bz2 and lzma treat a corrupt later stream as padding
            # and silently stop early. Make them raise instead.
            if reader := getattr(getattr(source, "_buffer", None), "raw", None):
                with suppress(AttributeError):
                    reader._trailing_error = ()
            yield io.BufferedReader(_Decompressed(self.name, source), 64 * KIB)

    def open_native(self) -> pa.NativeFile:
        """Open the file as a native pyarrow file, without decompressing it.

        With a Python file, pyarrow's threads call into Python and can crash the interpreter at
        exit.
        """
        return pa.OSFile(os.fsencode(self.path))

    def head(self, size_bytes: int) -> bytes:
        with self.open() as file:
            return file.read(size_bytes)

    def digest(self) -> bytes:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()


class _Decompressed(io.RawIOBase):
    """A wrapper that raises `DataError` for any codec's errors, which share no base class."""

    def __init__(self, name: str, source: BinaryIO) -> None:
        self._name = name
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._source.read(len(buffer))
        except Exception as error:
            raise DataError(f"cannot read {self._name}: {error}; get an undamaged copy") from error
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Convert a failure to read a file into a one-line `DataError` that names the file."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise DataError(f"cannot read {name}: {cause}") from error
    except (
        pa.ArrowException,
        zipfile.BadZipFile,
        tarfile.TarError,
        lzma.LZMAError,
        zlib.error,
        EOFError,
        UnicodeError,
        RuntimeError,
    ) as error:
        raise DataError(f"cannot read {name}: {error}") from error


def open_raw(path: Path, scratch: Path) -> RawFile:
    if path.is_file():
        return RawFile(str(path), path)
    with path.open("rb") as pipe:
        return RawFile(str(path), _spool(pipe, scratch))


def uncompressed(file: RawFile, scratch: Path) -> RawFile:
    """Return a seekable file, decompressing into `scratch` if need be."""
    with file.open() as source:
        return file if source.seekable() else RawFile(file.name, _spool(source, scratch))


def is_hidden(path: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.split("/"))


def walk(folder: Path) -> Iterator[Path]:
    """Yield the files under a folder, following symbolic links and skipping hidden names."""
    for path in folder.iterdir():
        if not is_hidden(path.name):
            yield from walk(path) if path.is_dir() else [path]


def zip_members(name: str, archive: zipfile.ZipFile) -> list[str]:
    if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
        raise DataError(f"{name} is a spreadsheet or a document; save it as .xlsx or CSV")
    files = [info for info in archive.infolist() if not (info.is_dir() or is_hidden(info.filename))]
    if not files:
        raise DataError(f"{name} holds no files")
    if len(names := [info.filename for info in files]) > len(set(names)):
        raise DataError(f"{name} holds two files of one name; unpack it, and name the files")
    return names


def extract(name: str, archive: zipfile.ZipFile, member: str, scratch: Path) -> RawFile:
    with archive.open(member) as source:
        return RawFile(f"{name}/{member}", _spool(source, scratch))


def _spool(source: IO[bytes], scratch: Path) -> Path:
    with NamedTemporaryFile(dir=scratch, delete=False) as copy:
        shutil.copyfileobj(source, copy, MIB)
    return Path(copy.name)


def as_utf8(file: RawFile, encoding: str, scratch: Path) -> RawFile:
    with (
        file.open() as source,
        io.TextIOWrapper(source, encoding, newline="") as text,
        NamedTemporaryFile("w", encoding="utf-8", newline="", dir=scratch, delete=False) as copy,
    ):
        try:
            shutil.copyfileobj(text, copy, MIB)
        except UnicodeError as error:
            raise DataError(f"{file.name} is not {encoding} text; give its --encoding") from error
    return RawFile(file.name, Path(copy.name))
