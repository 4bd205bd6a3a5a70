"""Moving a store's contents to another back end, a file at a time, while runs go on."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from headrace.errors import InvalidArgument
from headrace_flow.contents import fingerprint
from headrace_flow.errors import Damaged, FlowStoreUnavailable
from headrace_flow.store import backends
from headrace_flow.store.backends import S3, Location, StoredCopy
from headrace_flow.store.blobs import OWN, BlobStore
from headrace_flow.store.collection import sweep
from headrace_flow.store.index import Index

_PROBE = "headrace"


class Migrated(msgspec.Struct):
    location: str
    files: int = 0
    size_bytes: int = 0
    damaged: list[str] = []
    """These were forgotten, so that runs make them again."""


def migrate(index: Index, blobs: BlobStore, to: Location) -> Migrated:
    """If it is cut short, everything can still be read, and calling it again finishes it."""
    for (place,) in index.rows("SELECT location FROM locations"):
        with suppress(FlowStoreUnavailable):  # Moving its files will say so, if it has any.
            blobs.ownership.fork_if_shared(backends.backend_at(blobs.decode(place)).sizes())
    location = _prepare(index, blobs, to)
    place = blobs.encode(location)
    with index.transaction():
        index.set("location", place)
        if place != OWN:
            index.run("INSERT OR IGNORE INTO locations VALUES (?)", place)
    report = Migrated(location.url)
    query = "SELECT digest, size_bytes, location, name FROM blobs WHERE location != ? LIMIT 1000"
    while rows := index.rows(query, blobs.encode(blobs.location)):
        for digest, size_bytes, old_place, name in rows:
            old = StoredCopy(blobs.decode(old_place), name)
            try:
                if blobs.move(digest, old):
                    report.files += 1
                    report.size_bytes += size_bytes
            except Damaged as error:
                if blobs.forget(digest, old):
                    report.damaged.append(str(error))
    blobs.ownership.update_keep_lists()
    _leave_others(index, blobs)
    return report


def _prepare(index: Index, blobs: BlobStore, to: Location) -> Location:
    """Each store has a folder or a prefix of its own, since it deletes what it does not know."""
    id = index.get("id")
    if to.url in ("", S3) or to.url.startswith(f"{S3}/"):
        raise InvalidArgument(f"{to.url!r} names no place; give a folder, or s3://BUCKET/PREFIX")
    if to.url.startswith(S3):
        location = replace(to, url=f"{to.url.rstrip('/')}/{id}")
    elif "://" in to.url or to != Location(to.url):
        raise InvalidArgument(f"{to.url!r} is not s3://BUCKET/PREFIX; a folder takes no options")
    elif (folder := Path(os.path.realpath(to.url))) in (index.folder, index.own_contents):
        location = blobs.decode(OWN)
    else:
        location = Location(str(folder / id))
        backends.make_folder(folder / id)
    # Prove that it works before any run is sent there.
    data = msgspec.json.encode(_PROBE)
    probe = backends.write(location, fingerprint(_PROBE), [data], writer=blobs.ownership.writer())
    list(backends.read(probe))
    backends.delete([probe])
    return location


def _leave_others(index: Index, blobs: BlobStore) -> None:
    """Forget the back ends that have nothing left, so that they can be shut down."""
    for (place,) in index.rows("SELECT location FROM locations"):
        if place != blobs.encode(blobs.location):
            sweep(index, blobs, place)
            used = "SELECT location FROM blobs UNION SELECT value FROM settings"
            index.run(
                f"DELETE FROM locations WHERE location = ? AND ? NOT IN ({used})", place, place
            )
