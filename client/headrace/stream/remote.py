"""A stream's dealings with its brokers, other than reading blocks. They outlast a failover."""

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
from headrace.connection.waiting import Watch, cancelled
from headrace.connection.web_client import TIMEOUT_S, WebClient
from headrace.errors import BrokerUnavailable, Error, SnapshotUnavailable, no_leader
from headrace.stream.prefetch import ThreadGroup

T = TypeVar("T")

_RETRY_S = 0.1
_RETRY_IN_CLUSTER_S = 0.25
_COUNT_TIMEOUT_S = 6 * 3600.0
"""Counting a filter's rows can mean reading the whole topic."""
_BRIEF_S = 2.0
_BROKERS_PER_TRY = 3
_RENEWALS_PER_HOLD = 10
_FOLLOWER_RENEWAL_S = 2.0
"""At most, so that the broker soon hears what a follower no longer needs."""


class BrokerAddress(NamedTuple):
    http: Endpoint
    local: feed.LocalSocket


class BrokerEndpoints:
    """Where a stream finds each of a cluster's brokers."""

    def __init__(self, topic: str, routes: feed.Routes, reached: Endpoint) -> None:
        """Brokers are taken by the same kind of listener as the Kafka address that was reached."""
        self._topic = topic
        self._leaders = routes.leaders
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
            )
            for node_id, broker in routes.brokers.items()
        }

    def of_leaders(self) -> list[BrokerAddress]:
        return [self.by_id[node_id] for node_id in sorted(self.by_id.keys() & self._leaders)]

    def of_partition(self, index: int) -> BrokerAddress:
        if endpoint := self._find(index):
            return endpoint
        raise no_leader(self._topic, index)

    def leads(self, endpoint: BrokerAddress, index: int) -> bool:
        return self._find(index) is endpoint

    def _find(self, index: int) -> BrokerAddress | None:
        return self.by_id.get(self._leaders[index]) if index < len(self._leaders) else None


