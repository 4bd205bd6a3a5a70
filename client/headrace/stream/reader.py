"""Fetching blocks and turning them into the rows that a query wants."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from uuid import UUID

import pyarrow as pa

from headrace.errors import BrokerUnavailable, InvalidArgument
from headrace.formats import feed
from headrace.formats.schemas import conform
from headrace.formats.selection import Selection
from headrace.formats.tables import decode_block
from headrace.stream.prefetch import Crew
from headrace.stream.remote import Remote
from headrace.stream.transports import Block, Local, Network, Transport
from headrace.units import MIB

_TRANSPORTS = ("auto", "local", "network")
_CONNECTIONS = 4
"""Over a network, so that round trips overlap."""
_KEPT_BYTES = 1024 * MIB
_IDLE_S = 30.0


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
            Local(Path(self._remote.socket)).close()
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
        self, topic_id: UUID, groups: Sequence[list[feed.Range]], crew: Crew
    ) -> Iterator[list[pa.RecordBatch]]:
        """Yield each group's blocks, in order."""
        if self.transport == "local" or len(groups) == 1:
            return self._read_groups(topic_id, groups, crew.stopped)
        shares = [groups[turn::_CONNECTIONS] for turn in range(min(_CONNECTIONS, len(groups)))]
        return crew.in_turns(
            [self._read_groups(topic_id, s, crew.stopped) for s in shares], len(groups)
        )

    def read_raw(self, read: feed.Read) -> list[pa.Buffer]:
        with closing(_Line(self._remote, self.transport, threading.Event())) as line:
            return [block.data for block in line.read(read)]

    def _read_groups(
        self, topic_id: UUID, groups: Sequence[list[feed.Range]], stopped: threading.Event
    ) -> Iterator[list[pa.RecordBatch]]:
        with closing(_Line(self._remote, self.transport, stopped)) as line:
            for group in groups:
                self._used_at, kept = time.monotonic(), self._kept
                missing = [block for block in dict.fromkeys(group) if block not in kept]
                found = zip(
                    missing, line.read(feed.Read(topic_id, missing, self._query)), strict=True
                )
                fetched = {block: self._rows(block, data) for block, data in found}
                yield [fetched[block] if block in fetched else kept[block] for block in group]
                del fetched, found

    def _rows(self, where: feed.Range, block: Block) -> pa.RecordBatch:
        selection, query = self._selection, self._query
        assert selection is not None
        if not (block.leased or query.decode):
            return conform(decode_block(block.data), selection.schema)
        rows = selection.cut(selection.decode(block.data, where))
        if (
            block.leased
            and self._passes > 1
            and not query.filters
            and self._kept_bytes < _KEPT_BYTES
        ):
            self._kept[where] = rows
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
            blocks += self._remote.patiently(partial(self._read_once, rest), self._stopped)
        return blocks

    def _read_once(self, read: feed.Read) -> list[Block]:
        remote = self._remote
        try:
            if self._transport is None:
                local = self._kind == "local"
                self._transport = Local(Path(remote.socket)) if local else Network(remote.http)
            return self._transport.read(read)
        except BrokerUnavailable:
            self.close()
            raise
