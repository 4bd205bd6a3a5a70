"""The feed's parts, and their upkeep."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Self

from headrace_broker.feed.chains import Chains
from headrace_broker.feed.manifest import Manifests
from headrace_broker.feed.snapshots import Snapshots
from headrace_broker.log.partition import now_ms
from headrace_broker.node import Node


@dataclass(frozen=True)
class Feed:
    node: Node
    snapshots: Snapshots
    chains: Chains
    manifests: Manifests

    @classmethod
    async def open(cls, node: Node) -> Self:
        """This must finish before retention first runs, since it puts the holds in place."""
        work = node.storage.threads.work
        snapshots = await work(partial(Snapshots, node))
        return cls(node, snapshots, Chains(node), Manifests(work))

    async def run(self, *, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            self.snapshots.expire(now_ms())
            await self.snapshots.save()
            await self.chains.expire(before_ms=now_ms() - self.node.settings.snapshot_expiry)