class FeedClient:
    """Any thread may use it. It keeps no connection, so a fork or a pickle of it works too."""

    def __init__(self, target: Bootstrap, topic: str, *, reconnect_s: float) -> None:
        self.topic = topic
        self.target = target
        self._reconnect_s = reconnect_s
        self._reached, self._http = target.find()
        self._local = feed.LocalSocket("", b"")
        self.endpoints: BrokerEndpoints | None = None
        """None for a single broker."""
        self._silent: Endpoint | None = None
        self._last_open: feed.OpenRequest | None = None

    def endpoint(self, partition: int) -> BrokerAddress:
        """Raises `BrokerUnavailable` if the partition has no leader."""
        return (
            self.endpoints.of_partition(partition)
            if self.endpoints
            else BrokerAddress(self._http, self._local)
        )

    def watch(self, http: Endpoint) -> Watch | None:
        """Return what tells a broker that is at work from a frozen one, if there are others."""
        is_alone = self._last_open is not None and self.endpoints is None
        return None if is_alone else partial(self.locate, http)

    def locate(self, http: Endpoint) -> None:
        """Take one broker's word for who leads what. Raises `BrokerUnavailable`."""
        try:
            with closing(WebClient(http, self.target.credentials, timeout_s=_BRIEF_S)) as web:
                data = web.call("GET", "feed", "routes", self.topic)
        except BrokerUnavailable:
            self._silent = http
            raise
        self._adopt(msgspec.msgpack.decode(data, type=feed.Routes | None))

    def _adopt(self, routes: feed.Routes | None) -> None:
        self.endpoints = BrokerEndpoints(self.topic, routes, self._reached) if routes else None

    def patiently(self, work: Callable[[], T], stopped: threading.Event | None = None) -> T:
        """Repeat `work` while a broker is away, for as long as a restart may take."""
        deadline = None
        while True:
            began = time.monotonic()
            try:
                if deadline is not None:
                    self._find_again()
                return work()
            except BrokerUnavailable:
                if deadline is None or time.monotonic() - began > 2 * TIMEOUT_S:  # A long count.
                    deadline = time.monotonic() + self._reconnect_s
                pause_s = _RETRY_IN_CLUSTER_S if self.endpoints else _RETRY_S
                if time.monotonic() >= deadline or (stopped or cancelled()).wait(pause_s):
                    raise

    def explain(self, error: SnapshotUnavailable) -> SnapshotUnavailable:
        """Return why rows have gone, if a renewal can tell, or else the error of the read."""
        try:
            if wanted := self._last_open:
                self._open(wanted)
        except SnapshotUnavailable as cause:
            return cause
        except Error:
            pass
        return error

    def _find_again(self) -> None:
        """Ports, sockets and leaders may all have changed."""
        known = (
            [endpoint.http for endpoint in self.endpoints.by_id.values()] if self.endpoints else []
        )
        SystemRandom().shuffle(known)  # Not always the same one, since it may itself be behind.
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
        opened = self.patiently(partial(self._open, wanted))
        self._last_open = msgspec.structs.replace(wanted, snapshot=opened.snapshot)
        return opened

    def _open(self, wanted: feed.OpenRequest) -> feed.OpenResponse:
        # In a cluster, taking a snapshot of a compacted topic can mean reading it.
        timeout_s = TIMEOUT_S if wanted.snapshot else _COUNT_TIMEOUT_S
        opened: feed.OpenResponse = self._call("open", wanted, feed.OpenResponse, timeout_s)
        self._local = opened.local
        self._adopt(opened.routes)
        return opened

    def name(self, name: str) -> None:
        """Give the snapshot that is open a name, unless that is taken."""
        assert self._last_open
        self.open(msgspec.structs.replace(self._last_open, name=name, naming=True))

    def renew(self, wanted: feed.OpenRequest) -> None:
        self._last_open = wanted
        with suppress(Error):  # Whatever is wrong, a read will meet it and say so.
            try:
                self._open(wanted)
            except BrokerUnavailable:
                self._find_again()

    def release(self, wanted: feed.OpenRequest | None = None) -> None:
        """End a hold, by default the last that was opened."""
        wanted, self._last_open = wanted or self._last_open, None
        with suppress(Error):  # The hold will run out by itself.
            try:
                self._call("close", wanted, None, _BRIEF_S)
            except BrokerUnavailable:
                if self.endpoints:
                    self._find_again()
                    self._call("close", wanted, None, _BRIEF_S)

    def tell(self, progress: feed.TrainerProgress) -> None:
        """Nothing depends on its arriving, so it leaves a broker that is away to the others."""
        credentials, body = self.target.credentials, msgspec.msgpack.encode(progress)
        with (
            suppress(Error),
            closing(WebClient(self._http, credentials, timeout_s=_BRIEF_S)) as web,
        ):
            web.call("POST", "feed", "progress", body=body)

    def manifest(self, snapshot: feed.Snapshot, query: feed.Query) -> feed.Manifest:
        survey = feed.ManifestRequest(snapshot, query)
        manifest: feed.Manifest = self.patiently(
            lambda: self._call("manifest", survey, feed.Manifest, timeout_s=_COUNT_TIMEOUT_S)
        )
        return manifest

    def follow(self, wanted: feed.FollowRequest, stopped: threading.Event) -> feed.Increment | None:
        link: feed.Increment | None = self.patiently(
            lambda: self._call("follow", wanted, feed.Increment | None), stopped
        )
        return link

    def _call(self, route: str, message: object, answer: Any, timeout_s: float = TIMEOUT_S) -> Any:
        http, credentials = self._http, self.target.credentials
        watch = self.watch(http)
        with closing(WebClient(http, credentials, timeout_s=timeout_s, watch=watch)) as web:
            data = web.call("POST", "feed", route, body=msgspec.msgpack.encode(message))
        return msgspec.msgpack.decode(data, type=answer)


class Checkpoints:
    """Which rows a following stream must keep held, so that its trainer can resume.

    The trainer's thread writes to this, and the thread that renews the hold reads it.
    """

    def __init__(self, slot: int, slots: int, delivered: feed.Snapshot) -> None:
        self.slot, self.slots = slot, slots
        self.delivered = delivered
        """The snapshot that a state would have if it were taken now."""
        self._taken: deque[tuple[feed.Snapshot, float]] = deque(maxlen=2)

    def note(self, snapshot: feed.Snapshot) -> None:
        """Hear that the trainer has taken or loaded a state."""
        self._taken.append((snapshot, time.monotonic()))

    def member(self, *, saving_s: float, expiry_s: float) -> feed.JobSlot:
        """Return this slot's place in its job.

        The last state is good for `expiry_s`. The one before it is good until the last has had
        `saving_s` to reach the trainer's disk.
        """
        needed, taken = [self.delivered], list(self._taken)
        age_s = time.monotonic() - taken[-1][1] if taken else 0
        if age_s < expiry_s:
            needed += [snapshot for snapshot, _ in (taken if age_s < saving_s else taken[-1:])]
        offsets = map(min, zip(*(snapshot.starts for snapshot in needed), strict=False))
        return feed.JobSlot(self.slot, self.slots, tuple(offsets))


