"""The route by which `headrace load` learns which rows of its loads a topic holds."""

from functools import partial

from aiohttp import web

from headrace.formats import loads
from headrace_broker.access.acls import Op, Resource
from headrace_broker.feed.leaders import READING_S, Led, Question, parts_of
from headrace_broker.feed.service import Feed
from headrace_broker.node import Node
from headrace_broker.web.calls import Call

_LIST = Question[loads.Load | None, list[loads.Stored]](
    "list-loads", loads.Load | None, list[loads.Stored], READING_S
)


async def list_loads(call: Call) -> web.StreamResponse:
    wanted = call.unpacked(loads.Question)
    may_write = call.caller.may(Op.WRITE, Resource.TOPIC, wanted.topic)
    topic = call.topic(Op.WRITE if may_write else Op.READ, wanted.topic)
    partitions = await call.feed.leaders.ask(_LIST, parts_of(topic), wanted.detailed)
    return await call.packed(
        await call.node.storage.threads.work(partial(loads.combine, partitions))
    )


async def _list(node: Node, led: Led, detailed: loads.Load | None) -> list[list[loads.Stored]]:
    found = []
    for _, partition in led:
        partition.require_caught_up()
        # To the log's end: a block above the high watermark can still be committed, and would
        # then be there twice if it were reported missing.
        end_offset = partition.end_offset
        await partition.replicated()
        tables = await partition.tables(partition.start_offset, end_offset)
        blocks = zip(tables.statistics, tables.rows, strict=True)
        found.append(await node.storage.threads.work(partial(loads.read_marks, blocks, detailed)))
    return found


def offer(feed: Feed) -> None:
    feed.leaders.offer(_LIST, partial(_list, feed.node))
