"""A stream's control requests to the brokers, with retries across restarts and failovers.

`FeedClient` opens snapshots, loads manifests and tracks the partitions' leaders. `reader.py` reads
the blocks themselves. A `Hold` is a time-limited reservation that stops retention and compaction
from removing a snapshot's records. A background thread renews it, so it expires if the trainer
dies.

Invariants:
- Requests that take or renew a hold are serialised, so a renewal never undoes a later move.
- The renewal thread has no reference to its `Hold`, so collecting a stream releases the hold.
- Only the process that made a hold releases it.
"""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from random import SystemRandom
from typing import Any, NamedTuple, TypeVar
from uuid import UUID, uuid4

import msgspec

from headrace.connection import feed
from headrace.connection.address import Endpoint
from headrace.connection.bootstrap import Bootstrap
from headrace.connection.times import TimeRequest
from headrace.connection.waiting import Watch, cancelled
from headrace.connection.web_client import TIMEOUT_S, WebClient
from headrace.errors import BrokerUnavailable, Error, SnapshotUnavailable, no_leader
from headrace.stream.prefetch import ThreadGroup

T = TypeVar("T")

_RETRY_S = 0.1
_RETRY_IN_CLUSTER_S = 0.25
_COUNT_TIMEOUT_S = 6 * 3600.0
"""Counting a filter's rows can mean reading the whole topic."""
_SHORT_TIMEOUT_S = 2.0
_BROKERS_PER_TRY = 3
"""How many known brokers one retry asks for routes before it bootstraps again."""
_RENEWALS_PER_HOLD = 10
_FOLLOWER_RENEWAL_S = 2.0
"""A following stream's longest renewal interval, so that rows it has passed are soon released."""


class BrokerAddress(NamedTuple):
    """Where one broker serves reads: its HTTP port and its Unix socket."""

    http: Endpoint
    local: feed.LocalSocket
    rack: str = ""


class BrokerEndpoints:
    """The client's routing table for a topic: each broker's address, and each partition's
    leader."""

    def __init__(self, topic: str, routes: feed.Routes, reached: Endpoint) -> None:
        """`reached` is the Kafka address at which this client bootstrapped.

        Brokers may have several listeners. The one most like `reached` is found, and each broker's
        host is taken from its listener at the same index.
        """
        self._topic = topic
        self._leaders, self._followers = routes.leaders, routes.followers
        likeness = [
            (port == reached.port, host in (None, reached.host), -number)
            for broker in routes.brokers.values()
            for number, (host, port) in enumerate(broker.listeners)
        ]
        kind = -max(likeness, default=(0, 0, 0))[2]
        self.by_id = {
            node_id: BrokerAddress(
                Endpoint(
                    broker.listeners[min(kind, len(broker.listeners) - 1)][0] or reached.host,
                    broker.http_port,
                ),
                feed.LocalSocket(broker.socket, routes.ticket, broker.run_id),
                broker.rack,
            )
            for node_id, broker in routes.brokers.items()
        }

    def replicas(self, index: int) -> list[BrokerAddress]:
        """Return the running brokers that may be asked for a partition, with its leader first."""
        if (leader := self._find(index)) is None:
            return []
        followers = self._followers[index] if self._followers else []
        return [leader, *(self.by_id[each] for each in followers if each in self.by_id)]

    @property
    def partitions(self) -> range:
        return range(len(self._leaders))

    def of_partition(self, index: int) -> BrokerAddress:
        if endpoint := self._find(index):
            return endpoint
        raise no_leader(self._topic, index)

    def _find(self, index: int) -> BrokerAddress | None:
        return self.by_id.get(self._leaders[index]) if index < len(self._leaders) else None


