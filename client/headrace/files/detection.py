"""What each path of a load is: by its first bytes where they say, and otherwise by its name."""

import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Protocol

import pyarrow as pa

from headrace.errors import ColumnNotFound, DataError
from headrace.files import arrow_file, numpy_files, raw
from headrace.files.csv_dialect import CsvOptions, detect_encoding
from headrace.files.csv_file import CsvFile
from headrace.files.csv_types import TypeSurvey, named_type
from headrace.files.jsonl_file import JsonLinesFile, JsonTypes
from headrace.files.parquet_file import ParquetFile
from headrace.files.raw import RawFile
from headrace.files.samples import ImageFolder, WebDatasetFile, is_image

_TAR_MAGIC_AT = 257
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*\{)')


class Input(Protocol):
    name: str

    def survey(self) -> Iterator[int]:
        """Check the file as far as is cheap, yielding counts of rows as it goes."""

    def schema(self) -> pa.Schema:
        """Known once every input has been surveyed."""

    def batches(self) -> Iterator[pa.RecordBatch]: ...


class Detector:
    def __init__(
        self, options: CsvOptions, columns: Sequence[str] | None, stack: ExitStack
    ) -> None:
        self.notes: list[str] = []
        self.csv_types = TypeSurvey(options, self.notes)
        self._json_types = JsonTypes(
            {name: named_type(name, text) for name, text in options.types.items()}
        )
        self._classes: set[str] = set()
        self._options = options
        self._columns = columns
        self._stack = stack
        self._scratch = Path(stack.enter_context(TemporaryDirectory(prefix="headrace-")))

    def open(self, paths: Sequence[Path]) -> list[Input]:
        inputs: list[Input] = []
        # x-0.npy, x-1.npy and y-0.npy, y-1.npy are two columns, in two parts.
        parts: dict[str, dict[str, RawFile]] = {}
        for path in paths:
            with raw.reading(path):
                for found in self._expand(path):
                    if not isinstance(found, RawFile):
                        inputs.append(found)
                    elif not found.head(8).startswith(numpy_files.MAGIC):
                        inputs.append(self._open_file(found))
                    else:
                        stem = PurePosixPath(found.name).name.partition(".")[0]
                        name = re.sub(r"[-_]?\d+$", "", stem) or "data"
                        key = stem.removeprefix(name)
                        while name in parts.setdefault(key, {}):
                            key += "+"
                        parts[key][name] = raw.uncompressed(found, self._scratch)
        return [*inputs, *map(self._open_arrays, parts.values())]

    def _expand(self, path: Path) -> Iterator[Input | RawFile]:
        if path.is_dir():
            found = {str(p.relative_to(path)): p for p in raw.walk(path)}
            sizes = {name: p.stat().st_size for name, p in found.items()}
            if images := self._images(
                str(path.absolute()), sizes, lambda name: found[name].read_bytes()
            ):
                yield images
                return
            if not found or any("/" in name for name in found):
                raise DataError(f"{path} has neither images nor files of its own; name the files")
            for name in sorted(found):
                if not name.startswith("_"):
                    yield from self._expand(found[name])
            return
        file = raw.open_raw(path, self._scratch)
        if not file.head(4).startswith(raw.ZIP_MAGIC):
            yield file
            return
        archive = self._stack.enter_context(zipfile.ZipFile(file.path))
        sizes = raw.zip_members(file.name, archive)
        if images := self._images(file.name, sizes, archive.read):
            yield images
            return
        members = {name: raw.extract(file.name, archive, name, self._scratch) for name in sizes}
        if all(name.endswith(".npy") for name in members):
            yield self._open_arrays({name.removesuffix(".npy"): f for name, f in members.items()})
        else:
            yield from (members[name] for name in sorted(members))

    def _images(
        self, name: str, sizes: Mapping[str, int], read: Callable[[str], bytes]
    ) -> Input | None:
        images = {path: size for path, size in sizes.items() if is_image(path)}
        if 2 * len(images) < len(sizes) or not images:
            return None
        if others := len(sizes) - len(images):
            self.notes.append(f"left out {others} file(s) of {name} that are not images")
        return ImageFolder(name, images, read, self._classes)

    def _open_arrays(self, arrays: Mapping[str, RawFile]) -> Input:
        wanted = {n: file for n, file in arrays.items() if n in (self._columns or arrays)}
        if not wanted and len(arrays) > 1:
            raise ColumnNotFound(
                f"--column names none of the arrays, which are {', '.join(arrays)}"
            )
        return numpy_files.NumpyFiles(wanted or arrays)

    def _open_file(self, file: RawFile) -> Input:
        head, name = file.head(512), file.name.lower()
        if head.startswith(b"PAR1") or name.endswith(".parquet"):
            return ParquetFile(raw.uncompressed(file, self._scratch))
        if head.startswith((arrow_file.FILE_MAGIC, arrow_file.STREAM_MAGIC)):
            return arrow_file.ArrowFile(raw.uncompressed(file, self._scratch))
        if head.startswith(b"ustar", _TAR_MAGIC_AT):
            return WebDatasetFile(file)
        if encoding := self._options.encoding or detect_encoding(head[:64]):
            file = raw.as_utf8(file, encoding, self._scratch)
        if _JSON.match(file.head(512)) or re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", name):
            return JsonLinesFile(file, self._json_types)
        return CsvFile(file, self._options, self.csv_types, self.notes)
