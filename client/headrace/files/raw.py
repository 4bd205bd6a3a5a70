"""An input's bytes, unpacked. They can be read more than once.

A pipe, a zip member or another encoding is first written out to a scratch file.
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
    name: str
    """As the user knows it."""
    path: Path

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Yield the bytes, decompressed. Reading them to the end verifies their checksums."""
        # By descriptor, since xopen would believe a name over the contents.
        with (
            os.fdopen(os.open(self.path, os.O_RDONLY), "rb") as file,
            xopen(file, "rb", threads=0) as source,
        ):
            if source is file:
                yield source
                return
            # Python's bz2 and lzma take a damaged later stream for padding, and end early.
            if reader := getattr(getattr(source, "_buffer", None), "raw", None):
                with suppress(AttributeError):
                    reader._trailing_error = ()
            yield io.BufferedReader(_Decompressed(self.name, source), 64 * KIB)

    def open_native(self) -> pa.NativeFile:
        """For pyarrow, whose threads can crash the interpreter at exit if they call into Python."""
        return pa.OSFile(os.fsencode(self.path))

    def head(self, size_bytes: int) -> bytes:
        with self.open() as file:
            return file.read(size_bytes)

    def digest(self) -> bytes:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()


class _Decompressed(io.RawIOBase):
    """Gives the errors of every codec, which have no common base, as `DataError`."""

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
    """Turn a failure to read a file into one line that names it."""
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
    """Return a file that can be read out of order."""
    with file.open() as source:
        return file if source.seekable() else RawFile(file.name, _spool(source, scratch))


def is_hidden(path: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.split("/"))


def walk(folder: Path) -> Iterator[Path]:
    """Yield the files under a folder, through links to other folders too."""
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
