"""The controller: the one broker that takes the dead out of partitions, and elects leaders.

Every broker campaigns. Each change is conditional on the revision of the controller's own record,
which is its epoch, so one that was paused past its lease changes nothing.
"""

import asyncio
import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from math import inf

from msgspec.structs import replace

from headrace_broker.clock import monotonic, now_ms
from headrace_broker.controller import default_factor
from headrace_broker.controller.departures import Departures
from headrace_broker.errors import warn_seldom
from headrace_broker.metadata import partition_state as rules
from headrace_broker.metadata.assignment import widened
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.lease import BrokerLease
from headrace_broker.metadata.partition_state import PartitionState, TopicIdPartition
from headrace_broker.metadata.policies import full_default_factor, internal_factor, policy_of
from headrace_broker.metadata.stores.store import StoreUnavailable
from headrace_broker.metadata.topics import INTERNAL
from headrace_broker.settings import Settings

log = logging.getLogger(__name__)

_RETRY_S = 0.05
_MAX_SLEEP_S = 60
"""How late a departed broker's address may be forgotten."""
_LOSSES_LOGGED = 20


class Controller:
    def __init__(self, cache: MetadataCache, lease: BrokerLease, settings: Settings) -> None:
        self._cache = cache
        self._lease = lease
        self._settings = settings
        self._epoch = 0
        self._departures = Departures(cache)
        self._unchecked: set[TopicIdPartition] = set()
        self._checks_all = True
        self._has_work = asyncio.Event()
        for table in (cache.live, cache.members, cache.controller):
            table.observers.append(self._check_all)
        cache.topics.observers.append(lambda names: self._check(cache.parts(names)))
        cache.partition_states.observers.append(self._check)

    @property
    def _is_elected(self) -> bool:
        return self._cache.controller_id == self._settings.node_id

    def _check_all(self, _: object = None) -> None:
        self._checks_all = True
        self._has_work.set()

    def _check(self, parts: Iterable[TopicIdPartition]) -> None:
        if self._is_elected:
            self._unchecked.update(parts)
            self._has_work.set()

    async def run(self) -> None:
        interval_s = (self._settings.leader_balance_interval or inf) / 1000
        balance_at = monotonic() + interval_s
        while True:
            self._has_work.clear()
            if is_due := monotonic() >= balance_at:
                balance_at = monotonic() + interval_s
            try:
                is_done = await self._step(balance=is_due)
            except StoreUnavailable as error:
                warn_seldom(f"the controller cannot reach the cluster's store: {error}")
                is_done = False
            if not is_done:
                self._check_all()
                await asyncio.sleep(_RETRY_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(balance_at - monotonic(), _MAX_SLEEP_S)):
                    await self._has_work.wait()

    async def _step(self, *, balance: bool) -> bool:
        """Say whether all that was decided was also committed."""
        cache, node_id = self._cache, self._settings.node_id
        if not cache.controller and node_id in cache.live:
            claim = cache.controller.change(None, node_id, self._lease.id)
            await cache.commit(cache.controller.as_seen(None), [claim])
            return bool(cache.controller)
        if not self._is_elected:
            return True
        if self._epoch != (epoch := cache.controller.revision(None)):
            self._epoch = epoch
            self._departures.reset()
            log.info("this broker is the controller, in epoch %d", epoch)
        parts = (
            {*cache.parts(), *cache.partition_states}
            if self._checks_all or balance
            else self._unchecked
        )
        self._checks_all, self._unchecked = False, set()
        orphans = [
            part for part in parts if part[0] not in cache.names and part in cache.partition_states
        ]
        changes = self._decide(parts, balance)
        losses = {
            p: n for p, n in changes.items() if n.loss != (cache.partition_state(p) or n).loss
        }
        is_done = not await cache.place(changes, cache.controller.as_seen(None))
        self._report(losses)
        await cache.commit_all([cache.partition_states.change(part, None) for part in orphans])
        await cache.commit_all(self._departures.changes(now=monotonic()))
        # Last, so that no election waits. Each record that this changes is checked again.
        await default_factor.classify(cache, {cache.names.get(id, "") for id, _ in parts})
        return is_done

    def _decide(
        self, parts: Collection[TopicIdPartition], balance: bool
    ) -> dict[TopicIdPartition, PartitionState]:
        cache, settings, now = self._cache, self._settings, now_ms()
        stopping = {node_id for node_id, each in cache.live.items() if each.is_stopping}
        policies = {
            id: policy_of(cache, id, settings) for id in {id for id, _ in parts} & {*cache.names}
        }
        factors = {id: self._least_factor(cache.names[id]) for id in policies}
        changes = {}
        for part in parts:
            if (old := cache.partition_state(part)) is None:
                continue
            new = rules.reconciled(
                old, policies[part[0]], live=cache.live, stopping=stopping, now_ms=now
            )
            if balance and new.replicas[0] not in stopping:
                new = rules.preferred(new)
            if not new.target and len(new.replicas) < factors[part[0]]:
                new = self._widened(new, factors[part[0]], turn=part[0].int + part[1])
            if new != old:
                changes[part] = new
        return changes

    def _least_factor(self, name: str) -> int:
        """Return how many replicas a topic should come to have, if it was made with fewer."""
        if name in INTERNAL:
            return internal_factor(self._settings)
        is_default = self._cache.topics[name].has_default_factor
        return full_default_factor(self._settings) if is_default else 1

    def _widened(self, old: PartitionState, factor: int, *, turn: int) -> PartitionState:
        """Begin a move that adds replicas. `turn` spreads partitions over the brokers."""
        racks = {node_id: member.rack for node_id, member in self._cache.members.items()}
        usable = sorted(self._cache.usable_racks())
        start = turn % max(len(usable), 1)
        target = widened(old.replicas, factor, racks, usable[start:] + usable[:start])
        return old if target == old.replicas else replace(old, target=target)

    def _report(self, decided: Mapping[TopicIdPartition, PartitionState]) -> None:
        cache = self._cache
        made = (
            (p, n) for p, n in decided.items() if (cache.partition_state(p) or n).loss == n.loss
        )
        for (topic_id, index), new in islice(made, _LOSSES_LOGGED):
            log.error(
                "%s-%d may have lost acknowledged records: no replica is known to have them all, "
                "and broker %d leads with what it has; see `headrace cluster status`",
                cache.names.get(topic_id),
                index,
                new.leader,
            )
