"""Gathering what each broker is doing now: its report, its recent rates and its trainers."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from headrace_broker.admin.metrics_history import Beat, Pulse
from headrace_broker.admin.reports import broker_report
from headrace_broker.clock import monotonic
from headrace_broker.errors import Refused
from headrace_broker.feed.service import Feed
from headrace_broker.feed.trainers import Trainer
from headrace_broker.net.peer_rpc import Method

_PATIENCE_S = 1.0


class BrokerActivity(msgspec.Struct):
    report: dict[str, Any]
    beats: list[Beat]
    trainers: list[Trainer]


_STATE = Method[int, BrokerActivity]("state", int, BrokerActivity)


async def gather(feed: Feed, pulse: Pulse, seconds: int) -> dict[int, BrokerActivity]:
    """Return the activity of each broker that answers in time, by node id."""
    states = {feed.node.id: _state(feed, pulse, seconds)}
    cluster = feed.node.cluster

    async def ask(id: int) -> None:
        with suppress(Refused):
            states[id] = await cluster.peers.call(id, _STATE, seconds, timeout_s=_PATIENCE_S)

    await asyncio.gather(*(ask(id) for id in list(cluster.view.live) if id not in states))
    return states


def _state(feed: Feed, pulse: Pulse, seconds: int) -> BrokerActivity:
    beats = list(pulse.beats)[max(len(pulse.beats) - seconds, 0) :]
    return BrokerActivity(broker_report(feed.node), beats, feed.trainers.current(now=monotonic()))


def offer(feed: Feed, pulse: Pulse) -> None:
    async def answer(seconds: int) -> BrokerActivity:
        return _state(feed, pulse, seconds)

    feed.node.cluster.peers.offer(_STATE, answer)
