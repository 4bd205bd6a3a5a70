"""A backup: a plain tar, written and read in one pass.

headrace-backup.json        the manifest: the version, and the size of each file that follows
metadata.db
partitions/ID-N/OFFSET.log  as in a data folder; sidecars and the journal are made anew
SHA256SUMS                  of all the above, as `sha256sum --check` reads it
"""

import hashlib
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import IO

import msgspec

from headrace.errors import DataError
from headrace.units import KIB, MIB
from headrace_broker.errors import require_version

VERSION = 1
METADATA = "metadata.db"
SEGMENT = re.compile(r"partitions/([0-9a-f]{32})-(0|[1-9][0-9]{0,8})/(00[0-9]{18})\.log")
_MANIFEST, _SUMS = "headrace-backup.json", "SHA256SUMS"
_CHUNK_BYTES = MIB
_MAX_LIST_BYTES = 256 * MIB

Read = Callable[[str, int, int], bytes | memoryview | None]
"""By name, position and size. None means that they have not come yet."""
Write = Callable[[str, int, bytes], None]
"""By name and position. It is called for an empty file too."""


class _Versioned(msgspec.Struct):
    version: int


class Manifest(msgspec.Struct, kw_only=True):
    version: int = VERSION
    cluster_id: str
    created_ms: int
    topics: int
    files: dict[str, int]


def pack(manifest: Manifest, read: Read) -> Iterator[bytearray]:
    """Each step blocks, and gives a chunk however small the files are. Raises `OSError`.

    When `read` lacks some bytes, it gives what it has, and asks again in the next step.
    """
    chunk = bytearray()
    for part in _parts(manifest, read):
        chunk += part or b""
        if part is None or len(chunk) >= _CHUNK_BYTES:
            yield chunk
            chunk = bytearray()
    yield chunk


def _parts(manifest: Manifest, read: Read) -> Iterator[bytes | memoryview | None]:
    sums: list[bytes] = []

    def member(name: str, size_bytes: int, read: Read) -> Iterator[bytes | memoryview | None]:
        info, digest = tarfile.TarInfo(name), hashlib.sha256()
        info.size, info.mode, info.mtime = size_bytes, 0o600, manifest.created_ms // 1000
        yield info.tobuf()
        for position in range(0, size_bytes, _CHUNK_BYTES):
            wanted = min(_CHUNK_BYTES, size_bytes - position)
            while (chunk := read(name, position, wanted)) is None:
                yield None
            if len(chunk) < wanted:
                raise OSError(f"{name} is cut short; see `headrace verify`")
            digest.update(chunk)
            yield chunk
        yield bytes(-size_bytes % tarfile.BLOCKSIZE)
        sums.append(_sum_line(digest.hexdigest(), name))

    def text(name: str, data: bytes) -> Iterator[bytes | memoryview | None]:
        return member(name, len(data), lambda _, at, size: data[at : at + size])

    yield from text(_MANIFEST, msgspec.json.encode(manifest))
    for name, size_bytes in manifest.files.items():
        yield from member(name, size_bytes, read)
    yield from text(_SUMS, b"".join(sums))
    yield bytes(2 * tarfile.BLOCKSIZE)


def unpack(stream: IO[bytes], write: Write, *, of: object) -> Manifest:
    """Nothing that was written may be trusted until this returns. Raises `headrace.Error`."""
    try:
        with tarfile.open(fileobj=stream, mode="r|*", bufsize=64 * KIB) as tar:
            return _unpack(tar, write, of)
    except (tarfile.TarError, msgspec.DecodeError, EOFError, UnicodeError) as error:
        raise _bad(of, str(error)) from error


def _unpack(tar: tarfile.TarFile, write: Write, of: object) -> Manifest:
    def next_file(name: str, sizes: range) -> IO[bytes]:
        if (info := tar.next()) is None:
            raise _bad(of, f"it ends before {name}")
        if (info.name, info.type) != (name, tarfile.REGTYPE) or info.size not in sizes:
            raise _bad(of, f"it has {info.name!r}, of {info.size} bytes, in the place of {name}")
        file = tar.extractfile(info)
        assert file is not None
        return file

    text = next_file(_MANIFEST, range(_MAX_LIST_BYTES)).read()
    require_version(msgspec.json.decode(text, type=_Versioned).version, VERSION, of=of)
    manifest = msgspec.json.decode(text, type=Manifest)
    if stray := [
        name for name in manifest.files if name != METADATA and not SEGMENT.fullmatch(name)
    ]:
        raise _bad(of, f"{stray[0]!r} is no file of a data folder")
    if not manifest.files.get(METADATA):
        raise _bad(of, f"it has no {METADATA}")
    sums = {_MANIFEST: hashlib.sha256(text).hexdigest()}
    for name, size_bytes in manifest.files.items():
        file, digest = next_file(name, range(size_bytes, size_bytes + 1)), hashlib.sha256()
        for position in range(0, size_bytes or 1, _CHUNK_BYTES):
            digest.update(chunk := file.read(_CHUNK_BYTES))
            write(name, position, chunk)
        sums[name] = digest.hexdigest()
    stated = set(next_file(_SUMS, range(_MAX_LIST_BYTES)).read().splitlines(keepends=True))
    for name, found in sums.items():
        if _sum_line(found, name) not in stated:
            raise _bad(of, f"{name} fails its checksum")
    return manifest


def _sum_line(digest: str, name: str) -> bytes:
    return f"{digest}  {name}\n".encode()


def _bad(of: object, cause: str) -> DataError:
    return DataError(
        f"{of} is not a whole Headrace backup ({cause}); use another, or make a new one"
    )
