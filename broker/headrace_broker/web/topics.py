"""The routes that describe the broker and its topics, and that manage snapshots."""

from typing import Any

import msgspec
from aiohttp import web

from headrace.names import check_snapshot_name
from headrace_broker.access.acls import Op, Resource
from headrace_broker.cluster.topics import INTERNAL, Topic
from headrace_broker.errors import Code, Refused
from headrace_broker.web.calls import Call
from headrace_broker.web.reports import broker_report, snapshot_report, topic_reports


class _Pinning(msgspec.Struct):
    pinned: bool | None = None


async def broker(call: Call) -> web.StreamResponse:
    call.caller.require(Op.DESCRIBE, Resource.CLUSTER)
    return await call.json(broker_report(call.node))


async def list_topics(call: Call) -> web.StreamResponse:
    topics, caller = call.node.topics.by_name, call.caller
    names = filter(caller.sees, sorted(topics.keys() - INTERNAL))
    return await call.json(await _reports(call, [topics[name] for name in names]))


async def describe(call: Call) -> web.StreamResponse:
    [report] = await _reports(call, [call.topic(Op.DESCRIBE, call.path["name"])])
    return await call.json(report)


async def _reports(call: Call, topics: list[Topic]) -> list[dict[str, Any]]:
    reports = await topic_reports(call.feed, topics)
    for report in reports:
        if not call.caller.may(Op.DESCRIBE_CONFIGS, Resource.TOPIC, report["name"]):
            report["config"] = {}
    return reports


async def list_snapshots(call: Call) -> web.StreamResponse:
    names = await call.feed.snapshots.names(call.topic(Op.DESCRIBE, call.path["name"]))
    return await call.json([snapshot_report(*pair) for pair in names.items()])


async def change_snapshot(call: Call) -> web.StreamResponse:
    """Any reader may name a snapshot. Keeping it for ever, or taking it from others, is more."""
    method, name, snapshots = call.request.method, call.path["snapshot"], call.feed.snapshots
    pinned = msgspec.json.decode(call.body or b"{}", type=_Pinning).pinned
    topic = call.topic(
        Op.READ if (method, pinned) == ("PUT", None) else Op.ALTER, call.path["name"]
    )
    check_snapshot_name(name)
    if method == "DELETE":
        named = await snapshots.drop(topic, name)
    elif method == "PUT":
        named = await snapshots.name(topic, name)
    elif pinned is None:
        raise Refused(Code.INVALID_REQUEST, 'say whether it is to be "pinned"')
    if method != "DELETE" and pinned is not None:
        named = await snapshots.pin(topic, name, pinned)
    return await call.json(snapshot_report(name, named))
