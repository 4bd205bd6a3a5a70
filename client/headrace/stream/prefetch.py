"""A stream's background threads: running iterators ahead of their consumers, and stopping them.

A thread that is inside pyarrow when the interpreter exits aborts the process. So every thread of a
stream belongs to a `ThreadGroup`, and both closing the stream and exiting wait until they have
ended. Threads are found by a prefix of their names, which also covers those that a pool is just
starting.
"""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, Generic, TypeVar
from uuid import uuid4
from weakref import WeakSet

from headrace.connection.waiting import Cancellation
from headrace.errors import Error

T = TypeVar("T")
R = TypeVar("R")

_PREFIX = "headrace-stream-"
_STOPPED = "this stream is closed, or a newer loop has taken it over"
_thread_groups: "WeakSet[ThreadGroup]" = WeakSet()


class StreamThreads:
    """All the threads of one stream."""

    def __init__(self) -> None:
        self._prefix = f"{_PREFIX}{uuid4().hex[:8]}-"

    def new_thread_group(self) -> "ThreadGroup":
        return ThreadGroup(self._prefix)

    def join(self) -> None:
        """Stop all of the stream's thread groups, and wait for their threads."""
        _join(self._prefix)


class ThreadGroup:
    """Threads that stop together, such as those of one loop over a stream."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self._cancellation = Cancellation()
        self.stopped = self._cancellation.requested
        self._queues: WeakSet[_PrefetchQueue[Any]] = WeakSet()
        self._pools: WeakSet[ThreadPoolExecutor] = WeakSet()
        self._pid = os.getpid()
        _thread_groups.add(self)

    def spawn(self, role: str, work: Callable[[], None]) -> None:
        """Run `work` in a new thread. `work` must return soon after `stopped` is set."""

        def run() -> None:
            self._cancellation.bind()
            work()

        threading.Thread(target=run, name=self.prefix + role, daemon=True).start()

    def ahead(self, source: Iterator[T], *, depth: int) -> Iterator[T]:
        """Run `source` in a thread, at most `depth` items ahead, and relay its items and errors."""
        self.check()
        self._queues.add(queue := _PrefetchQueue(source, depth, self.stopped))
        self.spawn("prefetch", queue.fill)
        return queue

    def map(
        self, function: Callable[[T], R], source: Iterator[T], *, threads: int, depth: int
    ) -> Iterator[R]:
        """Apply a function on a pool of threads, up to `depth` items ahead, and yield in order."""
        pool = ThreadPoolExecutor(threads, self.prefix + "work", self._cancellation.bind)
        self._pools.add(pool)
        try:
            futures = (pool.submit(function, item) for item in source)
            for future in self.ahead(futures, depth=depth):
                yield future.result()
        except CancelledError:
            self.check()
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def check(self) -> None:
        """Raise `Error` if the group has been stopped."""
        if self.stopped.is_set():
            raise Error(_STOPPED)

    def stop(self) -> None:
        """Discard prefetched items and interrupt socket reads, without waiting for the threads."""
        if self._pid != os.getpid():
            return  # A fork has none of the threads, and their locks may be held for ever.
        self._cancellation.request()
        for queue in list(self._queues):
            queue.stop()
        for pool in list(self._pools):
            pool.shutdown(wait=False, cancel_futures=True)


class _PrefetchQueue(Generic[T]):
    """A bounded queue that one thread fills from an iterator, and another iterates over."""

    def __init__(self, source: Iterator[T], depth: int, stopped: threading.Event) -> None:
        self._source = source
        self._depth = depth
        self._stopped = stopped
        self._items: deque[T] = deque()
        self._end: BaseException | None = None
        self._changed = threading.Condition()

    def fill(self) -> None:
        source, self._source = self._source, iter(())
        try:
            while self._put(next(source)):
                pass
            if isinstance(source, Generator):
                source.close()
        except BaseException as end:
            with self._changed:
                self._end = StopIteration() if isinstance(end, StopIteration) else end
                self._changed.notify_all()

    def _put(self, item: T) -> bool:
        """Queue an item, then wait for room for the next. Returns False once stopped."""
        with self._changed:
            if not self._stopped.is_set():
                self._items.append(item)
                self._changed.notify_all()
            del item
            self._changed.wait_for(lambda: len(self._items) < self._depth or self._stopped.is_set())
            return not self._stopped.is_set()

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._end or self._stopped.is_set())
            if self._stopped.is_set():
                raise Error(_STOPPED)
            if self._items:
                self._changed.notify_all()
                return self._items.popleft()
            assert self._end is not None
            raise StopIteration if isinstance(self._end, StopIteration) else self._end

    def stop(self) -> None:
        with self._changed:
            self._items.clear()
            self._changed.notify_all()


def _join(prefix: str) -> None:
    for thread_group in list(_thread_groups):
        if thread_group.prefix.startswith(prefix):
            thread_group.stop()
    # List the threads again after each join, since an ending thread may have started another.
    while running := [
        thread
        for thread in threading.enumerate()
        if thread.name.startswith(prefix)
        and thread.is_alive()
        and thread is not threading.current_thread()
    ]:
        running[0].join()


atexit.register(_join, _PREFIX)
