"""Time that passes only when everything waits, so that a seed decides every interleaving."""

import asyncio
from itertools import count
from uuid import UUID

from headrace_broker.clock import use_clock
from headrace_broker.tiers.threads import IoThreads


class Clock:
    def __init__(self):
        self.now = 0.0
        self._ids = count(1)

    def monotonic(self):
        return self.now

    def time_ns(self):
        return int((1_700_000_000 + self.now) * 1e9)

    def new_id(self):
        return UUID(int=next(self._ids))

    def moment(self):
        """Return a time that is later than every earlier one."""
        self.now += 1e-6
        return self.now

    def run(self, work):
        with use_clock(self), asyncio.Runner(loop_factory=lambda: _Loop(self)) as runner:
            return runner.get_loop().run_until_complete(work)


class _Loop(asyncio.BaseEventLoop):
    def __init__(self, clock):
        super().__init__()
        self._clock, self._selector = clock, self

    def time(self):
        return self._clock.now

    def select(self, timeout):
        assert timeout is not None, "everything waits for ever"
        self._clock.now += timeout

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def slow_threads(rng):
    """Return threads that take a while to begin and to answer, and now and then hang."""
    writing = asyncio.Lock()

    async def work(job):
        await asyncio.sleep(rng.expovariate(2000) + 0.2 * (rng.random() < 0.01))
        try:
            return job()
        finally:
            await asyncio.sleep(rng.expovariate(2000))

    async def write(job):
        async with writing:
            return await work(job)

    return IoThreads(write, work)


async def _at_once(job):
    return job()


PROMPT_THREADS = IoThreads(_at_once, _at_once)
