"""A broker's lease, and the registration that lasts as long as it does.

No promise rests on the lease, since a broker can be paused past it at any step. It only decides
when others stop waiting.
"""

import asyncio
import logging
from contextlib import suppress

from msgspec.structs import replace

from headrace.errors import Error
from headrace_broker.clock import monotonic
from headrace_broker.errors import StartupError, warn_seldom
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.records import BrokerRegistration
from headrace_broker.metadata.stores.store import StoreUnavailable

log = logging.getLogger(__name__)

_RENEWALS_PER_LEASE = 6
_RETRY_S = 0.1
_EXPIRY_SLACK_S = 2.0


class BrokerLease:
    def __init__(self, cache: MetadataCache, node_id: int, *, lease_ms: int) -> None:
        self.id = 0
        self.ttl_s = -(-lease_ms // 1000)
        self._cache = cache
        self._node_id = node_id
        self._renewed_at = 0.0
        self._changing = asyncio.Lock()

    @property
    def has_lapsed(self) -> bool:
        """Whether others may by now take this broker for dead."""
        return self._cache.store.is_shared and monotonic() - self._renewed_at > self.ttl_s

    @property
    def epoch(self) -> int:
        return self._cache.live.revision(self._node_id)

    async def evict_last_run(self, registration: BrokerRegistration) -> None:
        """End this data folder's earlier lease. Another folder's must run out by itself."""
        deadline = monotonic() + self.ttl_s + _EXPIRY_SLACK_S
        while found := self._cache.live.get(self._node_id):
            if found.folder_id == registration.folder_id:
                await self._cache.store.revoke(found.lease)
            if monotonic() > deadline:
                raise StartupError(
                    f"broker {self._node_id} is already running, on {found.peer_host}; "
                    "stop it, or choose another --node-id"
                )
            await asyncio.sleep(_RETRY_S / 10)

    async def register(self, registration: BrokerRegistration) -> None:
        asked_at = monotonic()
        self._registration = registration
        self.id = await self._cache.store.grant(self.ttl_s)
        await self._announce()
        self._renewed_at = asked_at

    async def _announce(self) -> None:
        live, wanted = self._cache.live, replace(self._registration, lease=self.id)
        async with self._changing:
            if (found := live.get(self._node_id)) and found.run_id != wanted.run_id:
                raise Error(f"another broker, on {found.peer_host}, has taken this one's --node-id")
            if found != wanted:
                change = live.change(self._node_id, wanted, self.id)
                await self._cache.commit(live.as_seen(self._node_id), [change])

    async def run(self) -> None:
        pause_s = 0.0
        while self._cache.store.is_shared:
            await asyncio.sleep(pause_s)
            asked_at, pause_s = monotonic(), self.ttl_s / _RENEWALS_PER_LEASE
            try:
                if await self._cache.store.renew(self.id):
                    self._renewed_at = asked_at
                    await self._announce()
                else:
                    log.warning("this broker's lease has run out; it is joining again")
                    await self.register(self._registration)
            except StoreUnavailable as error:
                warn_seldom(f"cannot renew this broker's lease: {error}")
                pause_s = _RETRY_S

    async def announce_stop(self) -> None:
        self._registration = replace(self._registration, is_stopping=True)
        await self._announce()

    async def leave(self) -> None:
        """`run` must have ended."""
        with suppress(StoreUnavailable):  # It will run out.
            await self._cache.store.revoke(self.id)
