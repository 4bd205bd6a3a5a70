"""Ties a broker's other data folders, one on each further disk, to its first.

The first folder has the metadata and the journal, and the others have only partitions. A start
without one of them would find those partitions' files gone, and a repair would give them up. So
each other folder has a *tag*, `folder.json`, and the first keeps a copy of it in `folders/ID.json`.
Folders are matched by the tag's id, so they may be moved. The paths in a tag are the latest known.
"""

import os
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import msgspec

from headrace_broker.clock import new_id
from headrace_broker.errors import StartupError, require_version
from headrace_broker.tiers.disk import LocalDisk, replace_file
from headrace_broker.tiers.layout import FolderLayout

VERSION = 1


class FolderTag(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    id: str
    path: str
    first_path: str


def layout_of(paths: Sequence[Path]) -> FolderLayout:
    """Return the layout of a broker's data folders. Raises `StartupError` if two are the same."""
    for one, other in combinations(paths, 2):
        if os.path.realpath(one) == os.path.realpath(other):
            raise StartupError(f"the data folder {other} is given twice; give each once")
    root, *others = map(Path.absolute, paths)
    return FolderLayout(root, others)


def require_first(layout: FolderLayout) -> None:
    if tag := _read(layout.tag):
        raise StartupError(
            f"{layout.root} has only some partitions of the broker in {tag.first_path}; "
            "give that folder first"
        )


def check_others(layout: FolderLayout) -> None:
    """Raise `StartupError` if one of the broker's folders is not given, or another broker's is."""
    require_first(layout)
    expected = _listed(layout)
    for other in layout.others:
        if other.metadata.exists():
            raise StartupError(f"{other.root} is a broker's first data folder; give it first")
        if tag := _read(other.tag):
            _require_own(layout, other, tag, is_listed=expected.pop(tag.id, None) is not None)
    for tag in expected.values():
        raise StartupError(
            f"{layout.root} also keeps partitions in {tag.path}, which is not given or not "
            "mounted; give it after that folder or, if its partitions are moved or lost, remove "
            f"{_listing(layout, tag)}"
        )


def _require_own(
    layout: FolderLayout, other: FolderLayout, tag: FolderTag, *, is_listed: bool
) -> None:
    """Refuse another broker's folder, even if `layout` is a copy of that broker's first."""
    owner = FolderLayout(Path(tag.first_path))
    if owner.root == layout.root.resolve():
        if is_listed or layout.metadata.exists():
            return
        raise StartupError(
            f"{other.root} belongs with {layout.root}, which has no data; mount that disk or, if "
            f"its data is gone for good, delete {other.root}"
        )
    theirs = _listed(owner).get(tag.id)
    if not is_listed or (theirs and Path(theirs.path) == other.root.resolve()):
        raise StartupError(
            f"{other.root} has partitions of the broker in {owner.root}; give that as the first "
            "folder, or leave this one out"
        )


def tag_others(layout: FolderLayout) -> None:
    """Tag the new folders and the moved ones, once `check_others` has passed. Raises `OSError`."""
    for other in layout.others:
        old = _read(other.tag)
        tag = FolderTag(
            id=old.id if old else new_id().hex,
            path=str(other.root.resolve()),
            first_path=str(layout.root.resolve()),
        )
        LocalDisk().make_folder(layout.tags)
        LocalDisk().sync(layout.root)
        # In the other order, a crash between the two would look like an unmounted disk.
        for path in (other.tag, _listing(layout, tag)):
            if _read(path) != tag:
                replace_file(LocalDisk(), path, msgspec.json.encode(tag))


def _listing(layout: FolderLayout, tag: FolderTag) -> Path:
    return layout.tags / f"{tag.id}.json"


def _listed(layout: FolderLayout) -> dict[str, FolderTag]:
    return {tag.id: tag for tag in map(_read, sorted(layout.tags.glob("*.json"))) if tag}


def _read(path: Path) -> FolderTag | None:
    try:
        text = path.read_bytes()
        require_version(msgspec.json.decode(text)["version"], VERSION, of=path)
        return msgspec.json.decode(text, type=FolderTag)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (msgspec.DecodeError, LookupError, TypeError) as error:
        raise StartupError(
            f"{path} is damaged ({error}); copy it back from the other place, since each "
            "folder.json has a copy in the first data folder's folders/"
        ) from error
