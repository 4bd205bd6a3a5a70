"""The route that tells `headrace load --resume` which rows a topic already holds."""

from functools import partial

from aiohttp import web

from headrace.records import loads
from headrace_broker.access.acls import Op, Resource
from headrace_broker.admin.loads import LIST_LOADS
from headrace_broker.metadata.leader_router import parts_of
from headrace_broker.web.calls import HttpCall


async def list_loads(call: HttpCall) -> web.StreamResponse:
    wanted = call.unpacked(loads.LoadQuery)
    may_write = call.caller.may(Op.WRITE, Resource.TOPIC, wanted.topic)
    topic = call.topic(Op.WRITE if may_write else Op.READ, wanted.topic)
    partitions = await call.feed.leaders.ask(LIST_LOADS, parts_of(topic), wanted.detailed)
    return await call.packed(
        await call.node.storage.threads.work(partial(loads.combine, partitions))
    )
