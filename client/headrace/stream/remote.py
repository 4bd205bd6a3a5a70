"""A stream's dealings with its broker, other than reading blocks. They outlast a restart."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, TypeVar
from uuid import uuid4

import msgspec

from headrace.errors import BrokerUnavailable, Error
from headrace.formats import feed
from headrace.target import Target
from headrace.web_client import TIMEOUT_S, WebClient

T = TypeVar("T")

_RETRY_S = 0.1
_COUNT_TIMEOUT_S = 6 * 3600.0
"""Counting a filter's rows can mean reading the whole topic."""
_CLOSE_TIMEOUT_S = 2.0
_RENEWALS_PER_HOLD = 10


class Remote:
    """Any thread may use it. It keeps no connection, so a fork or a pickle of it works too."""

    def __init__(self, target: Target, topic: str, *, reconnect_s: float) -> None:
        self.topic = topic
        self.target = target
        self._reconnect_s = reconnect_s
        self.http = self.target.find_http()
        self.local = feed.LocalDoor("", b"")
        self._last_open: feed.Open | None = None

    def patiently(self, work: Callable[[], T], stopped: threading.Event | None = None) -> T:
        """Repeat `work` while the broker is away, for as long as a restart may take."""
        deadline = None
        while True:
            try:
                if deadline is not None:  # Its ports and its socket may have changed.
                    self.http = self.target.find_http()
                    if self._last_open:
                        self.local = self._call("open", self._last_open, feed.Opened).local
                return work()
            except BrokerUnavailable:
                deadline = deadline or time.monotonic() + self._reconnect_s
                if time.monotonic() >= deadline or (stopped or threading.Event()).wait(_RETRY_S):
                    raise

    def open(self, wanted: feed.Open) -> feed.Opened:
        opened: feed.Opened = self.patiently(lambda: self._call("open", wanted, feed.Opened))
        self.local = opened.local
        self._last_open = msgspec.structs.replace(wanted, snapshot=opened.snapshot)
        return opened

    def renew(self) -> None:
        with suppress(Error):  # Whatever is wrong, a read will meet it and say so.
            try:
                self._call("open", self._last_open, feed.Opened)
            except BrokerUnavailable:
                self.http = self.target.find_http()

    def release(self) -> None:
        wanted, self._last_open = self._last_open, None
        with suppress(Error):  # The hold will run out by itself.
            self._call("close", wanted, None, timeout_s=_CLOSE_TIMEOUT_S)

    def manifest(self, snapshot: feed.Snapshot, query: feed.Query) -> feed.Manifest:
        survey = feed.Survey(snapshot, query)
        manifest: feed.Manifest = self.patiently(
            lambda: self._call("manifest", survey, feed.Manifest, timeout_s=_COUNT_TIMEOUT_S)
        )
        return manifest

    def follow(self, wanted: feed.Follow, stopped: threading.Event) -> feed.Link | None:
        link: feed.Link | None = self.patiently(
            lambda: self._call("follow", wanted, feed.Link | None), stopped
        )
        return link

    def _call(self, route: str, message: object, answer: Any, timeout_s: float = TIMEOUT_S) -> Any:
        with closing(WebClient(self.http, self.target.credentials, timeout_s=timeout_s)) as web:
            data = web.call("POST", "feed", route, body=msgspec.msgpack.encode(message))
        return msgspec.msgpack.decode(data, type=answer)


class Hold:
    """Keeps retention away from one snapshot at a time, until it is released or collected."""

    def __init__(self, remote: Remote, name: str | None, on_tick: Callable[[], None]) -> None:
        self._remote = remote
        self._name = name
        self._on_tick = on_tick
        self._token = uuid4()
        self._released = threading.Event()
        self._renewing = False
        self.release = weakref.finalize(self, _release, self._released, os.getpid(), remote)

    def take(self, snapshot: feed.Snapshot | None) -> feed.Opened:
        """Hold a snapshot; with None, the named one or else the topic as it is now."""
        opened = self._remote.open(feed.Open(self._token, self._remote.topic, self._name, snapshot))
        if not self._renewing:
            self._renewing = True
            arguments = (self._remote, self._released, opened.hold_ms / 1000, self._on_tick)
            threading.Thread(
                target=_renew, args=arguments, name="headrace-hold", daemon=True
            ).start()
        return opened


def _renew(
    remote: Remote, released: threading.Event, hold_s: float, on_tick: Callable[[], None]
) -> None:
    while not released.wait(hold_s / _RENEWALS_PER_HOLD):
        remote.renew()
        on_tick()


def _release(released: threading.Event, pid: int, remote: Remote) -> None:
    if pid == os.getpid():  # A fork must not release its parent's hold.
        released.set()
        remote.release()