class FeedClient:
    """A client of the broker's feed API (`connection/feed.py`) for one topic.

    Any thread may use it. It keeps no connection open, so it also works after a fork or pickling.
    """

    def __init__(self, target: Bootstrap, topic: str, *, reconnect_s: float) -> None:
        self.topic = topic
        self.target = target
        self._reconnect_s = reconnect_s
        self._reached, self._http = target.find()
        self._local = feed.LocalSocket("", b"")
        self.endpoints: BrokerEndpoints | None = None
        """None for a standalone broker, which sends no routes: the bootstrap address is used."""
        self._silent: Endpoint | None = None
        """The last broker that failed to answer, which is tried last."""
        self._last_open: feed.OpenRequest | None = None

    def endpoint(self, partition: int) -> BrokerAddress:
        """Return the address of a partition's leader. Raises `BrokerUnavailable` if it has none."""
        return (
            self.endpoints.of_partition(partition)
            if self.endpoints
            else BrokerAddress(self._http, self._local)
        )

    def watch(self, http: Endpoint) -> Watch | None:
        """Return a liveness probe that tells a busy broker from a frozen one during a long wait.

        Returns None for a standalone broker, since there is no other to fail over to.
        """
        is_alone = self._last_open is not None and self.endpoints is None
        return None if is_alone else partial(self.locate, http)

    def locate(self, http: Endpoint) -> None:
        """Refresh the routing table from one broker. Raises `BrokerUnavailable`."""
        try:
            with closing(
                WebClient(http, self.target.credentials, timeout_s=_SHORT_TIMEOUT_S)
            ) as web:
                data = web.call("GET", "feed", "routes", self.topic)
        except BrokerUnavailable:
            self._silent = http
            raise
        self._adopt(msgspec.msgpack.decode(data, type=feed.Routes | None))

    def _adopt(self, routes: feed.Routes | None) -> None:
        self.endpoints = BrokerEndpoints(self.topic, routes, self._reached) if routes else None

    def with_retries(self, work: Callable[[], T], stopped: threading.Event | None = None) -> T:
        """Call `work`, and retry on `BrokerUnavailable` until `reconnect_s` passes or it is
        stopped.

        The brokers are rediscovered before each retry.
        """
        deadline = None
        while True:
            began = time.monotonic()
            try:
                if deadline is not None:
                    self._find_again()
                return work()
            except BrokerUnavailable:
                # Restart the deadline after a long attempt, such as counting a filter's rows.
                if deadline is None or time.monotonic() - began > 2 * TIMEOUT_S:
                    deadline = time.monotonic() + self._reconnect_s
                pause_s = _RETRY_IN_CLUSTER_S if self.endpoints else _RETRY_S
                if time.monotonic() >= deadline or (stopped or cancelled()).wait(pause_s):
                    raise

    def explain(self, error: SnapshotUnavailable) -> SnapshotUnavailable:
        """Return the most informative error for a read whose rows are gone.

        Renewing the hold may reveal the cause. Otherwise the read's own error is returned.
        """
        try:
            if wanted := self._last_open:
                self._open(wanted)
        except SnapshotUnavailable as cause:
            return cause
        except Error:
            pass
        return error

    def _find_again(self) -> None:
        """Rediscover the brokers after a failure. Ports, sockets and leaders may all have
        changed."""
        known = (
            [endpoint.http for endpoint in self.endpoints.by_id.values()] if self.endpoints else []
        )
        SystemRandom().shuffle(known)  # Vary the broker, since any one may have stale metadata.
        for http in sorted(known, key=lambda each: each == self._silent)[:_BROKERS_PER_TRY]:
            with suppress(BrokerUnavailable):
                self.locate(http)
                self._http = http
                return
        self.target.pass_over()
        self._reached, self._http = self.target.find()
        if wanted := self._last_open:
            self._open(wanted)

    def open(self, wanted: feed.OpenRequest) -> feed.OpenResponse:
        """Take or move a hold, and remember the request so that a reconnection can repeat it."""
        opened = self.with_retries(partial(self._open, wanted))
        self._last_open = msgspec.structs.replace(wanted, snapshot=opened.snapshot)
        snapshot = opened.snapshot
        if wanted.times and not (
            wanted.snapshot or snapshot.times or snapshot.starts == snapshot.ends
        ):
            self.release()
            raise Error("the broker is too old for since and until; upgrade it")
        return opened

    def _open(self, wanted: feed.OpenRequest) -> feed.OpenResponse:
        # Taking a new snapshot of a compacted topic can mean reading the whole topic.
        timeout_s = TIMEOUT_S if wanted.snapshot else _COUNT_TIMEOUT_S
        opened: feed.OpenResponse = self._call("open", wanted, feed.OpenResponse, timeout_s)
        self._local = opened.local
        self._adopt(opened.routes)
        return opened

    def name(self, name: str) -> None:
        """Give the open snapshot a name, unless the name already refers to an unexpired
        snapshot."""
        assert self._last_open
        self.open(msgspec.structs.replace(self._last_open, name=name, naming=True))

    def renew(self, wanted: feed.OpenRequest) -> None:
        """Renew a hold, ignoring failures."""
        self._last_open = wanted
        with suppress(Error):  # A lasting problem is reported by the next read.
            try:
                self._open(wanted)
            except BrokerUnavailable:
                self._find_again()

    def release(self, wanted: feed.OpenRequest | None = None) -> None:
        """End a hold, by default the last that was opened."""
        wanted, self._last_open = wanted or self._last_open, None
        with suppress(Error):  # The hold expires anyway.
            try:
                self._call("close", wanted, None, _SHORT_TIMEOUT_S)
            except BrokerUnavailable:
                if self.endpoints:
                    self._find_again()
                    self._call("close", wanted, None, _SHORT_TIMEOUT_S)

    def tell(self, progress: feed.TrainerProgress) -> None:
        """Send a progress report, best effort. Other requests take care of reconnecting."""
        credentials, body = self.target.credentials, msgspec.msgpack.encode(progress)
        with (
            suppress(Error),
            closing(WebClient(self._http, credentials, timeout_s=_SHORT_TIMEOUT_S)) as web,
        ):
            web.call("POST", "feed", "progress", body=body)

    def lag(self, request: feed.LagRequest) -> feed.Lag:
        lag: feed.Lag = self.with_retries(lambda: self._call("lag", request, feed.Lag))
        return lag

    def manifest(self, request: feed.ManifestRequest) -> feed.Manifest:
        manifest: feed.Manifest = self.with_retries(
            lambda: self._call("manifest", request, feed.Manifest, timeout_s=_COUNT_TIMEOUT_S)
        )
        return manifest

    def follow(self, wanted: feed.FollowRequest, stopped: threading.Event) -> feed.Increment | None:
        """Return an increment of the follow log, or None if none was made within the wait."""
        increment: feed.Increment | None = self.with_retries(
            lambda: self._call("follow", wanted, feed.Increment | None), stopped
        )
        return increment

    def _call(self, route: str, message: object, answer: Any, timeout_s: float = TIMEOUT_S) -> Any:
        http, credentials = self._http, self.target.credentials
        watch = self.watch(http)
        with closing(WebClient(http, credentials, timeout_s=timeout_s, watch=watch)) as web:
            data = web.call("POST", "feed", route, body=msgspec.msgpack.encode(message))
        return msgspec.msgpack.decode(data, type=answer)


