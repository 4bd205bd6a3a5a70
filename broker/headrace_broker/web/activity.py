"""The routes that report current activity, combined over the brokers that reply in time."""

from typing import Annotated

import msgspec
from aiohttp import web

from headrace_broker.access.acls import Op, Resource
from headrace_broker.admin.activity import gather
from headrace_broker.admin.metrics_history import MAX_SAMPLES, combined
from headrace_broker.web.calls import HttpCall


class _ActivityQuery(msgspec.Struct, forbid_unknown_fields=True):
    seconds: Annotated[int, msgspec.Meta(ge=0, le=MAX_SAMPLES)] = 60


async def report(call: HttpCall) -> web.StreamResponse:
    call.caller.require(Op.DESCRIBE, Resource.CLUSTER)
    states, cluster = (
        await gather(call.feed, call.history, call.query(_ActivityQuery).seconds),
        call.node.cluster,
    )
    silent = set(cluster.cache.members).difference(states)
    return await call.json(
        {
            "is_cluster": not cluster.is_standalone,
            "brokers": [states[id].report for id in sorted(states)],
            "silent": sorted(silent),
            "seconds": combined([each.samples for each in states.values()]),
        }
    )


async def trainers(call: HttpCall) -> web.StreamResponse:
    states = (await gather(call.feed, call.history, 0)).values()
    found = [each for state in states for each in state.trainers if call.caller.sees(each.topic)]
    return await call.json(sorted(found, key=lambda t: (t.topic, t.job, t.rank, t.host, t.pid)))
