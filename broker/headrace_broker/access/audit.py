"""The audit log: a line of JSON for each change that a client asks for, and for each refusal.

A flood cannot fill the disk or push changes out of the queue. Within one minute, an entry that
clients may repeat at will is written once and then counted, each host has a limited number of such
entries, and so do all hosts together. The file is rotated.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from headrace.units import MIB
from headrace_broker.clock import monotonic, now_ms
from headrace_broker.errors import warn_seldom
from headrace_broker.settings import Settings
from headrace_broker.tasks import uninterrupted
from headrace_broker.tiers.disk import opened
from headrace_broker.tiers.threads import Offload

_WINDOW_S = 60.0
_ENTRIES_PER_HOST = 100
_ENTRIES_PER_WINDOW = 2000
_MAX_TEXT = 1000
_MAX_DETAILS_BYTES = 8192
_MAX_QUEUED_BYTES = 32 * MIB
_FILE_BYTES = 32 * MIB
_OLDER_FILES = 3
_FLUSH_S = 0.1


class _Event(NamedTuple):
    user: str
    host: str
    action: str
    resource: str
    allowed: bool
    error: str | None
    details: bytes = b""

    def fields(self) -> dict[str, object]:
        fields = self._asdict()
        details = fields.pop("details")
        return fields | {"details": msgspec.Raw(details)} if details else fields


class AuditLog:
    """One broker's audit log. Entries are queued on the event loop, and `run` writes them."""

    def __init__(self, settings: Settings) -> None:
        usual = settings.data_dir / "audit.jsonl" if settings.auth else None
        self.path = usual if settings.audit_log == "auto" else settings.audit_log
        self._node_id = settings.node_id
        self._queued = bytearray()
        self._has_work = asyncio.Event()
        self._window_ends_at = 0.0
        self._repeats = Counter[_Event]()
        """The events of this window, each with how often it has come again."""
        self._of_hosts = Counter[str]()
        self._left_out = 0

    def change(
        self,
        user: str,
        host: str,
        action: str,
        resource: str,
        details: Mapping[str, Any] | None = None,
        *,
        error: str | None = None,
        is_routine: bool = False,
    ) -> None:
        """Record a change that was allowed. One that failed or `is_routine` may just be counted."""
        if self.path is None:
            return
        plain = _event(user, host, action, resource, allowed=True, error=error)
        event = plain._replace(details=_bounded(details)) if details else plain
        if not (error or is_routine) or self._is_first(plain if is_routine else event):
            self._queue(event.fields())

    def refusal(self, user: str, host: str, action: str, resource: str, error: str) -> None:
        event = _event(user, host, action, resource, allowed=False, error=error)
        if self.path and self._is_first(event):
            self._queue(event.fields())

    def _is_first(self, event: _Event) -> bool:
        """Count an event, and say whether it gets an entry now."""
        if monotonic() >= self._window_ends_at:
            self._end_window()
        if event in self._repeats:
            self._repeats[event] += 1
            return False
        is_full = len(self._repeats) >= _ENTRIES_PER_WINDOW
        if is_full or self._of_hosts[event.host] >= _ENTRIES_PER_HOST:
            self._left_out += 1
            return False
        self._repeats[event] = 0
        self._of_hosts[event.host] += 1
        return True

    def _end_window(self) -> None:
        for event, count in (+self._repeats).items():
            self._queue(event.fields() | {"repeats": count})
        left_out, self._left_out = self._left_out, 0
        if left_out:
            self._queue({"action": "left out", "count": left_out})
        self._repeats, self._of_hosts = Counter(), Counter()
        self._window_ends_at = monotonic() + _WINDOW_S

    def _queue(self, fields: Mapping[str, object]) -> None:
        if len(self._queued) >= _MAX_QUEUED_BYTES:
            self._left_out += 1
            return
        time = datetime.fromtimestamp(now_ms() / 1000, UTC).isoformat(timespec="milliseconds")
        self._queued += msgspec.json.encode({"time": time, "node_id": self._node_id, **fields})
        self._queued += b"\n"
        self._has_work.set()

    async def run(self, offload: Offload) -> None:
        """Write entries until cancelled, and then the last of them."""
        if (path := self.path) is None:
            return
        try:
            while True:
                timer = asyncio.get_running_loop().call_later(_WINDOW_S, self._has_work.set)
                await self._has_work.wait()
                timer.cancel()
                if monotonic() >= self._window_ends_at:
                    self._end_window()
                await uninterrupted(self._write(path, offload))
                await asyncio.sleep(_FLUSH_S)
        finally:
            self._end_window()
            await self._write(path, offload)

    async def _write(self, path: Path, offload: Offload) -> None:
        """Write the queued entries. They stay queued if that fails."""
        self._has_work.clear()
        if lines := bytes(self._queued):
            try:
                await offload(partial(_append, path, lines))
                del self._queued[: len(lines)]
            except OSError as error:
                warn_seldom(f"cannot write the audit log, {path}: {error.strerror}")


def _event(*texts: str, allowed: bool, error: str | None) -> _Event:
    user, host, action, resource = map(_clipped, texts)
    return _Event(user, host, action, resource, allowed, error and _clipped(error))


def _clipped(text: str) -> str:
    return text[:_MAX_TEXT].encode(errors="replace").decode()


def _bounded(details: Mapping[str, Any]) -> bytes:
    """Return the details as JSON or, if that is long, an object that has its start."""
    encoded = msgspec.json.encode(details)
    if len(encoded) <= _MAX_DETAILS_BYTES:
        return encoded
    return msgspec.json.encode({"begins": encoded[:_MAX_DETAILS_BYTES].decode(errors="ignore")})


def _append(path: Path, lines: bytes) -> None:
    if path.is_file() and path.stat().st_size >= _FILE_BYTES:
        names = [path, *(path.with_name(f"{path.name}-{n + 1}") for n in range(_OLDER_FILES))]
        for newer, older in reversed(list(pairwise(names))):
            if newer.exists():
                newer.replace(older)
    with (
        opened(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd,
        os.fdopen(fd, "ab", closefd=False) as file,
    ):
        file.write(lines)