class Checkpoints:
    """A following stream's recent checkpoints, whose rows stay held so that the job can resume.

    The trainer's thread writes to this object, and the hold's renewal thread reads it.
    """

    def __init__(self, slot: int, slots: int, delivered: feed.Snapshot) -> None:
        self.slot, self.slots = slot, slots
        self.delivered = delivered
        """The snapshot that a state would have if it were taken now."""
        self._taken: deque[tuple[feed.Snapshot, float]] = deque(maxlen=2)

    def note(self, snapshot: feed.Snapshot) -> None:
        """Record that the trainer has taken or loaded a state with this snapshot."""
        self._taken.append((snapshot, time.monotonic()))

    def member(self, *, saving_s: float, expiry_s: float) -> feed.JobSlot:
        """Return this rank's or worker's slot, with the lowest offsets that a resume could need.

        The latest state is protected for `expiry_s`. The previous one is protected until the latest
        is `saving_s` old, which gives the trainer time to write the latest to disk.
        """
        needed, taken = [self.delivered], list(self._taken)
        age_s = time.monotonic() - taken[-1][1] if taken else 0
        if age_s < expiry_s:
            needed += [snapshot for snapshot, _ in (taken if age_s < saving_s else taken[-1:])]
        offsets = map(min, zip(*(snapshot.starts for snapshot in needed), strict=False))
        return feed.JobSlot(self.slot, self.slots, tuple(offsets))


