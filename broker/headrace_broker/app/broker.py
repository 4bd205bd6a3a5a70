"""A broker's life.

Only a clean stop frees the hot tier, and only after everything in it is on disk. Any other end
leaves it for the next start to recover.
"""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import uvloop

from headrace.errors import Error
from headrace.units import format_size
from headrace_broker.access.rules import load_rules
from headrace_broker.app.assembly import assemble, load_coordinators
from headrace_broker.app.claims import claim_folder, claim_port, raise_file_limit
from headrace_broker.app.exposure import check_exposure, check_rules
from headrace_broker.app.opening import open_metadata, recover_folder
from headrace_broker.cluster.metadata import MetadataStore
from headrace_broker.errors import StartupError
from headrace_broker.feed import local
from headrace_broker.feed.service import Feed
from headrace_broker.kafka.connection import Advertised
from headrace_broker.kafka.server import serve_kafka
from headrace_broker.log.cleaner import Cleaner
from headrace_broker.net.gate import Gate
from headrace_broker.net.tls import Tls
from headrace_broker.node import Node
from headrace_broker.settings import Address, Settings
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.hot import HotTier
from headrace_broker.tiers.layout import Layout
from headrace_broker.tiers.storage import Stalled
from headrace_broker.tiers.threads import Threads, start_threads
from headrace_broker.web.door import Door
from headrace_broker.web.server import serve_http

log = logging.getLogger(__name__)

_SWITCH_S = 0.0001
"""The thread that spills needs the GIL between any two system calls, and a busy loop would keep it
waiting for Python's usual 5 ms."""


def serve(settings: Settings) -> None:
    """Run until SIGINT or SIGTERM. Raises `headrace.Error`."""
    raise_file_limit()
    sys.setswitchinterval(_SWITCH_S)
    with ExitStack() as stack:
        layout = stack.enter_context(claim_folder(settings.data_dir))
        first = stack.enter_context(claim_port(settings.host, settings.port, flag="--port"))
        kafka = {first: _advertised(first, settings.host, settings.advertised_address)}
        if second := settings.second_listener:
            other = stack.enter_context(
                claim_port(second.host, second.port or 0, flag="second_listener")
            )
            kafka[other] = _advertised(other, second.host, settings.second_advertised_address)
        http = stack.enter_context(
            claim_port(settings.host, settings.http_port, flag="--http-port")
        )
        check_exposure(settings, [*kafka, http])
        settings = replace(settings, port=first.getsockname()[1], http_port=http.getsockname()[1])
        metadata = stack.enter_context(closing(open_metadata(LocalDisk(), layout)))
        check_rules(settings, load_rules(metadata))
        if second:
            log.info("also listening on %s, port %d", second.host, other.getsockname()[1])
        threads = stack.enter_context(start_threads())
        try:
            uvloop.run(_run(settings, layout, metadata, threads, kafka, http))
        except* Error as errors:
            cause: BaseException = errors
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise cause from None


def _advertised(listener: socket.socket, bound: str, given: Address | None) -> Advertised:
    host, port = given or (None if bound in ("0.0.0.0", "::") else bound, None)
    return Advertised(host, port or listener.getsockname()[1])


async def _run(
    settings: Settings,
    layout: Layout,
    metadata: MetadataStore,
    threads: Threads,
    kafka: Mapping[socket.socket, Advertised],
    http: socket.socket,
) -> None:
    stopping, gate, tls, door = asyncio.Event(), Gate(settings), Tls(settings), Door(settings)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    if settings.tls_cert:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, tls.reload)
    async with serve_http(http, door, gate, tls):
        try:
            node, hot = await _open(settings, layout, metadata, threads, gate)
        except OSError as error:
            raise StartupError(f"cannot open {layout.root}: {error}; check that disk") from error
        async with asyncio.TaskGroup() as tasks:
            storage = tasks.create_task(node.storage.run())
            await load_coordinators(node)
            await _serve(await Feed.open(node), door, kafka, tls, stopping)
            try:
                await node.storage.spill_all()
                await node.logs.checkpoint()
            except (Stalled, OSError) as error:
                raise Error(
                    f"cannot spill everything ({error}), so {hot.folder} is kept; "
                    "mend the disk and start the broker again before this host restarts"
                ) from error
            storage.cancel()
    await threads.work(hot.close)
    log.info("stopped; everything is on disk")


async def _open(
    settings: Settings, layout: Layout, metadata: MetadataStore, threads: Threads, gate: Gate
) -> tuple[Node, HotTier]:
    recovered = await threads.write(partial(recover_folder, layout, metadata))
    acks_hot = settings.durability == "hot"
    hot = HotTier(layout, parent=settings.hot_dir, size_bytes=settings.hot_size, acks_hot=acks_hot)
    node = await assemble(
        replace(settings, data_dir=layout.root, hot_size=hot.size_bytes),
        disk=LocalDisk(),
        memory=hot.memory,
        threads=threads,
        metadata=metadata,
        recovered=recovered,
        hot_kind=hot.kind,
        gate=gate,
        feed_socket=(settings.local_socket or hot.folder / "feed.sock").absolute(),
    )
    log.info("data: %s, with %d topic(s)", layout.root, len(node.topics.by_name))
    log.info("hot tier: %s, %s, in %s", format_size(hot.size_bytes), hot.kind, hot.folder)
    log.info("durability %s: %s", settings.durability, node.promise)
    return node, hot


async def _serve(
    feed: Feed,
    door: Door,
    kafka: Mapping[socket.socket, Advertised],
    tls: Tls,
    stopping: asyncio.Event,
) -> None:
    node = feed.node
    settings = node.settings
    with ExitStack() as stack:
        async with asyncio.TaskGroup() as tasks:
            interval_s = settings.retention_check_interval / 1000
            upkeep = [
                each.run(interval_s=interval_s) for each in (node.logs, Cleaner(node.logs), feed)
            ]
            upkeep += [node.groups.run(), node.transactions.run(), node.gate.run()]
            background = list(map(tasks.create_task, upkeep))
            try:
                listener = stack.enter_context(local.listen(node.feed_socket))
                background.append(tasks.create_task(local.serve_local(node, listener)))
            except OSError as error:
                log.warning(
                    "trainers will be served by HTTP alone: %s: %s", node.feed_socket, error
                )
            gc.freeze()  # What exists now lasts, so the collector need never walk it again.
            door.feed = feed
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            ready = f"Kafka on {host}:{settings.port}, HTTP on {host}:{settings.http_port}"
            print(f"Headrace is ready: {ready}", flush=True)
            await serve_kafka(node, kafka, tls, stopping)
            log.info("stopping")
            door.feed = None
            for task in background:
                task.cancel()
    await feed.snapshots.save()
