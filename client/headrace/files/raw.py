"""An input's bytes, unpacked. They can be read more than once, and always by pyarrow's own streams.

pyarrow reads ahead in threads, which can crash the interpreter at exit if they call into Python.
So a pipe, a zip member or another encoding is first written out to a scratch file.
"""

import codecs
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

import pyarrow as pa

from headrace.errors import DataError, Error
from headrace.units import MIB

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
ZIP_MAGIC = b"PK\x03\x04"


@dataclass(frozen=True)
class RawFile:
    name: str
    """As the user knows it."""
    path: Path
    compression: str | None = None

    def open(self) -> pa.NativeFile:
        file = pa.OSFile(os.fsencode(self.path))
        return pa.CompressedInputStream(file, self.compression) if self.compression else file

    def head(self, size_bytes: int) -> bytes:
        with self.open() as file:
            data: bytes = file.read(size_bytes)
        return data

    def tail(self) -> bytes:
        last = b""
        with self.open() as file:
            while chunk := file.read(MIB):
                last = last[-MIB:] + chunk
        return last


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
        zlib.error,
        EOFError,
        RuntimeError,
    ) as error:
        raise DataError(f"cannot read {name}: {error}") from error


def open_raw(path: Path, scratch: Path) -> RawFile:
    name = str(path)
    if not path.is_file():
        with path.open("rb") as pipe:
            path = _spool(pipe, scratch)
    start = RawFile(name, path).head(8)
    compression = next((c for magic, c in _COMPRESSIONS.items() if start.startswith(magic)), None)
    return RawFile(name, path, compression)


def uncompressed(file: RawFile, scratch: Path) -> RawFile:
    """Return a file that can be read out of order."""
    if not file.compression:
        return file
    with file.open() as source:
        return RawFile(file.name, _spool(source, scratch))


def is_hidden(path: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.split("/"))


def walk(folder: Path) -> Iterator[Path]:
    """Yield the files under a folder, through links to other folders too."""
    for path in folder.iterdir():
        if not is_hidden(path.name):
            yield from walk(path) if path.is_dir() else [path]


def zip_members(name: str, archive: zipfile.ZipFile) -> dict[str, int]:
    """Return the sizes of an archive's files."""
    if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
        raise DataError(f"{name} is a spreadsheet or a document; save it as CSV")
    files = [info for info in archive.infolist() if not (info.is_dir() or is_hidden(info.filename))]
    if not files:
        raise DataError(f"{name} holds no files")
    return {info.filename: info.file_size for info in files}


def extract(name: str, archive: zipfile.ZipFile, member: str, scratch: Path) -> RawFile:
    with archive.open(member) as source:
        return replace(open_raw(_spool(source, scratch), scratch), name=f"{name}/{member}")


def _spool(source: IO[bytes], scratch: Path) -> Path:
    with NamedTemporaryFile(dir=scratch, delete=False) as copy:
        shutil.copyfileobj(source, copy, MIB)
    return Path(copy.name)


def as_utf8(file: RawFile, encoding: str, scratch: Path) -> RawFile:
    decoder = codecs.getincrementaldecoder(encoding)()
    with file.open() as source, NamedTemporaryFile(dir=scratch, delete=False) as copy:
        try:
            while chunk := source.read(MIB):
                copy.write(decoder.decode(chunk).encode())
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            raise DataError(f"{file.name} is not {encoding} text; give its --encoding") from error
    return RawFile(file.name, Path(copy.name))
