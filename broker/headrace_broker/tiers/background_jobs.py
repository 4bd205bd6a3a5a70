"""Slow jobs that go on in the background, so that whoever needs one may stop waiting for it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass, field

from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError

_RETRY_S = 0.5


@dataclass(eq=False)
class BackgroundJob:
    started_at: float = field(default_factory=monotonic)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    failure: OSError | ApiError | None = None


class BackgroundJobs:
    """Their callers bound their number. They run only while `run` does."""

    def __init__(self) -> None:
        self._known: dict[Hashable, BackgroundJob] = {}
        self._new: asyncio.Queue[Callable[[], Coroutine[None, None, None]]] = asyncio.Queue()

    def start(
        self, name: Hashable, job: Callable[[], Awaitable[object]], then: Callable[[], None]
    ) -> BackgroundJob:
        """Start a job, unless one of that name is under way or has only just failed."""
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
