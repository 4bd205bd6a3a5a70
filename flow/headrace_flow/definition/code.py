"""Collecting a step's code: the files that are copied into its working folder before it starts."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from headrace.errors import DataError, InvalidArgument
from headrace_flow.contents import Content, Scanner
from headrace_flow.definition.model import INPUTS, METRICS, OUTPUTS

STORE_MARK = "flow-index.db"
"""The file name of a store's index. A folder that has this file is a store."""
_NEVER_CODE = {"__pycache__", ".git"}
_RESERVED = (INPUTS, OUTPUTS, METRICS)


class CodeReader:
    """A reader for the code of the steps and operations in one TOML file."""

    def __init__(self, file: Path, scanner: Scanner) -> None:
        self._file = file
        self._folder = file.parent
        self._scanner = scanner
        self._seen: dict[tuple[str, ...], Content] = {}

    def read(self, owner: str, patterns: Sequence[str], command: Sequence[str]) -> Content:
        """Return the files that match `patterns`, as one folder. Raises `InvalidArgument`.

        A word of `command` that names a file in the TOML file's folder is included too, since the
        command could not find it otherwise. `owner` names the step or operation in error messages.
        """
        wanted = (*patterns, *filter(self._is_file_here, command))
        if wanted not in self._seen:
            members: dict[str, Path] = {}
            for path in (path for each in wanted for path in self._find(owner, each)):
                if members.setdefault(name := self._name_in_step(path), path) != path:
                    raise InvalidArgument(f"the code of {owner} has two files named {name!r}")
            try:
                self._seen[wanted] = code = self._scanner.gather(members, skip=self._is_excluded)
            except DataError as error:
                raise InvalidArgument(f"in the code of {owner}, {error}") from error
            for name in (*(file.path for file in code.files), *code.folders):
                if name.partition("/")[0] in _RESERVED:
                    raise InvalidArgument(
                        f"the code of {owner} has {name!r}, but a step's folder keeps "
                        f"{', '.join(_RESERVED)} for itself; rename it or leave it out"
                    )
        return self._seen[wanted]

    def _is_file_here(self, word: str) -> bool:
        is_inside = not (word.startswith("/") or ".." in word.split("/"))
        return is_inside and os.path.isfile(self._folder / word)  # noqa: PTH113, as it never raises

    def _find(self, owner: str, pattern: str) -> list[Path]:
        if pattern and os.path.lexists(self._folder / pattern):
            names = [pattern]
        else:
            names = glob.glob(pattern, root_dir=self._folder, recursive=True)  # noqa: PTH207
            names = [name for name in names if not self._is_under_excluded(Path(name))]
        if not names:
            raise InvalidArgument(f"the code {pattern!r} of {owner} is not in {self._folder}")
        return [Path(os.path.normpath(self._folder / name)) for name in names]

    def _is_under_excluded(self, path: Path) -> bool:
        return any(self._is_excluded(self._folder / each) for each in (path, *path.parents[:-1]))

    def _is_excluded(self, path: Path) -> bool:
        """Say whether a path is left out when folders and patterns are expanded.

        The TOML file is left out because editing one step would otherwise change every step's cache
        key.
        """
        is_environment = os.path.lexists(path / "pyvenv.cfg")
        return path == self._file or path.name in _NEVER_CODE or is_environment or is_store(path)

    def _name_in_step(self, path: Path) -> str:
        """Return a path's name in the step's folder. An outside path keeps only its base name."""
        if not path.is_relative_to(self._folder):
            return path.name
        return "/".join(path.relative_to(self._folder).parts)


def is_store(path: Path) -> bool:
    return os.path.lexists(path / STORE_MARK)
