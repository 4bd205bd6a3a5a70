"""Ways of running several coroutines that asyncio lacks."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter
from types import coroutine
from typing import Any, TypeVar

T = TypeVar("T")


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """Await all the work concurrently, and raise the first failure only when all has ended."""
    if len(work := list(work)) < 2:  # The usual case needs no task.
        return [await each for each in work]
    results = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


@asynccontextmanager
async def running(*jobs: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Run jobs in the background during the `async with` block. A job's failure cancels it."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job()) for job in jobs]
        yield
        for task in tasks:
            task.cancel()


async def uninterrupted(work: Coroutine[Any, Any, None]) -> None:
    """Run `work` to its end, deferring any cancellation of the caller until then."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


@coroutine
def timed(work: Awaitable[T], charge: Callable[[float], object]) -> Generator[Any, Any, T]:
    """Await `work`, and call `charge` with the seconds of each step that it takes on the loop."""
    steps = work.__await__()
    resume = partial(steps.send, None)
    while True:
        began = perf_counter()
        try:
            awaited = resume()
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            charge(perf_counter() - began)
        try:
            resume = partial(steps.send, (yield awaited))
        except BaseException as error:
            resume = partial(steps.throw, error)
