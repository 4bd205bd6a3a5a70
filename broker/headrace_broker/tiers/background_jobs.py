"""Single-flight background jobs, which go on even if their callers stop waiting for them."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass, field

from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError

_RETRY_S = 0.5


@dataclass(eq=False)
class BackgroundJob:
    """A handle on a started job, shared by all who wait for it."""

    started_at: float = field(default_factory=monotonic)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    failure: OSError | ApiError | None = None


class BackgroundJobs:
    """A set of named jobs, which run only while `run` does. Callers must bound their number."""

    def __init__(self) -> None:
        self._known: dict[Hashable, BackgroundJob] = {}
        self._new: asyncio.Queue[Callable[[], Coroutine[None, None, None]]] = asyncio.Queue()

    def start(
        self, name: Hashable, job: Callable[[], Awaitable[object]], then: Callable[[], None]
    ) -> BackgroundJob:
        """Start a job, or return the one of that name that is running or has only just failed.

        `then` is called when a job that this call started ends, whether or not it succeeded.
        """
        if background_job := self._known.get(name):
            return background_job
        new = self._known[name] = BackgroundJob()

        async def run() -> None:
            try:
                await job()
            except (OSError, ApiError) as error:
                new.failure = error
            new.ended.set()
            then()
            if new.failure:
                await asyncio.sleep(_RETRY_S)
            del self._known[name]

        self._new.put_nowait(run)
        return new

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                job = await self._new.get()
                tasks.create_task(job())
