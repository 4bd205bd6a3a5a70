"""Who is at work on a store. A holder lives as long as its lock, which no crash leaves behind."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

_ID = re.compile(r"[0-9a-f]{16}")


class Holder:
    def __init__(self, folder: Path) -> None:
        self.id = uuid4().hex[:16]
        self._path = folder / self.id
        while True:
            self._descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o666)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            if os.fstat(self._descriptor).st_nlink:  # Or it was swept before it was locked.
                return
            os.close(self._descriptor)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)


def named_in(folder: Path) -> list[str]:
    """Return the holders that have an entry there. A store may share its folder with a project."""
    return [path.name for path in folder.iterdir() if _ID.fullmatch(path.name)]


def is_live(folder: Path, id: str) -> bool:
    """A dead one's file is removed."""
    try:
        with (path := folder / id).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink(missing_ok=True)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


@contextmanager
def alone(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
