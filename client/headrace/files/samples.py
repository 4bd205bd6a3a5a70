"""Reads collections of small files for a load: WebDataset tars, and folders of images by class."""

import hashlib
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any, Self

import pyarrow as pa

from headrace.errors import DataError
from headrace.files.input import Columns, RowCount, is_wanted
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


def _size(row: Mapping[str, Any], columns: Columns = None) -> int:
    values = (value for name, value in row.items() if is_wanted(name, columns))
    return sum(
        8 if isinstance(v, int) else len(v.encode() if isinstance(v, str) else v) for v in values
    )


class _CheckedHeader(tarfile.TarInfo):
    """A tar header that raises if it is truncated or fails its checksum.

    By default, tarfile silently treats such a header as the end of the archive.
    """

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        is_after_end, archive.is_at_end = getattr(archive, "is_at_end", False), False
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            archive.is_at_end = True
            raise
        except tarfile.HeaderError as error:
            if is_after_end and isinstance(error, tarfile.EmptyHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"it is damaged or cut short ({error})") from None


class WebDatasetFile:
    """An `Input` for a WebDataset tar: adjacent files with one stem are a row, by extension."""

    def __init__(self, file: RawFile, columns: Columns, notes: list[str]) -> None:
        self.name = file.name
        self._wanted = columns
        self._notes = notes
        self._unnamed = 0
        self._file = file
        self._columns = {_KEY: None}

    def survey(self) -> Iterator[RowCount]:
        for row in self._rows():
            self._columns |= dict.fromkeys(row)
            yield RowCount(1, _size(row, self._wanted))
        if self._unnamed:
            self._notes.append(f"left out {self._unnamed} file(s) of {self.name} with no extension")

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
        # Read past the end-of-archive zeros, to reach concatenated archives and the compressor's
        # checksum.
        with (
            self._file.open() as source,
            tarfile.open(
                fileobj=source, mode="r|", tarinfo=_CheckedHeader, ignore_zeros=True
            ) as archive,
        ):
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # Bounds its memory.
                path = PurePosixPath(member.name)
                stem, _, extension = path.name.partition(".")
                if member.isdir() or is_hidden(str(path)):
                    continue
                if not extension:
                    self._unnamed += 1
                elif not member.isfile():
                    raise DataError(
                        f"{path} in {self.name} is a link, not a file; make the archive with "
                        "tar --dereference --hard-dereference"
                    )
                else:
                    content = archive.extractfile(member)
                    yield (
                        str(path.with_name(stem)),
                        extension.lower(),
                        content.read() if content else b"",
                    )


def _type_of(extension: str) -> pa.DataType:
    return _TYPES.get(extension.rpartition(".")[2], pa.binary())


class ImageFolder:
    """An `Input` for images in one folder per class, like torchvision's `ImageFolder`.

    An image's class is its folder at the first level where the images' paths differ.
    """

    def __init__(
        self,
        name: str,
        paths: Iterable[str],
        read: Callable[[str], bytes],
        columns: Columns,
        classes: set[str],
    ) -> None:
        """`classes` is shared by all the folders of a load, so that they agree on the labels."""
        self.name = name
        self._wanted = columns
        self._paths = sorted(paths)
        self._digest = hashlib.sha256()
        self._read = read
        self._depth = _class_depth([path.split("/") for path in self._paths])
        self._classes = classes
        if any(path.count("/") <= self._depth for path in self._paths) and self._depth >= 0:
            raise DataError(f"{name} has images both in class folders and beside them; move them")
        classes.update(map(self._class_of, self._paths))

    def _class_of(self, path: str) -> str:
        return path.split("/")[self._depth] if self._depth >= 0 else PurePosixPath(self.name).stem

    def survey(self) -> Iterator[RowCount]:
        for row in self._rows():
            self._digest.update(f"{row['class']}/{row['path']}/{len(row['image'])}/".encode())
            self._digest.update(row["image"])
            yield RowCount(1, _size(row, self._wanted))

    def digest(self) -> bytes:
        """Return a digest of the images and their paths. Valid only after `survey`."""
        return self._digest.digest()

    def schema(self) -> pa.Schema:
        return pa.schema(
            {"image": pa.binary(), "label": pa.int64(), "class": pa.string(), "path": pa.string()}
        )

    def batches(self) -> Iterator[pa.RecordBatch]:
        return _batched(self._rows(), self.schema())

    def _rows(self) -> Iterator[dict[str, Any]]:
        labels = {name: label for label, name in enumerate(sorted(self._classes))}
        return (
            {
                "image": self._read(path),
                "label": labels[name],
                "class": _text(name),
                "path": _text(path),
            }
            for path, name in zip(self._paths, map(self._class_of, self._paths), strict=True)
        )


def _text(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _class_depth(paths: Sequence[Sequence[str]]) -> int:
    """Return the index of the path component that names the class, or -1 if there is no folder."""
    deepest = max(map(len, paths)) - 2
    return next(
        (n for n in range(deepest) if len({path[n] for path in paths if len(path) > n}) > 1),
        deepest,
    )
