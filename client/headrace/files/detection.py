"""Detects the format of each path in a load: by its magic bytes if any, otherwise by its name."""

import hashlib
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from headrace.errors import ColumnNotFound, DataError, InvalidArgument
from headrace.files import arrow_file, excel, hive, numpy_files, parquet_file, raw
from headrace.files.csv_dialect import CsvOptions, detect_encoding
from headrace.files.csv_file import CsvFile
from headrace.files.csv_types import TypeInference, named_type
from headrace.files.input import Input
from headrace.files.json_file import JsonFile, JsonTypes
from headrace.files.raw import RawFile
from headrace.files.samples import ImageFolder, WebDatasetFile, is_image

_TAR_MAGIC_AT = 257
_OLE_MAGIC = b"\xd0\xcf\x11\xe0"
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*\{)')


class Detector:
    """A factory that turns a load's paths into `Input`s, expanding folders and archives.

    The detector also holds what the inputs share: inferred types, image classes, notes for the
    user, and a scratch folder that is removed when `stack` closes.
    """

    def __init__(
        self, options: CsvOptions, columns: Sequence[str] | None, stack: ExitStack
    ) -> None:
        self.notes: list[str] = []
        self.csv_types = TypeInference(options, self.notes)
        self.partition_types = hive.partition_types(options)
        self.paths: list[Path] = []
        """The path of each file and each folder of images, in load order."""
        self._digests: list[Callable[[], bytes]] = []
        self._partitions: dict[str, list[str | None]] = {}
        self._has_workbook = False
        self._int96_times = parquet_file.Int96Times()
        self._json_types = JsonTypes(
            {name: named_type(name, text) for name, text in options.types.items()}, columns or None
        )
        self._classes: set[str] = set()
        self._options = options
        self._columns = columns
        self._stack = stack
        self._scratch = Path(stack.enter_context(TemporaryDirectory(prefix="headrace-")))

    def open(self, paths: Sequence[Path]) -> list[Input]:
        inputs: list[Input] = []
        # Group .npy files by suffix: x-0.npy, y-0.npy, x-1.npy and y-1.npy are the columns x and y,
        # in two parts.
        parts: dict[str, dict[str, RawFile]] = {}
        for path in paths:
            with raw.reading(path):
                for found in self._expand(path):
                    if not isinstance(found, RawFile):
                        inputs.append(found)
                    elif not found.head(8).startswith(numpy_files.MAGIC):
                        inputs.append(self._partitioned(self._open_file(found)))
                    else:
                        stem = PurePosixPath(found.name).name.partition(".")[0]
                        name = re.sub(r"[-_]?\d+$", "", stem) or "data"
                        key = f"{hive.partition_values(found.name)}{stem.removeprefix(name)}"
                        while name in parts.setdefault(key, {}):
                            key += "+"
                        parts[key][name] = raw.uncompressed(found, self._scratch)
        if self._options.sheet is not None and not self._has_workbook:
            raise InvalidArgument("--sheet is for .xlsx files, and these are none; leave it out")
        inputs += map(self._open_arrays, parts.values())
        hive.survey_partitions(self._partitions, self.partition_types)
        if keys := ", ".join(map(repr, self._partitions)):
            self.notes.append(f"took the column(s) {keys} from the names of folders")
        return inputs

    def digest(self) -> bytes:
        """Return a digest of the inputs' bytes and Hive partition values. Call after the survey."""
        return hashlib.sha256(b"".join(digest() for digest in self._digests)).digest()

    def _expand(self, path: Path) -> Iterator[Input | RawFile]:
        """Yield what is at a path: an `Input`, or a `RawFile` whose format is still unknown."""
        if not path.is_dir():
            file = raw.open_raw(path, self._scratch)
            self.paths.append(path)
            self._digests.append(file.digest)
            yield from self._unpack(file)
            return
        found = {str(p.relative_to(path)): p for p in raw.walk(path)}
        if images := self._images(str(path.absolute()), found, lambda n: found[n].read_bytes()):
            self.paths.append(path)
            yield images
            return
        for name in _data_files(path, found):
            with raw.reading(found[name]):
                yield from self._expand(found[name])

    def _unpack(self, file: RawFile) -> Iterator[Input | RawFile]:
        """Yield the contents of a zip archive (or .xlsx or .npz), or any other file as it is."""
        if not file.head(4).startswith(raw.ZIP_MAGIC):
            yield file
            return
        file = raw.uncompressed(file, self._scratch)
        archive = self._stack.enter_context(zipfile.ZipFile(file.path))
        if excel.is_workbook(archive):
            archive.close()
            yield self._partitioned(self._open_workbook(file))
            return
        names = raw.zip_members(file.name, archive)
        if images := self._images(file.name, names, archive.read):
            yield images
            return
        members = {name: raw.extract(file.name, archive, name, self._scratch) for name in names}
        archive.close()
        if all(name.endswith(".npy") for name in members):
            yield self._open_arrays({name.removesuffix(".npy"): f for name, f in members.items()})
            return
        for name, member in sorted(members.items()):
            if name.lower().endswith(".xlsx"):
                yield self._partitioned(self._open_workbook(member))
            elif PurePosixPath(name).name != "_SUCCESS":
                yield member

    def _images(
        self, name: str, paths: Collection[str], read: Callable[[str], bytes]
    ) -> Input | None:
        """Return an `ImageFolder` if at least half of `paths` are images, and otherwise None."""
        images = list(filter(is_image, paths))
        if 2 * len(images) < len(paths) or not images:
            return None
        if others := len(paths) - len(images):
            self.notes.append(f"left out {others} file(s) of {name} that are not images")
        folder = ImageFolder(name, images, read, self._columns, self._classes)
        self._digests.append(folder.digest)
        return folder

    def _partitioned(self, file: Input, path: str | None = None) -> Input:
        if not (values := hive.partition_values(path or file.name)):
            return file
        for key, value in values.items():
            self._partitions.setdefault(key, []).append(value)
        self._digests.append(repr(values).encode)
        return hive.Partitioned(file, values, self.partition_types)

    def _open_workbook(self, file: RawFile) -> Input:
        self._has_workbook = True
        sheet = excel.read_sheet(file, self._options, self._scratch, self.notes)
        options = replace(self._options, delimiter=",", decimal=".")
        return CsvFile(
            sheet.csv, options, self._columns, self.csv_types, self.notes, sheet.numerals
        )

    def _open_arrays(self, arrays: Mapping[str, RawFile]) -> Input:
        wanted = {n: file for n, file in arrays.items() if n in (self._columns or arrays)}
        if not wanted and len(arrays) > 1:
            raise ColumnNotFound(
                f"--column names none of the arrays, which are {', '.join(arrays)}"
            )
        self._digests.append(repr(list(arrays)).encode)
        first = next(iter(arrays.values()))
        return self._partitioned(numpy_files.NumpyFiles(wanted or arrays), first.name)

    def _open_file(self, file: RawFile) -> Input:
        head, name, columns = file.head(512), file.name.lower(), self._columns
        if parquet_file.is_parquet(file) or name.endswith(".parquet"):
            file = raw.uncompressed(file, self._scratch)
            return parquet_file.ParquetFile(file, columns, self._int96_times)
        if head.startswith((arrow_file.FILE_MAGIC, arrow_file.STREAM_MAGIC)):
            return arrow_file.ArrowFile(raw.uncompressed(file, self._scratch), columns)
        if head.startswith(b"ustar", _TAR_MAGIC_AT):
            return WebDatasetFile(file, columns, self.notes)
        if head.startswith(_OLE_MAGIC):
            raise DataError(
                f"{file.name} is an .xls workbook, or has a password; save it as a plain .xlsx"
            )
        if encoding := self._options.encoding or detect_encoding(head[:64]):
            file = raw.as_utf8(file, encoding, self._scratch)
        if _JSON.match(file.head(512)) or re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", name):
            return JsonFile(file, columns, self._json_types, self._options.orient)
        return CsvFile(file, self._options, columns, self.csv_types, self.notes)


def _data_files(folder: Path, names: Collection[str]) -> list[str]:
    """Return the files in a folder and its Hive partitions, skipping names such as _SUCCESS."""
    if (folder / "_delta_log").exists():
        raise DataError(
            f"{folder} is a Delta table, whose files include deleted rows; export it to Parquet"
        )
    kept = []
    for name in sorted(names):
        *folders, file = name.split("/")
        others = [each for each in folders if not hive.is_partition(each)]
        if any(each.startswith("_") for each in (*others, file)):
            continue
        if others:
            raise DataError(
                f"{folder} has the folder {others[0]!r}, which is neither a class of images nor a "
                "partition such as year=2024; name the files"
            )
        kept.append(name)
    if not kept:
        raise DataError(f"{folder} has neither images nor files of its own; name the files")
    return kept
