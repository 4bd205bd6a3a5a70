"""The controller: the broker that removes dead brokers from ISRs and elects partition leaders.

When a leader dies, another replica must take over without losing a committed record, even if the
old leader was only paused and later resumes. Brokers hold no vote. They agree through the *metadata
store* (etcd, or SQLite on one host), which each of them watches. Every key there has a *revision*,
and a commit can be made conditional on revisions: a compare-and-swap.

The store holds each partition's replicas, leader, *leader epoch* (raised at every change of
leader), *ISR* (in-sync replicas) and *ELR* (eligible leader replicas, KIP-966). A record is
*committed* once the whole ISR has it and the high watermark has passed it. The ELR holds replicas
whose removal left the ISR below `min.insync.replicas`. The high watermark cannot advance in that
state, so they still have every committed record. The ELR is cleared once the ISR is back at its
minimum. The election rules are pure functions in `metadata/partition_state.py`.

Choosing the controller. Each broker registers in the store under a *lease* (`lease_time`, 3 s by
default), which it renews six times per period. When a lease ends, the store deletes its keys. Any
registered broker that sees no controller key tries to create it under its own lease, and the first
commit wins. The key's revision is the *controller epoch*. If the controller dies, the key goes with
its lease, the others race again, and the winner checks every partition.

Failover:

1. A broker dies, its lease expires, and the store deletes its registration. The controller sees the
   deletion through its watch; it sends no heartbeats of its own.
2. The controller removes the broker from every ISR, and adds it to the ELR wherever the ISR is then
   below its minimum. An ISR may become empty. A partition that the broker led has no leader.
3. The controller elects the first ISR member in replica order or, if the ISR is empty, the first
   running ELR member, which becomes the ISR. Neither choice loses a committed record.
4. The controller commits the result, on condition that neither the controller epoch nor the
   partition's state has changed. If the commit fails, it decides again from the newer state.
5. Each broker sees the new state, saves it in its data folder, and only then leads or follows.

A broker that is shutting down marks its registration as stopping, and is removed in the same way
from each ISR that has another member staying. Every `leader_balance_interval` (30 s by default),
leadership returns to the preferred (first) replica if that is in the ISR and not stopping.

Restarts. Before it registers, a restarted broker revokes its previous lease and gives up what it
led, so that it can lead again only in a new epoch (the sole broker of a cluster keeps its epochs if
it lost nothing). Writes are acknowledged from memory, so a broker whose last run did not stop
cleanly, and whose memory is gone, may have lost acknowledged records. Such a broker also leaves the
ISR and the ELR, and reports where its log now ends.

Unclean election. With an empty ISR and no running ELR member, no available replica is known to be
complete. The candidates rank as follows: replicas that reported a non-empty log, by highest last
epoch and then highest offset; replicas that reported nothing, such as those that fell behind; and
last, those that reported an empty log, or whose log was written under a history of the metadata
store that has since been discarded (`store_recovery.py`). Replicas that report were in the ISR or
the ELR, so they had every committed record until their loss, unlike one that fell behind.

- By default the partition stays leaderless until an ELR member returns. The ELR is empty only
  once all its members have reported, so no report is missed. The controller then waits for a
  replica of the best rank, and elects that one even though unclean election is off.
- With `unclean.leader.election.enable`, or at an operator's request, the best-ranked running
  replica is elected at once.

A replica elected by rank becomes the whole ISR, and `headrace cluster status` reports a possible
loss of records.

Fencing. A broker can be paused past its lease at any step, so safety never depends on a lease.

- A deposed controller can change no partition, because its commits name an old controller epoch.
- A deposed leader can commit no record that a cleanly elected successor lacks, and so cannot
  acknowledge one under `acks=all`. Either its ISR is below the minimum, or it must wait for the
  successor, which has stopped fetching from it. It cannot shrink the ISR to escape the wait,
  because that commit names an old revision of the partition's state. Writes that it accepts under
  `acks=1` may be lost, as in Kafka.
- A leader that cannot renew its lease keeps serving only while every follower in its ISR has
  fetched within the last lease period. So a store outage alone does not stop a partition. A leader
  that is its whole ISR goes on serving.
- Once the old leader sees the new epoch it follows, and truncates what diverges (KIP-101).

Invariants:
- Every member of the ISR or the ELR has every committed record.
- The leader is in the ISR, and a leader epoch has at most one leader.
- No election but an unclean one loses committed records.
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
from headrace_broker.metadata.broker_config import on_config_change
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
"""The longest that the loop sleeps, and so how late a departed broker's address may be removed."""
_LOSSES_LOGGED = 20


class Controller:
    """The controller's loop, which every broker runs and only the elected one acts in.

    Besides electing leaders, the controller completes reassignments, adds replicas to topics that
    follow the default replication factor, and records brokers' addresses (`departures.py`).
    """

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
        on_config_change(cache, self._check_all)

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
        """Check partitions whenever the metadata changes or a rebalance is due, until cancelled."""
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
        """Try to become the controller if there is none; as the controller, check partitions.

        Returns False if a conditional commit failed, so that the step must be repeated.
        """
        cache, node_id = self._cache, self._settings.node_id
        if not cache.controller and node_id in cache.live:
            candidacy = cache.controller.change(None, node_id, self._lease.id)
            await cache.commit(cache.controller.if_unchanged(None), [candidacy])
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
        is_done = not await cache.commit_partition_states(
            changes, cache.controller.if_unchanged(None)
        )
        self._log_unclean_elections(losses)
        await cache.commit_all([cache.partition_states.change(part, None) for part in orphans])
        await cache.commit_all(self._departures.changes(now=monotonic()))
        # Classify topics last, and only until a broker comes or goes, so that no election waits for
        # it. The next step then checks every topic. Otherwise it checks those that this changed.
        names = {cache.names.get(id, "") for id, _ in parts}
        await default_factor.classify(cache, names, is_interrupted=lambda: self._checks_all)
        return is_done

    def _decide(
        self, parts: Collection[TopicIdPartition], balance: bool
    ) -> dict[TopicIdPartition, PartitionState]:
        """Return the new state of each partition that should change."""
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
        """Return the replication factor up to which the controller adds replicas to a topic."""
        if name in INTERNAL:
            return internal_factor(self._settings)
        is_default = self._cache.topics[name].has_default_factor
        return full_default_factor(self._settings) if is_default else 1

    def _widened(self, old: PartitionState, factor: int, *, turn: int) -> PartitionState:
        """Begin a reassignment that adds replicas. `turn` rotates the choice of brokers."""
        racks = {node_id: member.rack for node_id, member in self._cache.members.items()}
        usable = sorted(self._cache.usable_racks())
        start = turn % max(len(usable), 1)
        target = widened(old.replicas, factor, racks, usable[start:] + usable[:start])
        return old if target == old.replicas else replace(old, target=target)

    def _log_unclean_elections(self, decided: Mapping[TopicIdPartition, PartitionState]) -> None:
        """Log an error for the first few of these unclean elections that were committed."""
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
