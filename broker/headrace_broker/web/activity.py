"""The routes that say what is going on now, over all the brokers that answer."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from aiohttp import web

from headrace_broker.access.acls import Op, Resource
from headrace_broker.clock import monotonic
from headrace_broker.errors import Refused
from headrace_broker.feed.service import Feed
from headrace_broker.feed.trainers import Trainer
from headrace_broker.peers.service import Method
from headrace_broker.web.calls import Call
from headrace_broker.web.pulse import MAX_BEATS, Beat, Pulse, combined
from headrace_broker.web.reports import broker_report

_PATIENCE_S = 1.0


class _State(msgspec.Struct):
    report: dict[str, Any]
    beats: list[Beat]
    trainers: list[Trainer]


class _Span(msgspec.Struct, forbid_unknown_fields=True):
    seconds: Annotated[int, msgspec.Meta(ge=0, le=MAX_BEATS)] = 60


_STATE = Method[int, _State]("state", int, _State)


async def report(call: Call) -> web.StreamResponse:
    call.caller.require(Op.DESCRIBE, Resource.CLUSTER)
    states, cluster = await _gather(call, call.query(_Span).seconds), call.node.cluster
    silent = set(cluster.view.members).difference(states)
    return await call.json(
        {
            "is_cluster": not cluster.is_standalone,
            "brokers": [states[id].report for id in sorted(states)],
            "silent": sorted(silent),
            "seconds": combined([each.beats for each in states.values()]),
        }
    )


async def trainers(call: Call) -> web.StreamResponse:
    states = (await _gather(call, 0)).values()
    found = [each for state in states for each in state.trainers if call.caller.sees(each.topic)]
    return await call.json(sorted(found, key=lambda t: (t.topic, t.job, t.rank, t.host, t.pid)))


async def _gather(call: Call, seconds: int) -> dict[int, _State]:
    states = {call.node.id: _state(call.feed, call.pulse, seconds)}
    cluster = call.node.cluster

    async def ask(id: int) -> None:
        with suppress(Refused):
            states[id] = await cluster.peers.call(id, _STATE, seconds, timeout_s=_PATIENCE_S)

    await asyncio.gather(*(ask(id) for id in list(cluster.view.live) if id not in states))
    return states


def _state(feed: Feed, pulse: Pulse, seconds: int) -> _State:
    beats = list(pulse.beats)[max(len(pulse.beats) - seconds, 0) :]
    return _State(broker_report(feed.node), beats, feed.trainers.current(now=monotonic()))


def offer(feed: Feed, pulse: Pulse) -> None:
    async def answer(seconds: int) -> _State:
        return _state(feed, pulse, seconds)

    feed.node.cluster.peers.offer(_STATE, answer)
