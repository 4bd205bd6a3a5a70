"""The script between a temporary broker and its owner, which clears up for an owner that cannot.

    keeper.py OWNER_PID FOLDER... -- COMMAND...

It makes the folders and runs the command. On SIGTERM, or once the owner or the command has ended,
it kills all that the command started and removes the folders. Its status is the command's.
It imports only the standard library, so that it adds little to a start.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

_POLL_S = 0.02
_REMOVAL_TRIES = 100


def keep(owner_pid: int, folders: list[Path], command: list[str]) -> int:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, frame: signals.append(number))
    with ExitStack() as stack:
        for folder in folders:
            folder.mkdir(mode=0o700)
            stack.callback(_remove, folder)
        child = subprocess.Popen(command, process_group=0)
        # Not a pipe's end: the owner's forks, such as a DataLoader's workers, would hold it open.
        while not signals and os.getppid() == owner_pid and child.poll() is None:
            time.sleep(_POLL_S)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # A clean stop would save what is about to go.
        return child.wait()


def _remove(folder: Path) -> None:
    for _ in range(_REMOVAL_TRIES):  # A killed shard may still finish making a file.
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            return
        time.sleep(_POLL_S)


if __name__ == "__main__":
    owner, *rest = sys.argv[1:]
    cut = rest.index("--")
    try:
        sys.exit(keep(int(owner), list(map(Path, rest[:cut])), rest[cut + 1 :]))
    except OSError as error:
        sys.exit(f"cannot use {error.filename}: {error.strerror}")
