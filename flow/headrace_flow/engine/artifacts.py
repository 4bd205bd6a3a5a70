"""Exporting a step's outputs or code from the store, to a path or as a download."""

import os
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from headrace.errors import InvalidArgument
from headrace_flow.contents import Content, unpack
from headrace_flow.definition.model import unknown
from headrace_flow.engine.reports import RunView
from headrace_flow.errors import NotFound
from headrace_flow.store.blobs import BlobStore


def find(view: RunView, step: str, output: str | None) -> Content:
    """Return a step's output, or its code if `output` is None.

    Raises `InvalidArgument` or `NotFound`.
    """
    node, blobs = view.node(step), view.store.blobs
    if output is None:
        return blobs.content(node.step.code, f"the code of {node.name}")
    if output not in node.step.outputs:
        raise unknown(f"step {node.name!r}", "output", output, node.step.outputs)
    if not (artifact := (record := view.records[node.name]).outputs.get(output)):
        raise NotFound(f"{node.name} has no outputs in run {view.run.id}: it is {record.status}")
    return blobs.content(artifact.id, f"{node.name}.{output}")


def save(blobs: BlobStore, content: Content, to: Path) -> None:
    """Write a content to a path, where it appears atomically once it is complete.

    A single file may replace a regular file. If anything else is at the path, this raises
    `InvalidArgument`.
    """
    try:
        if os.path.lexists(to) and (content.is_folder or to.is_symlink() or not to.is_file()):
            raise InvalidArgument(f"{to} exists; give a name that does not")
        with tempfile.TemporaryDirectory(dir=to.parent, prefix=".headrace-") as folder:
            unpack(content, whole := Path(folder, "whole"), blobs.read)
            whole.rename(to)
    except OSError as error:
        raise InvalidArgument(f"cannot write {to}: {error.strerror}") from error


def as_one_file(blobs: BlobStore, content: Content, name: str) -> Iterator[bytes]:
    """Yield a file's bytes, or a folder as a tar archive whose top folder is `name`."""
    if not content.is_folder:
        yield from blobs.read(content.files[0].digest)
        return
    for folder in ("", *content.folders):
        entry = tarfile.TarInfo(f"{name}/{folder}")
        entry.type, entry.mode = tarfile.DIRTYPE, 0o755
        yield entry.tobuf()
    for file in content.files:
        entry = tarfile.TarInfo(f"{name}/{file.path}")
        entry.size, entry.mode = file.size_bytes, 0o755 if file.executable else 0o644
        yield entry.tobuf()
        yield from blobs.read(file.digest)
        yield bytes(-file.size_bytes % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
