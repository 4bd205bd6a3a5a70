"""A simulated distance: a loopback proxy that delays, but does not limit, what passes."""

import asyncio
import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.synchronize import Event

import uvloop

from headrace.errors import Error
from headrace.units import MIB

HOST = "127.0.0.2"
"""The broker's own ports on another loopback address, since a stream learns the second port."""
_START_S = 60


@contextmanager
def delaying_proxy(ports: Sequence[int], round_trip_ms: int) -> Iterator[str]:
    context = multiprocessing.get_context("spawn")
    ready = context.Event()
    process = context.Process(target=_run, args=(ports, round_trip_ms / 1000, ready), daemon=True)
    process.start()
    try:
        if not ready.wait(_START_S):
            raise Error(f"the delaying proxy cannot listen on {HOST}; give loopback that alias")
        yield f"{HOST}:{ports[0]}"
    finally:
        process.kill()
        process.join()


def _run(ports: Sequence[int], round_trip_s: float, ready: Event) -> None:
    async def serve() -> None:
        for port in ports:
            await asyncio.start_server(partial(_relay, port, round_trip_s), HOST, port, limit=MIB)
        ready.set()
        await asyncio.Event().wait()

    uvloop.run(serve())


async def _relay(
    port: int, round_trip_s: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    await asyncio.sleep(round_trip_s)  # The handshake.
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, limit=MIB)
    await asyncio.gather(
        _pump(reader, far_writer, round_trip_s / 2), _pump(far_reader, writer, round_trip_s / 2)
    )


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay_s: float) -> None:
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
            queue.put_nowait((loop.time() + delay_s, data))
    queue.put_nowait((0, b""))
    await delivering
