"""Running an iterator ahead of its consumer, in a thread."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from headrace.errors import Error

T = TypeVar("T")


class Prefetch(Generic[T]):
    """Yields what `source` yields and raises what it raises, at most `depth` items behind it."""

    def __init__(self, source: Iterator[T], *, depth: int) -> None:
        self._depth = depth
        self._items: deque[T] = deque()
        self._end: BaseException | None = None
        self._changed = threading.Condition()
        threading.Thread(
            target=self._run, args=[source], name="headrace-prefetch", daemon=True
        ).start()

    def _run(self, source: Iterator[T]) -> None:
        try:
            while self._put(next(source)):
                pass
        except BaseException as end:
            with self._changed:
                self._end = self._end or end
                self._changed.notify_all()

    def _put(self, item: T) -> bool:
        with self._changed:
            if self._end is None:
                self._items.append(item)
                self._changed.notify_all()
            self._changed.wait_for(lambda: len(self._items) < self._depth or self._end)
            return self._end is None

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._end)
            if self._items:
                self._changed.notify_all()
                return self._items.popleft()
            assert self._end is not None
            raise self._end

    def close(self) -> None:
        """Drop what was fetched. The thread ends as soon as its current read does."""
        with self._changed:
            self._end = Error("this stream is closed; open a new one")
            self._items.clear()
            self._changed.notify_all()
