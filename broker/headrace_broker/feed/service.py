"""The feed's parts, and their upkeep."""

import asyncio
from dataclasses import dataclass, field
from typing import Self

from headrace_broker.clock import now_ms
from headrace_broker.feed.follow_log import Chains
from headrace_broker.feed.footprints import Footprints
from headrace_broker.feed.manifest import Manifests
from headrace_broker.feed.reclaiming import Reclaimer
from headrace_broker.feed.sandbox import Sandbox
from headrace_broker.feed.snapshots import Snapshots
from headrace_broker.feed.spans import Spans
from headrace_broker.feed.trainers import Trainers
from headrace_broker.metadata.leader_router import Leaders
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
    def open(cls, node: Node) -> Self:
        """Call this before retention first runs, since it puts the holds in place."""
        leaders, sandbox = Leaders(node.cluster, node.topics), Sandbox()
        spans = Spans(node, leaders)
        manifests = Manifests(node.storage.threads.work, leaders, spans, sandbox)
        snapshots = Snapshots(node, Footprints(leaders), spans)
        return cls(node, leaders, spans, sandbox, manifests, snapshots, Chains(node, spans))

    async def run(self, *, interval_s: float) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.snapshots.table.run())
            tasks.create_task(Reclaimer(self.node, self.snapshots).run())
            tasks.create_task(self.sandbox.run())
            while True:
                await asyncio.sleep(interval_s)
                await self.snapshots.tidy()
                await self.chains.expire(before_ms=now_ms() - self.node.settings.snapshot_expiry)
