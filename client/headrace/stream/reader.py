"""Fetches blocks from their partitions' leaders, and decodes them into the rows that a query wants.

A block that the broker sends as a copy has been filtered and projected already. A leased block (one
mapped from the broker's memory) arrives whole, and is filtered and projected here.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import TypeVar

import pyarrow as pa

from headrace.connection import feed
from headrace.connection.address import Endpoint
from headrace.connection.waiting import cancelled
from headrace.decoding.selection import Selection
from headrace.errors import BrokerUnavailable, InvalidArgument
from headrace.profiling import probes
from headrace.profiling.records import PipelineStage
from headrace.stream.prefetch import ThreadGroup
from headrace.stream.remote import BrokerAddress, FeedClient
from headrace.stream.source import Group, Source
from headrace.stream.transports import Block, HttpTransport, LocalTransport, Received, Transport
from headrace.tables.blocks import decode_block
from headrace.tables.schemas import conform
from headrace.units import MIB

T = TypeVar("T")

_TRANSPORTS = ("auto", "local", "network")
_CONNECTIONS = 8
"""Concurrent reads over the network, so that their round trips overlap."""
_KEPT_BYTES = 1024 * MIB
_IDLE_S = 30.0


class BlockReader:
    """A stream's reader of blocks. It chooses the transport, and caches leased blocks across
    epochs."""

    def __init__(self, remote: FeedClient, transport: str) -> None:
        if transport not in _TRANSPORTS:
            raise InvalidArgument(f"{transport!r} is not a transport; use {', '.join(_TRANSPORTS)}")
        self.transport = self._wanted = transport
        self._remote = remote
        self._passes = 0
        self._kept: dict[feed.BlockRange, pa.RecordBatch] = {}
        """Leased blocks, cached from the second loop on to save requests. They are not copies."""
        self._kept_for: Selection | None = None
        self._kept_bytes = 0
        self._used_at = 0.0

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_kept": {}, "_kept_bytes": 0}

    def choose_transport(self) -> None:
        """Set `transport` to `local` if every leader's Unix socket is reachable, else to `network`.

        Raises instead if the user asked for `local`. With several brokers, each connection later
        makes its own choice.
        """
        if self._wanted == "network":
            return
        if failure := self._remote.with_retries(self._try_sockets):
            if self._wanted == "local":
                raise failure
            self.transport = "network"
        else:
            self.transport = "local"

    def _try_sockets(self) -> BrokerUnavailable | None:
        """Return the error of the first leader whose Unix socket cannot be reached, if any."""
        remote = self._remote
        for endpoint in remote.endpoints.of_leaders() if remote.endpoints else [remote.endpoint(0)]:
            try:
                LocalTransport(endpoint.local, remote.watch(endpoint.http)).close()
            except BrokerUnavailable as failure:
                # The broker may be down rather than on another host. In that case raise, so that
                # the caller retries.
                if remote.endpoints:
                    remote.locate(endpoint.http)
                    if endpoint not in remote.endpoints.by_id.values():
                        raise
                return failure
        return None

    def _new_transports(self, stopped: threading.Event) -> "_BrokerTransports":
        return _BrokerTransports(
            self._remote, self._wanted if self._remote.endpoints else self.transport, stopped
        )

    def begin_pass(self) -> None:
        self._passes += 1

    def drop_kept(self, *, idle_s: float = _IDLE_S) -> None:
        """Empty the cache of leased blocks if nothing has been read for `idle_s` seconds."""
        if time.monotonic() - self._used_at >= idle_s:
            self._kept, self._kept_bytes = {}, 0

    def read(
        self, source: Source, groups: Iterator[tuple[T, Group]], thread_group: ThreadGroup
    ) -> Iterator[tuple[T, dict[feed.BlockRange, pa.RecordBatch]]]:
        """Yield each group's blocks in order, with the tag that it came with."""
        local = self.transport == "local"
        idle = [
            self._new_transports(thread_group.stopped) for _ in range(1 if local else _CONNECTIONS)
        ]

        def fetch(tagged: tuple[T, Group]) -> tuple[T, dict[feed.BlockRange, pa.RecordBatch]]:
            transports = idle.pop()
            try:
                return tagged[0], self._read_group(source, tagged[1], transports)
            finally:
                idle.append(transports)

        try:
            yield from (
                map(fetch, groups)
                if local
                else thread_group.map(fetch, groups, threads=_CONNECTIONS)
            )
        finally:
            for transports in list(idle):
                transports.close()

    def read_all(self, source: Source) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield the number and the rows of each block that has any, reading in this thread."""
        with closing(self._new_transports(cancelled())) as transports:
            for number in source.rows.nonzero()[0].tolist():
                [rows] = self._read_group(source, source.group([number]), transports).values()
                yield number, rows

    def _read_group(
        self, source: Source, group: Group, transports: "_BrokerTransports"
    ) -> dict[feed.BlockRange, pa.RecordBatch]:
        self._used_at, selection = time.monotonic(), source.selection
        assert selection is not None
        if selection is not self._kept_for:
            self._kept, self._kept_bytes, self._kept_for = {}, 0, selection
        kept = {block: self._kept.get(block) for block in group}
        missing = [block for block, rows in kept.items() if rows is None]
        received = transports.read(source.snapshot, missing, selection.query)
        with probes.span(PipelineStage.DECODE):
            found = zip(missing, received, strict=True)
            cut = {block: self._rows(block, data, selection, group[block]) for block, data in found}
            for block, rows in kept.items():
                if rows is not None:
                    filtered = selection.filters
                    cut[block] = (
                        selection.filter_and_project(rows, count=group[block]) if filtered else rows
                    )
            if finish := source.finish:
                return {block: finish(rows, block) for block, rows in cut.items()}
        return cut

    def _rows(
        self, where: feed.BlockRange, block: Block, selection: Selection, count: int
    ) -> pa.RecordBatch:
        """Decode a fetched block, and apply the query unless the broker has. `count` rows pass
        it."""
        if not block.leased:
            return conform(decode_block(block.data), selection.schema)
        whole = selection.decode(block.data, where)
        rows = selection.filter_and_project(whole, count=count)
        if self._passes > 1 and self._kept_bytes < _KEPT_BYTES and selection is self._kept_for:
            # Filtering copies rows, so with filters cache the mapped block instead.
            self._kept[where] = whole if selection.filters else rows
            self._kept_bytes += block.data.size
        return rows


class _BrokerTransports:
    """One thread's connections, one per broker, opened on demand and reopened after a failure."""

    def __init__(self, remote: FeedClient, kind: str, stopped: threading.Event) -> None:
        self._remote = remote
        self._kind = kind
        self._stopped = stopped
        self._transports: dict[Endpoint, Transport] = {}

    def close(self) -> None:
        while self._transports:
            self._transports.popitem()[1].close()

    def read(
        self, snapshot: feed.Snapshot, ranges: list[feed.BlockRange], query: feed.Query
    ) -> list[Block]:
        """Return all the blocks, in order, using as many requests and retries as that takes."""
        found: dict[feed.BlockRange, Block] = {}
        while rest := [each for each in ranges if each not in found]:
            with probes.span(PipelineStage.READ) as span:
                attempt = partial(self._read_once, snapshot, rest, query)
                asked, (blocks, disk_s) = self._remote.with_retries(attempt, self._stopped)
                span.disk_ns = round(disk_s * 1e9)
            found.update(zip(asked, blocks, strict=False))
        return [found[each] for each in ranges]

    def _read_once(
        self, snapshot: feed.Snapshot, ranges: list[feed.BlockRange], query: feed.Query
    ) -> tuple[list[feed.BlockRange], Received]:
        """Ask the first block's leader for all the blocks that it leads, up to `MAX_RANGES`."""
        endpoint = self._remote.endpoint(ranges[0].partition)
        if endpoints := self._remote.endpoints:
            ranges = [ranges[0], *(r for r in ranges[1:] if endpoints.leads(endpoint, r.partition))]
        ranges = ranges[: feed.MAX_RANGES]
        checked = snapshot if endpoints else None
        read = feed.ReadRequest(snapshot.topic_id, ranges, query, checked, snapshot.times)
        try:
            if endpoint.http not in self._transports:
                self._transports[endpoint.http] = self._connect(endpoint)
            return ranges, self._transports[endpoint.http].read(read)
        except BrokerUnavailable:
            self.close()
            raise

    def _connect(self, endpoint: BrokerAddress) -> Transport:
        watch = self._remote.watch(endpoint.http)
        if self._kind != "network":
            try:
                return LocalTransport(endpoint.local, watch)
            except BrokerUnavailable as error:
                if self._kind == "local" or isinstance(error.__cause__, BrokerUnavailable):
                    # A `BrokerUnavailable` cause means that the broker is local but frozen, so HTTP
                    # would fail too.
                    raise
        return HttpTransport(endpoint.http, self._remote.target.credentials, watch)
