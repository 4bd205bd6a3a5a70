"""A simulated network: a TCP proxy on loopback that adds latency, and can limit bandwidth."""

import asyncio
import math
import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.synchronize import Event

import uvloop

from headrace.errors import Error
from headrace.units import MIB

HOST = "127.0.0.2"
"""The proxy's address, where it listens on the same port numbers as the broker.

The numbers must match because a stream learns the HTTP port from the broker.
"""
_START_S = 60


@dataclass
class _Link:
    """The simulated link, whose bandwidth all connections and both directions share."""

    round_trip_s: float
    bytes_per_s: float
    free_at: float = 0

    def arrival(self, size_bytes: int, now: float) -> float:
        """Queue some bytes on the link, and return when they arrive at the other end."""
        self.free_at = max(self.free_at, now) + size_bytes / self.bytes_per_s
        return self.free_at + self.round_trip_s / 2


@contextmanager
def delaying_proxy(
    ports: Sequence[int], round_trip_ms: int, bytes_per_s: float = math.inf
) -> Iterator[str]:
    """Proxy these loopback ports in a child process, and yield the first one's new address."""
    context = multiprocessing.get_context("spawn")
    ready = context.Event()
    process = context.Process(
        target=_run, args=(ports, _Link(round_trip_ms / 1000, bytes_per_s), ready), daemon=True
    )
    process.start()
    try:
        if not ready.wait(_START_S):
            raise Error(f"the delaying proxy cannot listen on {HOST}; give loopback that alias")
        yield f"{HOST}:{ports[0]}"
    finally:
        process.kill()
        process.join()


def _run(ports: Sequence[int], link: _Link, ready: Event) -> None:
    async def serve() -> None:
        for port in ports:
            await asyncio.start_server(partial(_relay, port, link), HOST, port, limit=MIB)
        ready.set()
        await asyncio.Event().wait()

    uvloop.run(serve())


async def _relay(
    port: int, link: _Link, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    await asyncio.sleep(link.round_trip_s)  # Simulate the TCP handshake.
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, limit=MIB)
    await asyncio.gather(_pump(reader, far_writer, link), _pump(far_reader, writer, link))


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, link: _Link) -> None:
    loop = asyncio.get_running_loop()
    queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def deliver() -> None:
        while (item := await queue.get())[1]:
            await asyncio.sleep(item[0] - loop.time())
            if not writer.is_closing():
                writer.write(item[1])
        writer.close()

    delivering = asyncio.create_task(deliver())
    with suppress(ConnectionError):
        while data := await reader.read(MIB):
            queue.put_nowait((link.arrival(len(data), loop.time()), data))
    queue.put_nowait((0, b""))
    await delivering
