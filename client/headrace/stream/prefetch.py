"""Running iterators ahead of their consumer, in threads that all stop together."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar
from weakref import WeakSet

from headrace.errors import Error

T = TypeVar("T")
R = TypeVar("R")

_EXIT_WAIT_S = 2.0
_STOPPED = "this stream is closed, or a newer loop has taken it over"
_running: "WeakSet[Crew]" = WeakSet()


class Crew:
    """The threads of one pass over a stream."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._queues: WeakSet[_Ahead[object]] = WeakSet()
        self._pid = os.getpid()
        _running.add(self)

    def ahead(self, source: Iterator[T], *, depth: int) -> Iterator[T]:
        """Yield what `source` yields and raise what it raises, at most `depth` items behind it."""
        self.check()
        queue = _Ahead(source, depth, self.stopped)
        self._queues.add(queue)  # type: ignore[arg-type]
        return queue

    def map(self, function: Callable[[T], R], source: Iterator[T], *, threads: int) -> Iterator[R]:
        """Apply a function on a pool of threads, and yield the results in order."""
        pool = ThreadPoolExecutor(threads, "headrace-work")
        try:
            futures = (pool.submit(function, item) for item in source)
            for future in self.ahead(futures, depth=2 * threads):
                yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def check(self) -> None:
        if self.stopped.is_set():
            raise Error(_STOPPED)

    def stop(self, *, wait_s: float = 0) -> None:
        """Drop what was fetched. Each thread ends as soon as its current read does."""
        if self._pid != os.getpid():
            return  # A fork has none of the threads, and their locks may be held for ever.
        self.stopped.set()
        for queue in list(self._queues):
            queue.stop(wait_s)


class _Ahead(Generic[T]):
    def __init__(self, source: Iterator[T], depth: int, stopped: threading.Event) -> None:
        self._depth = depth
        self._stopped = stopped
        self._items: deque[T] = deque()
        self._end: BaseException | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=self._run, args=[source], name="headrace-prefetch", daemon=True
        )
        self._thread.start()

    def _run(self, source: Iterator[T]) -> None:
        try:
            while self._put(next(source)):
                pass
        except BaseException as end:
            with self._changed:
                self._end = StopIteration() if isinstance(end, StopIteration) else end
                self._changed.notify_all()

    def _put(self, item: T) -> bool:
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

    def stop(self, wait_s: float) -> None:
        with self._changed:
            self._items.clear()
            self._changed.notify_all()
        if wait_s:
            self._thread.join(wait_s)


@atexit.register
def _stop_all() -> None:
    """A thread that is still inside pyarrow when the interpreter ends would abort the process."""
    for crew in list(_running):
        crew.stop(wait_s=_EXIT_WAIT_S)
