"""A cache of etcd authentication tokens.

etcd cannot renew a token, so the broker logs in again when one is refused. There is a token for
each member, since a member forgets its tokens when it restarts and expires them by its own clock.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable

from headrace_broker.clock import monotonic
from headrace_broker.metadata.stores.etcd_errors import Rejected

_REJECTION_S = 2.0
"""How long to wait before retrying a rejected login. Each attempt costs etcd a bcrypt hash."""


class Tokens:
    """The current token for each etcd endpoint."""

    def __init__(self, log_in: Callable[[str], Awaitable[str]]) -> None:
        """`log_in` returns a token for an endpoint, or "" if none is needed."""
        self._log_in = log_in
        self._tokens: dict[str, str] = {}
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._rejection = ""
        self._rejected_until = 0.0

    async def get(self, endpoint: str) -> str:
        """Return an endpoint's token, logging in if necessary. Concurrent calls share one login."""
        async with self._locks[endpoint]:
            if endpoint not in self._tokens:
                if monotonic() < self._rejected_until:
                    raise Rejected(self._rejection)
                try:
                    self._tokens[endpoint] = await self._log_in(endpoint)
                except Rejected as error:
                    self._rejection, self._rejected_until = str(error), monotonic() + _REJECTION_S
                    raise
            return self._tokens[endpoint]

    def discard(self, endpoint: str, token: str) -> None:
        """Forget a token, unless another call has already replaced it."""
        if self._tokens.get(endpoint) == token:
            del self._tokens[endpoint]

    def clear(self) -> None:
        self._tokens.clear()
