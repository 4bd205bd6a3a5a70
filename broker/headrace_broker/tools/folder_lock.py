"""Locking a data folder, so that no broker starts in it while a command works on it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.errors import Error
from headrace_broker.tiers.disk import opened, try_lock
from headrace_broker.tiers.layout import FolderLayout


@contextmanager
def hold(layout: FolderLayout, *, to_change: bool) -> Iterator[None]:
    """Take the data folder's lock for the `with` block. Raises `Error` or `OSError`.

    With `to_change`, this user must own the folder. Without it, nothing is created in the folder,
    not even the lock file.
    """
    if to_change:
        _require_owner(layout)
    elif not layout.lock.exists():
        yield
        return
    with opened(layout.lock, os.O_RDONLY | os.O_CREAT * to_change) as lock:
        if not try_lock(lock):
            raise Error(
                f"{layout.root} is in use by a broker or another command; stop that first. "
                "To check a running broker, restore a backup of it"
            )
        yield


def _require_owner(layout: FolderLayout) -> None:
    owners = {path.stat().st_uid for path in (layout.root, layout.metadata) if path.exists()}
    if len(owners) > 1 or not layout.metadata.exists():
        owners.discard(0)  # A mounted volume is often root's, whoever fills it.
    if others := owners - {os.geteuid()}:
        raise Error(
            f"{layout.root} belongs to user {min(others)}, whose broker could not read the files "
            f"that this would make; run it as that user, as in sudo -u '#{min(others)}'"
        )
