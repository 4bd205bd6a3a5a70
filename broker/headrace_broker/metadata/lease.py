"""A broker's lease in the metadata store, and the registration that lasts as long as it does.

The lease is the cluster's failure detector: when it expires, the store deletes the registration and
the controller treats the broker as dead. Safety never depends on the lease, since a broker can be
paused past it at any step. It only decides when other brokers stop waiting for this one.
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
    """This broker's lease, and the `BrokerRegistration` that is attached to it."""

    def __init__(self, cache: MetadataCache, node_id: int, *, lease_ms: int) -> None:
        self.id = 0
        self.ttl_s = -(-lease_ms // 1000)
        self._cache = cache
        self._node_id = node_id
        self._renewed_at = 0.0
        self._changing = asyncio.Lock()

    @property
    def has_lapsed(self) -> bool:
        """Whether the lease may have expired, so that other brokers may consider this one dead."""
        return self._cache.store.is_shared and monotonic() - self._renewed_at > self.ttl_s

    @property
    def epoch(self) -> int:
        """The broker epoch: the revision of this broker's registration."""
        return self._cache.live.revision(self._node_id)

    async def evict_last_run(self, registration: BrokerRegistration) -> None:
        """Wait until this node id is unregistered, revoking the lease of this folder's last run.

        A lease taken from another data folder must expire by itself. Raises `StartupError` if it
        does not, since another broker is then running with this node id.
        """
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
        """Take a new lease, and write the registration under it."""
        asked_at = monotonic()
        self._registration = registration
        self.id = await self._cache.store.grant(self.ttl_s)
        await self._announce()
        self._renewed_at = asked_at

    async def _announce(self) -> None:
        """Write the registration, unless the store already has it in this form."""
        live, wanted = self._cache.live, replace(self._registration, lease=self.id)
        async with self._changing:
            if (found := live.get(self._node_id)) and found.run_id != wanted.run_id:
                raise Error(f"another broker, on {found.peer_host}, has taken this one's --node-id")
            if found != wanted:
                change = live.change(self._node_id, wanted, self.id)
                await self._cache.commit(live.if_unchanged(self._node_id), [change])

    async def run(self) -> None:
        """Renew the lease until cancelled, and register again if it expires.

        Returns at once for a single broker, whose lease needs no renewal.
        """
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
        """Begin a controlled shutdown: the controller moves leadership off a stopping broker."""
        self._registration = replace(self._registration, is_stopping=True)
        await self._announce()

    async def leave(self) -> None:
        """Revoke the lease. `run` must have ended, or it would register again."""
        with suppress(StoreUnavailable):  # The lease then expires by itself.
            await self._cache.store.revoke(self.id)
