"""The feed's parts, and their upkeep."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from headrace_broker.feed.chains import Chains, OwnChains
from headrace_broker.feed.footprints import Footprints
from headrace_broker.feed.leaders import Leaders
from headrace_broker.feed.manifest import Manifests
from headrace_broker.feed.own_snapshots import OwnSnapshots
from headrace_broker.feed.reclaiming import Reclaimer
from headrace_broker.feed.sandbox import Sandbox
from headrace_broker.feed.shared_chains import SharedChains
from headrace_broker.feed.shared_snapshots import SharedSnapshots
from headrace_broker.feed.snapshots import Snapshots
from headrace_broker.feed.spans import Spans
from headrace_broker.feed.trainers import Trainers
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node


@dataclass(frozen=True)
class Feed:
    node: Node
    leaders: Leaders
    spans: Spans
    sandbox: Sandbox
    manifests: Manifests
    snapshots: Snapshots
    chains: Chains
    trainers: Trainers = field(default_factory=Trainers)

    @classmethod
    async def open(cls, node: Node) -> Self:
        """This must finish before retention first runs, since it puts the holds in place."""
        work, leaders = node.storage.threads.work, Leaders(node)
        spans, sandbox = Spans(node, leaders), Sandbox()
        common = (node, leaders, spans, sandbox, Manifests(work, leaders, spans, sandbox))
        footprints = Footprints(leaders)
        if cluster := node.cluster:
            shared = SharedSnapshots(node, footprints, cluster, spans)
            return cls(*common, shared, SharedChains(node, cluster, spans))
        own = await work(partial(OwnSnapshots, node, footprints))
        return cls(*common, own, await work(partial(OwnChains, node)))

    async def run(self, *, interval_s: float) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.snapshots.run())
            tasks.create_task(Reclaimer(self.node, self.snapshots).run())
            tasks.create_task(self.sandbox.run())
            while True:
                await asyncio.sleep(interval_s)
                await self.snapshots.tidy()
                await self.chains.expire(before_ms=now_ms() - self.node.settings.snapshot_expiry)
