"""What a broker acquires before it touches any data: the folders' locks, ports and descriptors."""

import errno
import os
import resource
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from headrace_broker.errors import StartupError
from headrace_broker.tiers.disk import LocalDisk, opened, try_lock
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tiers.other_folders import check_others, layout_of, tag_others

_OPEN_FILES = 65_536


@contextmanager
def claim_folder(
    path: Path, *, otherwise: str = "choose another --data-dir"
) -> Iterator[FolderLayout]:
    """Create a data folder if need be, and lock it for the `with` block. Raises `StartupError`.

    `otherwise` is the advice that the error gives if the folder is in use.
    """
    layout = FolderLayout(path.absolute())
    with ExitStack() as stack:
        try:
            missing = [folder for folder in (path, *path.parents) if not folder.exists()]
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in missing:
                LocalDisk().sync(folder.parent)
            lock = stack.enter_context(opened(layout.lock, os.O_RDWR | os.O_CREAT))
        except OSError as error:
            raise StartupError(
                f"cannot use {path} for data: {error.strerror}; choose another --data-dir"
            ) from error
        if not try_lock(lock):
            owner = os.read(lock, 20).decode(errors="replace")
            raise StartupError(
                f"{path} is in use by another broker (process {owner}); stop it, or {otherwise}"
            )
        # Delete scratch files, so that a start has room even on a full disk.
        for scratch in (layout.reserve, layout.backup):
            LocalDisk().remove(scratch)
        with suppress(OSError):
            os.ftruncate(lock, 0)
            os.write(lock, str(os.getpid()).encode())
        yield layout


@contextmanager
def claim_folders(paths: Sequence[Path]) -> Iterator[FolderLayout]:
    """As `claim_folder`, for all of a broker's data folders, which must belong together."""
    layout = layout_of(paths)
    with ExitStack() as stack:
        try:
            check_others(layout)  # Before anything is created where a disk is not mounted.
            for path in paths:
                stack.enter_context(claim_folder(path))
            tag_others(layout)
            layout.find_partitions(LocalDisk())
        except OSError as error:
            raise StartupError(f"cannot use {error.filename}: {error.strerror}") from error
        yield layout


def require_owner(path: Path) -> None:
    """Raise `StartupError` unless the current user owns the data folder.

    Files are private to their owner, so the broker could not open any that another user created.
    """
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        if (owner := FolderLayout(path).metadata.stat().st_uid) != os.geteuid():
            raise StartupError(f"{path} belongs to user {owner}; run this command as that user")


def claim_port(host: str, port: int, *, flag: str) -> socket.socket:
    """Return a listening socket, preferring IPv4. A `StartupError` names `flag` as the fix."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        return socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::"
        )
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            cause = f"port {port} is taken; stop what is using it, or choose another {flag}"
        elif code == errno.EACCES:
            cause = f"port {port} needs privileges; choose a {flag} above 1023"
        else:
            cause = f"cannot listen on {host!r}; set --host to one of this machine's addresses"
        raise StartupError(cause) from error


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
