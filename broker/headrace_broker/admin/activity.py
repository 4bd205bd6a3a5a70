"""Collects every broker's current activity: its status, its recent metrics and its trainers."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from headrace_broker.admin.metrics_history import MetricsHistory, MetricsSample
from headrace_broker.admin.reports import broker_report
from headrace_broker.clock import monotonic
from headrace_broker.errors import ApiError
from headrace_broker.feed.service import Feed
from headrace_broker.feed.trainers import Trainer
from headrace_broker.net.peer_rpc import PeerMethod

_TIMEOUT_S = 1.0


class BrokerActivity(msgspec.Struct):
    """One broker's reply to `gather`."""

    report: dict[str, Any]
    samples: list[MetricsSample] = msgspec.field(name="beats")
    trainers: list[Trainer]


_STATE = PeerMethod[int, BrokerActivity]("state", int, BrokerActivity)


async def gather(feed: Feed, history: MetricsHistory, seconds: int) -> dict[int, BrokerActivity]:
    """Return the activity of each broker that answers in time, by node id."""
    states = {feed.node.id: _state(feed, history, seconds)}
    cluster = feed.node.cluster

    async def ask(id: int) -> None:
        with suppress(ApiError):
            states[id] = await cluster.peers.call(id, _STATE, seconds, timeout_s=_TIMEOUT_S)

    await asyncio.gather(*(ask(id) for id in list(cluster.cache.live) if id not in states))
    return states


def _state(feed: Feed, history: MetricsHistory, seconds: int) -> BrokerActivity:
    samples = list(history.samples)[max(len(history.samples) - seconds, 0) :]
    return BrokerActivity(broker_report(feed.node), samples, feed.trainers.current(now=monotonic()))


def register_handlers(feed: Feed, history: MetricsHistory) -> None:
    async def answer(seconds: int) -> BrokerActivity:
        return _state(feed, history, seconds)

    feed.node.cluster.peers.register_handler(_STATE, answer)
