"""A cluster, as the rest of one of its brokers sees it."""

import asyncio
import hmac
from collections.abc import Mapping
from contextlib import suppress

from headrace_broker.cluster.membership import Membership
from headrace_broker.cluster.placement import NOBODY, Part
from headrace_broker.cluster.view import View
from headrace_broker.errors import Code, Refused
from headrace_broker.peers.handshake import Identity
from headrace_broker.peers.service import Method, Peers
from headrace_broker.settings import Settings
from headrace_broker.stores.store import ABSENT, Put

_REACH = Method[int, None]("reach", int, None)
_PUBLISH_S = 2.0
_ACT_S = 10.0
_PRODUCER_IDS = "producer-ids"
_FIRST_PRODUCER_ID = 2**40
"""Above any that a single broker has handed out before it joins."""


class Cluster:
    def __init__(self, view: View, settings: Settings) -> None:
        """The view must have its charter."""
        self.id, self._secret = view.charter[None].id, view.charter[None].secret
        self.node_id = settings.node_id
        self.view = view
        self.membership = Membership(view, self.node_id, lease_ms=settings.lease_time)
        self.peers = Peers(
            Identity(self.node_id, self.secret_for("peers"), settings), self._address_of
        )
        self.is_cut_off = False
        """Whether it has stopped leading something, for want of word from the others."""
        self.is_settled = asyncio.Event()
        """Set while this broker has acted on every topic and placement in its view."""
        self._has_been_in_sync = False
        self.peers.offer(_REACH, self._act_on)
        view.live.observers.append(self._hang_up_on_the_dead)

    def secret_for(self, purpose: str) -> bytes:
        return hmac.digest(self._secret, purpose.encode(), "sha256")

    def _address_of(self, node_id: int) -> tuple[str, int] | None:
        found = self.view.live.get(node_id)
        return (found.peer_host, found.peer_port) if found else None

    def _hang_up_on_the_dead(self, changed: set[int]) -> None:
        for node_id in changed - self.view.live.keys():
            self.peers.hang_up(node_id)

    def leader_of(self, part: Part) -> int:
        """Raises `Refused`."""
        if (placement := self.view.placement(part)) is None:
            raise Refused(Code.UNKNOWN_TOPIC_ID, "the topic has been deleted, or never existed")
        if placement.leader == NOBODY:
            name = self.view.names[part[0]]
            cause = f"partition {part[1]} of {name!r} has no leader; see `headrace cluster status`"
            raise Refused(Code.LEADER_NOT_AVAILABLE, cause)
        return placement.leader

    def count_lagging(self) -> int:
        """Return how many of its copies are not in sync, or 0 if all have been since it started."""
        if self._has_been_in_sync:
            return 0
        placements = self.view.all_placements().values()
        count = sum(
            each.leader != NOBODY and self.node_id in set(each.replicas).difference(each.in_sync)
            for each in placements
        )
        self._has_been_in_sync = not count
        return count

    async def catch_up(self) -> None:
        """Wait until this broker has acted on every commit that has returned. Raises `Refused`."""
        await self.view.catch_up()
        await self._act_on(0)

    async def _act_on(self, revision: int) -> None:
        await self.view.reach(revision)
        try:
            async with asyncio.timeout(_ACT_S):
                await self.is_settled.wait()
        except TimeoutError:
            raise Refused(Code.REQUEST_TIMED_OUT, "this broker lags its cluster") from None

    async def publish(self) -> None:
        """Wait until this broker has acted on its view, and briefly until all the others have.

        Whoever is then told of a change finds it at any broker that is well.
        """
        await self.tell_the_others()
        await self._act_on(0)

    async def tell_the_others(self) -> None:
        async def tell(node_id: int) -> None:
            with suppress(Refused):
                await self.peers.call(node_id, _REACH, self.view.revision, timeout_s=_PUBLISH_S)

        await asyncio.gather(*map(tell, self.view.live.keys() - {self.node_id}))

    def facts(self, kind: str) -> dict[str, bytes]:
        return {key: value for (its, key), value in self.view.facts.items() if its == kind}

    async def change_facts(self, kind: str, changes: Mapping[str, bytes | None]) -> None:
        facts = self.view.facts
        await self.view.commit_all([facts.change((kind, k), v) for k, v in changes.items()])
        await self.publish()

    async def reserve_producer_ids(self, count: int) -> range:
        store = self.view.store
        while True:
            found = await store.get(_PRODUCER_IDS)
            start = int(found.value) if found and found.value else _FIRST_PRODUCER_ID
            expect = {_PRODUCER_IDS: found.revision if found else ABSENT}
            if await store.commit(expect, [Put(_PRODUCER_IDS, b"%d" % (start + count))]):
                return range(start, start + count)
