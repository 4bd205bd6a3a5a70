"""An input's bytes, unpacked. They can be read more than once, and always by pyarrow's own streams.

pyarrow reads ahead in threads, which can crash the interpreter at exit if they call into Python.
So a pipe, a zip member or another encoding is first written out to a scratch file.
"""

import codecs
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

import pyarrow as pa

from headrace.errors import DataError, Error
from headrace.units import MIB

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
_ZIP = b"PK\x03\x04"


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
    except (pa.ArrowException, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"cannot read {name}: {error}") from error


def unpack(path: Path, scratch: Path) -> list[RawFile]:
    """Return the file itself, or the members of a zip archive."""
    name = str(path)
    if not path.is_file():
        with path.open("rb") as pipe:
            path = _spool(pipe, scratch)
    start = RawFile(name, path).head(8)
    if start.startswith(_ZIP):
        return _unzip(name, path, scratch)
    compression = next((c for magic, c in _COMPRESSIONS.items() if start.startswith(magic)), None)
    return [RawFile(name, path, compression)]


def _unzip(name: str, path: Path, scratch: Path) -> list[RawFile]:
    with zipfile.ZipFile(path) as archive:
        names = sorted(archive.namelist())
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise DataError(f"{name} is a spreadsheet or a document; save it as CSV")
        files = []
        for member in names:
            hidden = any(part.startswith((".", "__MACOSX")) for part in member.split("/"))
            if not (hidden or member.endswith("/")):
                with archive.open(member) as source:
                    files.append(RawFile(f"{name}/{member}", _spool(source, scratch)))
    if not files:
        raise DataError(f"{name} holds no files")
    return files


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
