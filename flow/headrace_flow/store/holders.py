"""Detecting which users of a store are alive, by file locks.

A *holder* is one open `Store` that runs steps or writes files. It has a random id, and keeps an
exclusive `flock` on a file of that name. Runs, claims, uploads and working folders carry the id.
The kernel releases the lock when the process dies, so a crash is detected without any timeout.
"""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

_ID = re.compile(r"[0-9a-f]{16}")


class Holder:
    """A new holder id, and the lock that shows it to be alive until `close`."""

    def __init__(self, folder: Path) -> None:
        self.id = uuid4().hex[:16]
        self._path = folder / self.id
        while True:
            self._descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o666)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            # Retry if `is_live` took the file for a dead holder's and removed it before the lock.
            if os.fstat(self._descriptor).st_nlink:
                return
            os.close(self._descriptor)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)


def named_in(folder: Path) -> list[str]:
    """Return the holder ids among a folder's entries.

    Other names are ignored, since a store may share its folder with the user's own files.
    """
    return [path.name for path in folder.iterdir() if _ID.fullmatch(path.name)]


def is_live(folder: Path, id: str) -> bool:
    """Say whether a holder still has its lock. A dead holder's file is removed."""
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
    """Hold an exclusive lock on a folder, waiting for it if necessary."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