@dataclass
class _HoldRequest:
    """The state of a hold, kept apart so that the renewal thread does not keep the `Hold` alive."""

    remote: FeedClient
    name: str | None
    follows: bool
    is_handed_over: Callable[[], bool] | None
    times: TimeRequest | None
    token: UUID = field(default_factory=uuid4)
    snapshot: feed.Snapshot | None = None
    """None while nothing is held."""
    checkpoints: Checkpoints | None = None
    hold_s: float = 0
    expiry_s: float = 0
    sending: threading.Lock = field(default_factory=threading.Lock)
    """Locked during a request, so that a renewal never undoes a later move."""

    def message(self, snapshot: feed.Snapshot | None) -> feed.OpenRequest:
        member = None
        if self.checkpoints:
            member = self.checkpoints.member(saving_s=self.hold_s, expiry_s=self.expiry_s)
        topic = self.remote.topic
        return feed.OpenRequest(
            self.token, topic, self.name, snapshot, False, self.follows, member, self.times
        )

    def let_go(self) -> None:
        held, self.snapshot = self.snapshot, None
        if held is not None:
            self.remote.release(self.message(held))


class Hold:
    """A reservation that protects one snapshot at a time, until released or garbage-collected."""

    def __init__(
        self,
        remote: FeedClient,
        name: str | None,
        on_tick: Callable[[], None],
        thread_group: ThreadGroup,
        *,
        follows: bool = False,
        is_handed_over: Callable[[], bool] | None = None,
        times: TimeRequest | None = None,
    ) -> None:
        """`on_tick` runs in the renewal thread, once per renewal interval.

        The hold ends early once `is_handed_over` reports that DataLoader workers have their own
        holds.
        """
        self._request = request = _HoldRequest(remote, name, follows, is_handed_over, times)
        self._on_tick = on_tick
        self.token = request.token
        self.thread_group = thread_group
        """The threads that renew the hold and report progress. Releasing the hold stops them."""
        self._renewing = False
        self.release = weakref.finalize(self, _release, thread_group, os.getpid(), request)

    def take(self, snapshot: feed.Snapshot | None) -> feed.OpenResponse:
        """Hold a snapshot in place of the last. None means the named one, or else a new one."""
        request = self._request
        with request.sending:
            opened = request.remote.open(request.message(snapshot))
            request.snapshot = opened.snapshot
        request.hold_s, request.expiry_s = opened.hold_ms / 1000, opened.expiry_ms / 1000
        if not self._renewing:
            self._renewing = True
            self.thread_group.spawn(
                "hold", partial(_renew, request, self.thread_group.stopped, self._on_tick)
            )
        return opened

    def advance(self, snapshot: feed.Snapshot) -> None:
        """Narrow the hold to a suffix of the held snapshot. The next renewal tells the broker."""
        if self._request.snapshot is not None:
            self._request.snapshot = snapshot

    @property
    def checkpoints(self) -> Checkpoints | None:
        """The checkpoints whose rows are also held, if the stream follows under a name."""
        return self._request.checkpoints

    @checkpoints.setter
    def checkpoints(self, checkpoints: Checkpoints | None) -> None:
        self._request.checkpoints = checkpoints


def _renew(request: _HoldRequest, released: threading.Event, on_tick: Callable[[], None]) -> None:
    every_s = request.hold_s / _RENEWALS_PER_HOLD
    while not released.wait(min(every_s, _FOLLOWER_RENEWAL_S) if request.follows else every_s):
        with request.sending:
            if request.is_handed_over and request.is_handed_over():
                request.checkpoints = None
                request.let_go()
            elif (snapshot := request.snapshot) and not released.is_set():
                request.remote.renew(request.message(snapshot))
        on_tick()


def _release(thread_group: ThreadGroup, pid: int, request: _HoldRequest) -> None:
    if pid == os.getpid():  # A fork must not release its parent's hold.
        thread_group.stopped.set()
        # Wait for any renewal in flight, which could otherwise recreate the hold.
        if request.sending.acquire(timeout=_SHORT_TIMEOUT_S):
            request.sending.release()
        thread_group.stop()
        request.let_go()
