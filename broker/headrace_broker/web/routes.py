"""The routes under /api/v1/. Each needs the rights that Kafka asks for the same thing."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from headrace_broker.web import backup, cluster, feed, groups, topics
from headrace_broker.web.calls import Call

Route = Callable[[Call], Awaitable[web.StreamResponse]]

_SNAPSHOT = "topics/{name}/snapshots/{snapshot:[^/]+}"
_GROUP = "groups/{name:[^/]+}"

ROUTES: dict[tuple[str, str], Route] = {
    ("GET", "broker"): topics.broker,
    ("GET", "backup"): backup.download,
    ("GET", "cluster"): cluster.status,
    ("POST", "cluster/rebalance"): cluster.rebalance,
    ("POST", "cluster/drain"): cluster.drain,
    ("POST", "cluster/undrain"): cluster.undrain,
    ("POST", "cluster/remove"): cluster.remove,
    ("GET", "topics"): topics.list_topics,
    ("GET", "topics/{name}"): topics.describe,
    ("GET", "topics/{name}/snapshots"): topics.list_snapshots,
    ("PUT", _SNAPSHOT): topics.change_snapshot,
    ("PATCH", _SNAPSHOT): topics.change_snapshot,
    ("DELETE", _SNAPSHOT): topics.change_snapshot,
    ("GET", "groups"): groups.list_groups,
    ("GET", _GROUP): groups.describe,
    ("DELETE", _GROUP): groups.delete,
    ("PUT", f"{_GROUP}/offsets"): groups.reset,
    ("GET", "feed/schemas/{name}"): feed.schemas,
    ("GET", "feed/routes/{name}"): feed.routes,
    ("POST", "feed/open"): feed.open_snapshot,
    ("POST", "feed/close"): feed.close_snapshot,
    ("POST", "feed/follow"): feed.follow,
    ("POST", "feed/manifest"): feed.manifest,
    ("POST", "feed/read"): feed.read,
}
