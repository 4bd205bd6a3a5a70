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
    """A report of what a migration moved."""

    location: str
    files: int = 0
    size_bytes: int = 0
    damaged: list[str] = []
    """An error message for each damaged file. These files were unindexed, so runs remake them."""


def migrate(index: Index, blobs: BlobStore, to: Location) -> Migrated:
    """Direct new files to a back end, and move all existing files there.

    After an interruption every file can still be read, and calling this again finishes the move.
    """
    for (place,) in index.rows("SELECT location FROM locations"):
        with suppress(FlowStoreUnavailable):  # Moving this back end's files, if any, raises later.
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
    _drop_empty_backends(index, blobs)
    return report


def _prepare(index: Index, blobs: BlobStore, to: Location) -> Location:
    """Validate and test a destination, and return the store's location in it.

    Each store gets a subfolder or prefix named by its id, since garbage collection deletes the
    files there that its own index does not name.
    """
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
    # Test a write, a read and a delete before any run depends on this back end.
    data = msgspec.json.encode(_PROBE)
    probe = backends.write(location, fingerprint(_PROBE), [data], writer=blobs.ownership.writer())
    list(backends.read(probe))
    backends.delete([probe])
    return location


def _drop_empty_backends(index: Index, blobs: BlobStore) -> None:
    """Sweep the old back ends, and unlist the empty ones so that the user can shut them down."""
    for (place,) in index.rows("SELECT location FROM locations"):
        if place != blobs.encode(blobs.location):
            sweep(index, blobs, place)
            used = "SELECT location FROM blobs UNION SELECT value FROM settings"
            index.run(
                f"DELETE FROM locations WHERE location = ? AND ? NOT IN ({used})", place, place
            )
