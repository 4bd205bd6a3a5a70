"""Finds which rows of each `headrace load` a topic already holds, for `--resume`."""

from functools import partial

from headrace.records import loads
from headrace_broker.feed.service import Feed
from headrace_broker.metadata.leader_router import READING_S, LeaderRpc, LedPartitions
from headrace_broker.node import Node

LIST_LOADS = LeaderRpc[loads.Load | None, list[loads.StoredRows]](
    "list-loads", loads.Load | None, list[loads.StoredRows], READING_S
)


async def _list(
    node: Node, led: LedPartitions, detailed: loads.Load | None
) -> list[list[loads.StoredRows]]:
    found = []
    for _, partition in led:
        partition.require_caught_up()
        # Read to the log end offset. A block above the high watermark can still be committed, and
        # would then be stored twice if it were reported missing.
        end_offset = partition.end_offset
        await partition.replicated()
        tables = await partition.tables(partition.log_start_offset, end_offset)
        blocks = zip(tables.statistics, tables.rows, strict=True)
        found.append(await node.storage.threads.work(partial(loads.read_marks, blocks, detailed)))
    return found


def register_handlers(feed: Feed) -> None:
    feed.leaders.register_handler(LIST_LOADS, partial(_list, feed.node))
