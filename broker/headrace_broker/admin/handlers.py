"""Registers this package's calls between brokers."""

from headrace_broker.admin import activity, groups, loads, records, reports
from headrace_broker.admin.backup import leaders as backup_leaders
from headrace_broker.admin.metrics_history import Pulse
from headrace_broker.feed.service import Feed


def register_admin_handlers(feed: Feed, pulse: Pulse) -> None:
    reports.offer(feed.leaders)
    groups.offer(feed.node, feed.leaders)
    records.offer(feed)
    loads.offer(feed)
    activity.offer(feed, pulse)
    backup_leaders.offer(feed.node)
