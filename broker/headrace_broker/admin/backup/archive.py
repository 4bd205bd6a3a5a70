"""The backup format: a plain tar file, which is written and read in one pass.

headrace-backup.json        the manifest: the version, and the size of each file that follows
metadata.db                 as in a data folder that is in no cluster (`metadata/portable.py`)
partitions/ID-N/OFFSET.log  as in a data folder; index files and the journal are rebuilt
SHA256SUMS                  checksums of all the above, as `sha256sum --check` reads them
"""

import hashlib
import re
import tarfile
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import IO

import msgspec

from headrace.errors import DataError
from headrace.units import KIB, MIB
from headrace_broker.errors import ApiError, Code, require_version
from headrace_broker.tiers.threads import Offload

VERSION = 1
METADATA = "metadata.db"
SEGMENT = re.compile(r"partitions/([0-9a-f]{32})-(0|[1-9][0-9]{0,8})/(00[0-9]{18})\.log")
_MANIFEST, _SUMS = "headrace-backup.json", "SHA256SUMS"
_CHUNK_BYTES = MIB
_MAX_LIST_BYTES = 256 * MIB

Read = Callable[[str, int, int], Awaitable[bytes | memoryview]]
"""Reads part of a file, given its name, a position and a size."""
Write = Callable[[str, int, bytes], None]
"""Writes part of a file, given its name and a position. An empty file gets one call too."""


class _Versioned(msgspec.Struct):
    version: int


class BackupManifest(msgspec.Struct, kw_only=True):
    """The contents of `headrace-backup.json`."""

    version: int = VERSION
    cluster_id: str
    created_ms: int
    topics: int
    files: dict[str, int]


async def pack(manifest: BackupManifest, read: Read, offload: Offload) -> AsyncIterator[bytearray]:
    """Yield the archive in chunks of about 1 MiB, however small its files. Raises `ApiError`."""
    chunk = bytearray()
    async for part in _parts(manifest, read, offload):
        chunk += part
        if len(chunk) >= _CHUNK_BYTES:
            yield chunk
            chunk = bytearray()
    yield chunk


async def _parts(
    manifest: BackupManifest, read: Read, offload: Offload
) -> AsyncIterator[bytes | memoryview]:
    def header(name: str, size_bytes: int) -> bytes:
        info = tarfile.TarInfo(name)
        info.size, info.mode, info.mtime = size_bytes, 0o600, manifest.created_ms // 1000
        return info.tobuf()

    def padding(size_bytes: int) -> bytes:
        return bytes(-size_bytes % tarfile.BLOCKSIZE)

    text = msgspec.json.encode(manifest)
    sums = bytearray(_sum_line(hashlib.sha256(text).hexdigest(), _MANIFEST))
    yield header(_MANIFEST, len(text)) + text + padding(len(text))
    for name, size_bytes in manifest.files.items():
        yield header(name, size_bytes)
        digest = hashlib.sha256()
        for position in range(0, size_bytes, _CHUNK_BYTES):
            wanted = min(_CHUNK_BYTES, size_bytes - position)
            if len(data := await read(name, position, wanted)) < wanted:
                raise ApiError(
                    Code.KAFKA_STORAGE_ERROR, f"{name} is cut short; see `headrace verify`"
                )
            await offload(partial(digest.update, data))
            yield data
        yield padding(size_bytes)
        sums += _sum_line(digest.hexdigest(), name)
    yield header(_SUMS, len(sums)) + sums + padding(len(sums)) + bytes(2 * tarfile.BLOCKSIZE)


def unpack(stream: IO[bytes], write: Write, *, of: object) -> BackupManifest:
    """Pass an archive's files to `write`, and return its manifest. Raises `headrace.Error`.

    The checksums come last, so nothing that was written can be trusted until this returns. `of`
    names the archive in error messages.
    """
    try:
        with tarfile.open(fileobj=stream, mode="r|*", bufsize=64 * KIB) as tar:
            return _unpack(tar, write, of)
    except (tarfile.TarError, msgspec.DecodeError, EOFError, UnicodeError) as error:
        raise _bad(of, str(error)) from error


def _unpack(tar: tarfile.TarFile, write: Write, of: object) -> BackupManifest:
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
    manifest = msgspec.json.decode(text, type=BackupManifest)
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
