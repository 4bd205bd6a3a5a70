"""Reads from segment files that start before a consumer asks, while it takes its last response.

Direct I/O gets no read-ahead from the kernel. Without this, the disk and the network would take
turns, and a Fetch of several partitions would read them one after another.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from headrace_broker.clock import monotonic
from headrace_broker.tiers.buffers import BUFFER_BYTES
from headrace_broker.tiers.channel import MixChannel
from headrace_broker.tiers.threads import Offload

_MAX_READS = 16
"""Each read holds up to `BUFFER_BYTES` until it is claimed or expires."""
_KEEP_S = 1.0


Check = Callable[[memoryview], range]
"""Verifies checksums in a thread, and returns the positions that passed."""
_Checked = tuple[memoryview, range]


class _Read(NamedTuple):
    size_bytes: int
    started_at: float
    data: "asyncio.Future[_Checked | None]"


class ReadAhead:
    """The reads that have been started and not yet claimed."""

    def __init__(self, work: Offload) -> None:
        self._work = work
        self._reads: dict[tuple[MixChannel, int], _Read] = {}

    def start(self, channel: MixChannel, position: int, size_bytes: int, check: Check) -> None:
        """Begin to read and check spilled bytes, unless too many reads are unclaimed.

        No read gives way to a newer one. With many consumers, all would be gone before their use.
        """
        now = monotonic()
        for key, read in list(self._reads.items()):
            if now - read.started_at > _KEEP_S and read.data.done():
                del self._reads[key]
        is_allowed = len(self._reads) < _MAX_READS and size_bytes <= BUFFER_BYTES
        if is_allowed and (channel, position) not in self._reads:
            reading = self._work(partial(_read, channel, position, size_bytes, check))
            self._reads[channel, position] = _Read(size_bytes, now, asyncio.ensure_future(reading))

    async def claim(self, channel: MixChannel, position: int, size_bytes: int) -> _Checked | None:
        """Return the bytes and the result of their check, if they have been read ahead."""
        read = self._reads.pop((channel, position), None)
        return await read.data if read and read.size_bytes >= size_bytes else None


def _read(channel: MixChannel, position: int, size_bytes: int, check: Check) -> _Checked | None:
    try:
        data = channel.read_blocking(position, size_bytes)
    except OSError:
        return None  # The consumer's own read will meet the error, and report it.
    return data, check(data)
