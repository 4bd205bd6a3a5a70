"""Collections of small files as input: WebDataset tar files, and folders of images by class."""

import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from headrace.errors import DataError
from headrace.files.raw import RawFile, is_hidden
from headrace.units import MIB

_BATCH_BYTES = 8 * MIB
_IMAGES = {
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
}
_KEY = "__key__"
_TYPES = dict.fromkeys(["cls", "cls2", "class", "count", "index", "inx", "id"], pa.int64())
_TYPES |= dict.fromkeys(["txt", "text", "transcript", "json"], pa.string())


def is_image(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in _IMAGES


def _batched(rows: Iterable[dict[str, Any]], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    group, group_bytes = [], 0
    for row in rows:
        group.append(row)
        group_bytes += _size(row)
        if group_bytes >= _BATCH_BYTES:
            yield pa.RecordBatch.from_pylist(group, schema)
            group, group_bytes = [], 0
    yield pa.RecordBatch.from_pylist(group, schema)


def _size(row: Mapping[str, Any]) -> int:
    return sum(8 if isinstance(value, int) else len(value) for value in row.values())


class WebDatasetFile:
    """Neighbouring files with one stem are a row, and their extensions are its columns."""

    def __init__(self, file: RawFile) -> None:
        self.name = file.name
        self.largest_row_bytes = 0
        self._file = file
        self._columns = {_KEY: None}

    def survey(self) -> Iterator[int]:
        for row in self._rows():
            self._columns |= dict.fromkeys(row)
            self.largest_row_bytes = max(self.largest_row_bytes, _size(row))
            yield 1

    def schema(self) -> pa.Schema:
        return pa.schema({n: pa.string() if n == _KEY else _type_of(n) for n in self._columns})

    def batches(self) -> Iterator[pa.RecordBatch]:
        return _batched(self._rows(), self.schema())

    def _rows(self) -> Iterator[dict[str, Any]]:
        for key, files in groupby(self._members(), key=lambda member: member[0]):
            row: dict[str, Any] = {_KEY: key}
            for _, extension, data in files:
                kind = _type_of(extension)
                try:
                    if extension in row:
                        raise ValueError("it is there twice")
                    row[extension] = (
                        int(data)
                        if kind == pa.int64()
                        else data.decode()
                        if kind == pa.string()
                        else data
                    )
                except ValueError as error:
                    raise DataError(
                        f"cannot use {key}.{extension} in {self.name} ({error}); mend it"
                    ) from error
            yield row

    def _members(self) -> Iterator[tuple[str, str, bytes]]:
        with self._file.open() as source, tarfile.open(fileobj=source, mode="r|") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                path = PurePosixPath(member.name)
                stem, _, extension = path.name.partition(".")
                if member.isfile() and extension and not is_hidden(str(path)):
                    content = archive.extractfile(member)
                    yield (
                        str(path.with_name(stem)),
                        extension.lower(),
                        content.read() if content else b"",
                    )


def _type_of(extension: str) -> pa.DataType:
    return _TYPES.get(extension.rpartition(".")[2], pa.binary())


class ImageFolder:
    """The first folder in which the images' paths differ names their class."""

    def __init__(
        self, name: str, sizes: Mapping[str, int], read: Callable[[str], bytes], classes: set[str]
    ) -> None:
        """`classes` is shared by all the folders of a load, so that they agree on the labels."""
        self.name = name
        self.largest_row_bytes = max(sizes.values())
        self._paths = sorted(sizes)
        self._read = read
        self._depth = _class_depth([path.split("/") for path in self._paths])
        self._classes = classes
        if any(path.count("/") <= self._depth for path in self._paths) and self._depth >= 0:
            raise DataError(f"{name} has images both in class folders and beside them; move them")
        classes.update(map(self._class_of, self._paths))

    def _class_of(self, path: str) -> str:
        return path.split("/")[self._depth] if self._depth >= 0 else PurePosixPath(self.name).stem

    def survey(self) -> Iterator[int]:
        yield len(self._paths)

    def schema(self) -> pa.Schema:
        return pa.schema(
            {"image": pa.binary(), "label": pa.int64(), "class": pa.string(), "path": pa.string()}
        )

    def batches(self) -> Iterator[pa.RecordBatch]:
        labels = {name: label for label, name in enumerate(sorted(self._classes))}
        rows = (
            {
                "image": self._read(path),
                "label": labels[name],
                "class": _text(name),
                "path": _text(path),
            }
            for path, name in zip(self._paths, map(self._class_of, self._paths), strict=True)
        )
        return _batched(rows, self.schema())


def _text(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _class_depth(paths: Sequence[Sequence[str]]) -> int:
    """Return -1 if no image is in a folder."""
    deepest = max(map(len, paths)) - 2
    return next(
        (n for n in range(deepest) if len({path[n] for path in paths if len(path) > n}) > 1),
        deepest,
    )