@dataclass
class _HoldRequest:
    """What a hold asks of the broker. The renewing thread has this, but not the `Hold`."""

    remote: FeedClient
    name: str | None
    follows: bool
    is_handed_over: Callable[[], bool] | None
    token: UUID = field(default_factory=uuid4)
    snapshot: feed.Snapshot | None = None
    """None while nothing is held."""
    checkpoints: Checkpoints | None = None
    hold_s: float = 0
    expiry_s: float = 0
    sending: threading.Lock = field(default_factory=threading.Lock)
    """Held during a request, so that a renewal never undoes a later move."""

    def message(self, snapshot: feed.Snapshot | None) -> feed.OpenRequest:
        member = None
        if self.checkpoints:
            member = self.checkpoints.member(saving_s=self.hold_s, expiry_s=self.expiry_s)
        topic = self.remote.topic
        return feed.OpenRequest(
            self.token, topic, self.name, snapshot, follows=self.follows, member=member
        )

    def let_go(self) -> None:
        held, self.snapshot = self.snapshot, None
        if held is not None:
            self.remote.release(self.message(held))


class Hold:
    """Keeps retention away from one snapshot at a time, until it is released or collected."""

    def __init__(
        self,
        remote: FeedClient,
        name: str | None,
        on_tick: Callable[[], None],
        thread_group: ThreadGroup,
        *,
        follows: bool = False,
        is_handed_over: Callable[[], bool] | None = None,
    ) -> None:
        """The hold ends early once `is_handed_over` says that other processes have their own."""
        self._terms = terms = _HoldRequest(remote, name, follows, is_handed_over)
        self._on_tick = on_tick
        self.token = terms.token
        self.thread_group = thread_group
        """The threads that renew the hold and report progress. Releasing the hold stops them."""
        self._renewing = False
        self.release = weakref.finalize(self, _release, thread_group, os.getpid(), terms)

    def take(self, snapshot: feed.Snapshot | None) -> feed.OpenResponse:
        """Hold a snapshot; with None, the named one or else the topic as it is now."""
        terms = self._terms
        with terms.sending:
            opened = terms.remote.open(terms.message(snapshot))
            terms.snapshot = opened.snapshot
        terms.hold_s, terms.expiry_s = opened.hold_ms / 1000, opened.expiry_ms / 1000
        if not self._renewing:
            self._renewing = True
            self.thread_group.spawn(
                "hold", partial(_renew, terms, self.thread_group.stopped, self._on_tick)
            )
        return opened

    def advance(self, snapshot: feed.Snapshot) -> None:
        """Move to the end of the snapshot that is held. The next renewal tells the broker."""
        if self._terms.snapshot is not None:
            self._terms.snapshot = snapshot

    @property
    def checkpoints(self) -> Checkpoints | None:
        """For a follower with a name, what else is held for a resume."""
        return self._terms.checkpoints

    @checkpoints.setter
    def checkpoints(self, checkpoints: Checkpoints | None) -> None:
        self._terms.checkpoints = checkpoints


def _renew(terms: _HoldRequest, released: threading.Event, on_tick: Callable[[], None]) -> None:
    every_s = terms.hold_s / _RENEWALS_PER_HOLD
    while not released.wait(min(every_s, _FOLLOWER_RENEWAL_S) if terms.follows else every_s):
        with terms.sending:
            if terms.is_handed_over and terms.is_handed_over():
                terms.checkpoints = None
                terms.let_go()
            elif (snapshot := terms.snapshot) and not released.is_set():
                terms.remote.renew(terms.message(snapshot))
        on_tick()


def _release(thread_group: ThreadGroup, pid: int, terms: _HoldRequest) -> None:
    if pid == os.getpid():  # A fork must not release its parent's hold.
        thread_group.stopped.set()
        # A renewal that is under way would make the hold again.
        if terms.sending.acquire(timeout=_BRIEF_S):
            terms.sending.release()
        thread_group.stop()
        terms.let_go()
