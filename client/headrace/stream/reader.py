"""Fetching blocks and turning them into the rows that a query wants."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import TypeVar
from uuid import UUID

import pyarrow as pa

from headrace.errors import BrokerUnavailable, InvalidArgument
from headrace.formats import feed
from headrace.formats.schemas import conform
from headrace.formats.selection import Selection
from headrace.formats.tables import decode_block
from headrace.profiling import probes
from headrace.profiling.records import Stage
from headrace.stream.prefetch import Crew
from headrace.stream.remote import Remote
from headrace.stream.transports import Block, Local, Network, Received, Transport
from headrace.units import MIB

T = TypeVar("T")

_TRANSPORTS = ("auto", "local", "network")
_CONNECTIONS = 8
"""Over a network, so that round trips overlap."""
_KEPT_BYTES = 1024 * MIB
_IDLE_S = 30.0


Group = dict[feed.Range, int]
"""The blocks of one request, and how many rows the query keeps of each."""


class Reader:
    def __init__(self, remote: Remote, transport: str) -> None:
        if transport not in _TRANSPORTS:
            raise InvalidArgument(f"{transport!r} is not a transport; use {', '.join(_TRANSPORTS)}")
        self.transport = transport
        self.schema = pa.schema([])
        self._remote = remote
        self._query = feed.Query()
        self._selection: Selection | None = None
        self._passes = 0
        self._kept: dict[feed.Range, pa.RecordBatch] = {}
        """Leased blocks, from the second pass on. They cost no memory, and save asking again."""
        self._kept_bytes = 0
        self._used_at = 0.0

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_kept": {}, "_kept_bytes": 0}

    def choose_transport(self) -> None:
        if self.transport == "network":
            return
        try:
            Local(self._remote.local).close()
            self.transport = "local"
        except BrokerUnavailable:
            if self.transport == "local":
                raise
            self.transport = "network"

    def select(self, query: feed.Query) -> None:
        self._query, self._selection = query, Selection(query)
        self.schema = self._selection.schema

    def begin_pass(self) -> None:
        self._passes += 1

    def drop_kept(self, *, idle_s: float = _IDLE_S) -> None:
        if time.monotonic() - self._used_at >= idle_s:
            self._kept, self._kept_bytes = {}, 0

    def read(
        self, topic_id: UUID, groups: Iterator[tuple[T, Group]], crew: Crew
    ) -> Iterator[tuple[T, dict[feed.Range, pa.RecordBatch]]]:
        """Yield each group's blocks in order, with the tag that it came with."""
        local = self.transport == "local"
        lines = [
            _Line(self._remote, self.transport, crew.stopped)
            for _ in range(1 if local else _CONNECTIONS)
        ]

        def fetch(tagged: tuple[T, Group]) -> tuple[T, dict[feed.Range, pa.RecordBatch]]:
            line = lines.pop()
            try:
                return tagged[0], self._read_group(topic_id, tagged[1], line)
            finally:
                lines.append(line)

        try:
            yield from (
                map(fetch, groups) if local else crew.map(fetch, groups, threads=_CONNECTIONS)
            )
        finally:
            for line in list(lines):
                line.close()

    def read_raw(self, read: feed.Read) -> list[pa.Buffer]:
        with closing(_Line(self._remote, self.transport, threading.Event())) as line:
            return [block.data for block in line.read(read)]

    def _read_group(
        self, topic_id: UUID, group: Group, line: "_Line"
    ) -> dict[feed.Range, pa.RecordBatch]:
        self._used_at = time.monotonic()
        kept = {block: self._kept.get(block) for block in group}
        missing = [block for block, rows in kept.items() if rows is None]
        found = zip(missing, line.read(feed.Read(topic_id, missing, self._query)), strict=True)
        selection = self._selection
        assert selection is not None
        with probes.span(Stage.DECODE):
            cut = {block: self._rows(block, data, group[block]) for block, data in found}
            for block, rows in kept.items():
                if rows is not None:
                    filtered = selection.filters
                    cut[block] = selection.cut(rows, count=group[block]) if filtered else rows
        return cut

    def _rows(self, where: feed.Range, block: Block, count: int) -> pa.RecordBatch:
        selection = self._selection
        assert selection is not None
        if not (block.leased or self._query.decode):
            return conform(decode_block(block.data), selection.schema)
        whole = selection.decode(block.data, where)
        rows = selection.cut(whole, count=count)
        if block.leased and self._passes > 1 and self._kept_bytes < _KEPT_BYTES:
            self._kept[where] = whole if selection.filters else rows  # Filtered rows are a copy.
            self._kept_bytes += block.data.size
        return rows


class _Line:
    """One connection, made when it is needed and again after the broker restarts."""

    def __init__(self, remote: Remote, kind: str, stopped: threading.Event) -> None:
        self._remote = remote
        self._kind = kind
        self._stopped = stopped
        self._transport: Transport | None = None

    def close(self) -> None:
        if self._transport:
            self._transport.close()
        self._transport = None

    def read(self, read: feed.Read) -> list[Block]:
        blocks: list[Block] = []
        while len(blocks) < len(read.ranges):
            rest = feed.Read(read.topic_id, read.ranges[len(blocks) :], read.query)
            with probes.span(Stage.READ) as span:
                more, disk_s = self._remote.patiently(partial(self._read_once, rest), self._stopped)
                span.disk_ns = round(disk_s * 1e9)
            blocks += more
        return blocks

    def _read_once(self, read: feed.Read) -> Received:
        remote = self._remote
        try:
            if self._transport is None:
                local = self._kind == "local"
                self._transport = (
                    Local(remote.local)
                    if local
                    else Network(remote.http, remote.target.credentials)
                )
            return self._transport.read(read)
        except BrokerUnavailable:
            self.close()
            raise
