"""Registers this package's calls between brokers."""

from headrace_broker.admin import activity, loads, records
from headrace_broker.backup import leaders as backup_leaders
from headrace_broker.feed.service import Feed
from headrace_broker.web import group_desk, reports
from headrace_broker.web.pulse import Pulse


def register_admin_handlers(feed: Feed, pulse: Pulse) -> None:
    reports.offer(feed.leaders)
    group_desk.offer(feed.node, feed.leaders)
    records.offer(feed)
    loads.offer(feed)
    activity.offer(feed, pulse)
    backup_leaders.offer(feed.node)
