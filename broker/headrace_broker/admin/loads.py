"""Finding which rows of its loads a topic holds, for `headrace load --resume`."""

from functools import partial

from headrace.records import loads
from headrace_broker.feed.service import Feed
from headrace_broker.metadata.leader_router import READING_S, Led, Question
from headrace_broker.node import Node

LIST_LOADS = Question[loads.Load | None, list[loads.Stored]](
    "list-loads", loads.Load | None, list[loads.Stored], READING_S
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
    feed.leaders.offer(LIST_LOADS, partial(_list, feed.node))
