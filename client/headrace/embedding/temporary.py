"""`TemporaryBroker`: a disposable broker for a test or a notebook."""

import os
import secrets
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from headrace.embedding.child import Child
from headrace.embedding.serving import serve_command, wait_until_ready
from headrace.errors import Error, InvalidArgument
from headrace.process import ProcessTree

_SHARED_MEMORY = Path("/dev/shm")
_HOT_SIZE = "32MiB"  # Half of Docker's default /dev/shm.
_BAD_ARGUMENT = 2


class TemporaryBroker:
    """A real broker on free ports, which is ready for clients when the constructor returns.

    The keyword arguments are settings of `headrace serve`; `HEADRACE_*` variables are not read. The
    broker's process, data and hot tier are removed at `close`, or when this process ends in any
    way. Raises `InvalidArgument` for a bad setting, and `Error` if the broker cannot start.
    """

    address: str
    """The `HOST:PORT` of the Kafka listener, which is the bootstrap address for every client."""
    http_address: str

    def __init__(self, **settings: object) -> None:
        if "data_dir" in settings:
            raise InvalidArgument(
                "a temporary broker deletes its data, so it takes no data_dir; "
                "set TMPDIR to move it, or use `headrace serve` to keep it"
            )
        name, scratch = f"headrace-temporary-{secrets.token_hex(8)}", Path(tempfile.gettempdir())
        usual = _SHARED_MEMORY if _SHARED_MEMORY.is_dir() else scratch
        folders = {
            "data_dir": scratch / f"{name}-data",
            "hot_dir": Path(str(settings.get("hot_dir") or usual)).absolute() / name,
        }
        command = serve_command({"hot_size": _HOT_SIZE, **settings, **folders})
        self._server = _Server(list(folders.values()), command)
        self._close = weakref.finalize(self, self._server.close)
        try:
            self.address, self.http_address = map(str, wait_until_ready(self._server))
        except Error as error:
            self.close()
            if self._server.process.returncode == _BAD_ARGUMENT:
                cause = self.log.strip().rpartition("headrace: ")[2]
                raise InvalidArgument(cause.replace(" in the command line", "")) from error
            raise

    @property
    def log(self) -> str:
        """Everything that the broker has printed. Still readable after `close`."""
        return self._server.log

    def close(self) -> None:
        """Stop the broker and delete its files, and return once both are done."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Server(Child):
    name = "the temporary broker"
    launch = ProcessTree

    def __init__(self, folders: Sequence[Path], command: Sequence[str]) -> None:
        self._owner_pid = os.getpid()
        self._last_log = ""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  Unnamed, so never left behind.
        try:
            # No grace period: a clean shutdown would only flush data that is about to be deleted.
            super().__init__(command, self._file, grace_s=0, scratch=folders)
        except OSError as error:
            self._file.close()
            raise Error(f"cannot use {error.filename}: {error.strerror}") from error

    @property
    def log(self) -> str:
        if self._file.closed:
            return self._last_log
        # Use pread: a plain read would move the file position that the broker writes at.
        fd = self._file.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    def close(self) -> None:
        if os.getpid() == self._owner_pid:  # A forked child must not stop its parent's broker.
            self.stop()
            self._last_log = self.log
            self._file.close()
