"""The token bucket behind client quotas and replication throttles."""

import asyncio
from contextlib import suppress
from math import inf

from headrace_broker.clock import monotonic


class RateLimit:
    """A token bucket that may go into debt. Whoever charges it waits until the debt is paid."""

    def __init__(self, rate: float, *, burst_s: float) -> None:
        """`rate` is in units a second. An idle bucket saves up `burst_s` of them."""
        self.rate = rate
        self._burst_s = burst_s
        self._paid_at = -inf
        self._queue = asyncio.Lock()

    @property
    def delay_s(self) -> float:
        """How long it takes to pay the debt."""
        return max(self._paid_at - monotonic(), 0.0)

    def charge(self, amount: float) -> float:
        """Use some units, or return them if `amount` is negative. Returns `delay_s`."""
        self._paid_at = max(self._paid_at, monotonic() - self._burst_s) + amount / self.rate
        return self.delay_s

    async def admit(self, amount: float, *, timeout_s: float) -> bool:
        """Wait in turn until there is no debt, then charge. Returns False if that times out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s), self._queue:
                if delay_s := self.delay_s:
                    await asyncio.sleep(delay_s)
                self.charge(amount)
                return True
        return False
