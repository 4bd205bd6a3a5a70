"""Chooses the replica that a trainer reads a partition from.

A replica on the trainer's host comes first, since its blocks can be mapped. Next comes one in the
trainer's rack, and then the leader. A follower may lag or fail, so after any error it is passed
over for a while, and only the leader's errors count.
"""

import os
import time
from uuid import UUID

from headrace.connection.address import Endpoint
from headrace.errors import BrokerUnavailable
from headrace.stream.remote import BrokerAddress, FeedClient
from headrace.stream.transports import LocalTransport

_LAGGING_S = 0.5
_FAILING_S = 30.0


class ReplicaChooser:
    """One stream's knowledge of which brokers are near. Any thread may use it."""

    def __init__(self, remote: FeedClient, *, may_be_local: bool) -> None:
        self._remote, self._may_be_local = remote, may_be_local
        self._rack = os.environ.get("HEADRACE_RACK")
        self._is_local: dict[UUID | None, bool] = {}
        """By a broker's run id, whether its Unix socket can be reached."""
        self._shunned_until: dict[Endpoint, float] = {}

    def choose(self, partition: int) -> BrokerAddress:
        """Return the broker to ask. Raises `BrokerUnavailable` if the partition has no leader."""
        leader, endpoints = self._remote.endpoint(partition), self._remote.endpoints
        followers = endpoints.replicas(partition)[1:] if endpoints else []
        now = time.monotonic()
        usable = [each for each in followers if self._shunned_until.get(each.http, 0) <= now]
        return max([leader, *usable], key=self._nearness) if usable else leader

    def shun(self, follower: BrokerAddress, *, is_lagging: bool) -> None:
        pause_s = _LAGGING_S if is_lagging else _FAILING_S
        self._shunned_until[follower.http] = time.monotonic() + pause_s

    def _nearness(self, broker: BrokerAddress) -> tuple[bool, bool]:
        return self._may_be_local and self._is_on_this_host(broker), broker.rack == self._rack

    def _is_on_this_host(self, broker: BrokerAddress) -> bool:
        if (is_local := self._is_local.get(broker.local.run_id)) is None:
            try:
                LocalTransport(broker.local, self._remote.watch(broker.http)).close()
                is_local = True
            except BrokerUnavailable:
                is_local = False
            self._is_local[broker.local.run_id] = is_local
        return is_local
