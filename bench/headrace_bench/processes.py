"""Running trials in fresh processes, and measuring their memory.

The processes come from a fork server that has preloaded the slow imports, so they start quickly.
"""

import gc
import multiprocessing
import os
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import psutil
import torch

from headrace.errors import Error
from headrace.process import kill_with_descendants

T = TypeVar("T")

CONTEXT = multiprocessing.get_context("forkserver")
_SAMPLE_EVERY_S = 0.03
_PATIENCE_S = 300


def in_processes(work: Callable[..., T], jobs: list[tuple[Any, ...]]) -> tuple[list[T], float]:
    """Call `work` with each job's arguments, concurrently, each in a process of its own.

    Returns the results, and the peak growth of the processes' combined private memory in MB.
    """
    pipes = [CONTEXT.Pipe() for _ in jobs]
    children = [
        CONTEXT.Process(target=_child, args=(far, work, job))
        for (_, far), job in zip(pipes, jobs, strict=True)
    ]
    ends = [near for near, _ in pipes]
    roots = []
    try:
        for child, (_, far) in zip(children, pipes, strict=True):
            child.start()
            far.close()
            roots.append(psutil.Process(child.pid))
        before = peak = sum(end.recv() for end in ends)
        deadline = time.monotonic() + _PATIENCE_S
        while waiting := [end for end in ends if not end.poll()]:
            peak = max(peak, sum(_private_bytes(root, before // len(roots)) for root in roots))
            if not wait(waiting, _SAMPLE_EVERY_S) and time.monotonic() > deadline:
                raise Error("a trial did not end")
        results = [end.recv() for end in ends]
    except EOFError:
        raise Error("a trial's process died") from None
    finally:
        for root in roots:
            kill_with_descendants(root.pid)
    for failure in results:
        if isinstance(failure, Error):
            raise failure
    return results, (peak - before) / 1e6


def _private_bytes(root: psutil.Process, inherited_bytes: int) -> int:
    """Return the anonymous memory of a process and its children, such as DataLoader workers.

    A forked child starts with `inherited_bytes` of its parent's memory, which is not counted again.
    """
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children()):
            memory = process.memory_info()
            private_bytes = memory.rss - getattr(memory, "shared", 0)
            total += private_bytes if process is root else max(0, private_bytes - inherited_bytes)
    return total


def _child(pipe: Connection, work: Callable[..., Any], job: tuple[Any, ...]) -> None:
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("ignore")
    os.dup2(2, 1)  # Standard output is for the results.
    torch.set_num_threads(1)
    gc.freeze()  # Keep garbage collection from scanning every preloaded module during a trial.
    pipe.send(_private_bytes(psutil.Process(), 0))
    try:
        pipe.send(work(*job))
    except Exception:
        pipe.send(Error(f"a trial failed: {traceback.format_exc(-3)}"))
    pipe.recv()  # Block until the parent kills this process and its workers.
