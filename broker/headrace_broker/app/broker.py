"""The life cycle of one broker process.

1. Lock the data folder, bind the ports and start the HTTP server.
2. Open the metadata store, and find the cluster in it or create one.
3. Recover what the last run left, create a new hot tier, and assemble the `Node`.
4. Join the cluster, start the background tasks, and serve clients.
5. When told to stop, hand partitions over to other brokers, close the Kafka listeners, leave the
   cluster, spill everything, checkpoint, and free the hot tier.

Only a clean stop frees the hot tier, and only after everything in it is on disk. Any other exit
leaves the hot tier for the next start to recover.
"""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import uvloop

from headrace.errors import Error
from headrace.units import format_size
from headrace_broker.access.rules import load_rules
from headrace_broker.admin.handlers import register_admin_handlers
from headrace_broker.app.assembly import Devices, assemble
from headrace_broker.app.cluster_member import cluster_membership, controlled_shutdown, find_cluster
from headrace_broker.app.compiled import hot_path
from headrace_broker.app.data_folder import list_unlisted_topics, open_metadata, recover_folder
from headrace_broker.app.exposure import check_exposure, check_rules
from headrace_broker.app.host_resources import claim_folders, raise_file_limit
from headrace_broker.app.metadata_store import open_store
from headrace_broker.app.ports import Ports, claim_ports, port_of, ready_line
from headrace_broker.errors import StartupError
from headrace_broker.feed import local
from headrace_broker.feed.service import Feed
from headrace_broker.kafka.server import serve_kafka
from headrace_broker.log.cleaner import Cleaner
from headrace_broker.logging_format import set_log_level
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.folder_metadata import FolderMetadata
from headrace_broker.net.connection_quotas import ConnectionQuotas
from headrace_broker.net.tls import Tls
from headrace_broker.node import Node
from headrace_broker.settings import Settings
from headrace_broker.tiers.disk import LocalDisk, opened
from headrace_broker.tiers.hot import HotTier
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tiers.objects import open_objects
from headrace_broker.tiers.sizing import choose_cache_size
from headrace_broker.tiers.storage import StorageStalled
from headrace_broker.tiers.threads import IoThreads, start_threads
from headrace_broker.web.http_app import HttpApp
from headrace_broker.web.server import serve_http

log = logging.getLogger(__name__)

_CLOSED_POLL_S = 0.05
_HOT_POLL_S = 0.5
_SWITCH_S = 0.0001
"""The interpreter's thread switch interval.

The spill thread needs the GIL between any two system calls, and a busy event loop would keep it
waiting for Python's default of 5 ms each time.
"""
_YOUNG_OBJECTS = 30_000
"""How many new objects start a garbage collection. At Python's 700, a request for thousands of
partitions would start several, and its short-lived objects would soon cause a full one."""


class SupervisorLink(NamedTuple):
    """What a broker is given by its runner: `serve`, or the shard supervisor."""

    store_path: Path
    """The `cluster.db` to use unless there is an etcd."""
    lifeline: int | None
    """The read end of a pipe. The broker stops when the supervisor's end is closed."""
    announce: Callable[[str], object]
    """Called with the line to print once the broker is ready."""


def serve(settings: Settings) -> None:
    """Run an unsharded broker until SIGINT or SIGTERM. Raises `headrace.Error`."""
    with claim_folders(settings.data_dirs) as layout, claim_ports(settings) as ports:
        check_exposure(settings, [*ports.kafka, ports.http])
        supervisor_link = SupervisorLink(layout.store, None, partial(print, flush=True))
        run_broker(ports.bound(settings), layout, ports, supervisor_link)


def run_broker(
    settings: Settings, layout: FolderLayout, ports: Ports, supervisor_link: SupervisorLink
) -> None:
    """Run a broker on a locked data folder and bound ports, until it is told to stop."""
    raise_file_limit()
    sys.setswitchinterval(_SWITCH_S)
    gc.set_threshold(_YOUNG_OBJECTS)
    with closing(open_metadata(LocalDisk(), layout)) as metadata, start_threads() as threads:
        if second := settings.second_listener:
            log.info("also listening on %s, port %d", second.host, port_of(ports.sockets[1]))
        try:
            uvloop.run(_run(settings, layout, metadata, threads, ports, supervisor_link))
        except BaseExceptionGroup as errors:
            # Before Python 3.11.4, what an `except*` raises is put in a group again.
            if errors.split(Error)[1]:
                raise
            cause: BaseException = errors
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise cause from None


async def _run(
    settings: Settings,
    layout: FolderLayout,
    metadata: FolderMetadata,
    threads: IoThreads,
    ports: Ports,
    supervisor_link: SupervisorLink,
) -> None:
    quotas, tls, http_app = ConnectionQuotas(settings), Tls(settings), HttpApp(settings)
    stopping = _listen_for_signals(tls if settings.tls_cert else None, supervisor_link.lifeline)
    async with (
        serve_http(ports.http, http_app, quotas, tls),
        open_store(settings, metadata, supervisor_link.store_path) as store,
    ):
        cluster = await find_cluster(settings, metadata, store, stopping)
        if not cluster.cache.is_recovering:
            check_rules(settings, load_rules(metadata), load_rules(cluster))
        try:
            node, hot = await _open(settings, layout, metadata, threads, quotas, cluster)
        except OSError as error:
            raise StartupError(f"cannot open {layout.root}: {error}; check that disk") from error
        async with asyncio.TaskGroup() as tasks:
            storage = tasks.create_task(node.storage.run())
            watch = tasks.create_task(_stop_if_deleted(hot, stopping))
            async with cluster_membership(node, ports.kafka.values(), ports.peers, stopping):
                if not stopping.is_set():
                    feed = Feed.open(node, hot.folder / "decoded")
                    await _serve(feed, http_app, ports, tls, stopping, supervisor_link)
            try:
                await node.storage.spill_all()
                await node.logs.checkpoint()
            except (StorageStalled, OSError) as error:
                raise Error(
                    f"cannot spill everything ({error}), so {hot.folder} is kept; "
                    "mend the disk and start the broker again before this host restarts"
                ) from error
            storage.cancel()
            watch.cancel()
    was_deleted = hot.is_deleted
    await threads.work(hot.close)
    log.info("stopped; everything is on disk")
    if cluster.cache.failure:
        raise cluster.cache.failure
    if was_deleted:
        raise Error(
            f"{hot.folder} was deleted, so writes would no longer survive a crash; nothing is "
            "lost, and `headrace doctor` says whether systemd's RemoveIPC did it"
        )


async def _stop_if_deleted(hot: HotTier, stopping: asyncio.Event) -> None:
    while not hot.is_deleted:
        await asyncio.sleep(_HOT_POLL_S)
    stopping.set()


def _listen_for_signals(tls: Tls | None, lifeline: int | None) -> asyncio.Event:
    """Install the signal handlers, and return the event that tells the broker to stop."""
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    if tls:
        loop.add_signal_handler(signal.SIGHUP, tls.reload)
    # nohup sets SIGHUP to be ignored, and that is respected.
    elif lifeline is None and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        had_terminal = _has_terminal()

        def on_hangup() -> None:
            if had_terminal and not _has_terminal():
                stopping.set()
            else:  # A service manager or a log rotator asks for a reload.
                log.info("ignoring SIGHUP: there are no TLS files to read again")

        loop.add_signal_handler(signal.SIGHUP, on_hangup)
    if lifeline is not None:

        def on_lifeline_closed() -> None:
            loop.remove_reader(lifeline)
            stopping.set()

        loop.add_reader(lifeline, on_lifeline_closed)
    return stopping


def _has_terminal() -> bool:
    """Say whether this process has a controlling terminal that has not been closed."""
    with suppress(OSError), opened(Path(os.ctermid()), os.O_RDONLY | os.O_NONBLOCK):
        return True
    return False


async def _open(
    settings: Settings,
    layout: FolderLayout,
    metadata: FolderMetadata,
    threads: IoThreads,
    quotas: ConnectionQuotas,
    cluster: Cluster,
) -> tuple[Node, HotTier]:
    await threads.write(partial(list_unlisted_topics, layout, metadata, cluster.cache))
    recovered = await threads.write(partial(recover_folder, layout, metadata))
    acks_hot = settings.durability == "hot"
    hot = HotTier(layout, parent=settings.hot_dir, size_bytes=settings.hot_size, acks_hot=acks_hot)
    cache_bytes = choose_cache_size(
        hot.folder, settings.decode_cache, hot_bytes=hot.size_bytes, shards=settings.shards
    )
    settings, disk = (
        replace(settings, data_dir=layout.root, hot_size=hot.size_bytes, decode_cache=cache_bytes),
        LocalDisk(),
    )
    node = await assemble(
        settings,
        Devices(disk, hot.memory, open_objects(settings, disk, threads), threads),
        layout=layout,
        metadata=metadata,
        recovered=recovered,
        hot_kind=hot.kind,
        quotas=quotas,
        feed_socket=(settings.local_socket or hot.folder / "feed.sock").absolute(),
        cluster=cluster,
    )
    node.config.observe(set_log_level)
    node.config.observe(quotas.reconfigure)
    roots = ", ".join(str(folder.root) for folder in layout.folders)
    log.info("data: %s, with %d topic(s)", roots, len(node.topics.by_name))
    log.info("hot tier: %s, %s, in %s", format_size(hot.size_bytes), hot.kind, hot.folder)
    log.info("hot path: %s", hot_path())
    log.info("durability %s: %s", settings.durability, node.promise)
    return node, hot


async def _serve(
    feed: Feed,
    http_app: HttpApp,
    ports: Ports,
    tls: Tls,
    stopping: asyncio.Event,
    supervisor_link: SupervisorLink,
) -> None:
    node = feed.node
    settings = node.settings
    with ExitStack() as stack:
        async with asyncio.TaskGroup() as tasks:
            interval_s = settings.retention_check_interval / 1000
            jobs = [
                each.run(interval_s=interval_s) for each in (node.logs, Cleaner(node.logs), feed)
            ]
            jobs += [node.groups.run(), node.transactions.run(), node.quotas.run()]
            jobs += [node.schemas.run(), http_app.history.run(node)]
            jobs.append(node.audit.run(node.storage.threads.work))
            background = list(map(tasks.create_task, jobs))
            try:
                listener = stack.enter_context(local.listen(node.feed_socket))
                background.append(tasks.create_task(local.serve_local(feed, listener)))
            except OSError as error:
                log.warning(
                    "trainers will be served by HTTP alone: %s: %s", node.feed_socket, error
                )
            gc.freeze()  # Start-up objects are long-lived, so the collector can skip them.
            register_admin_handlers(feed, http_app.history)
            http_app.open(feed)
            supervisor_link.announce(ready_line(settings))
            kafka = tasks.create_task(_serve_kafka(node, ports, tls, closed := asyncio.Event()))
            await stopping.wait()
            log.info("stopping")
            await controlled_shutdown(node.cluster)
            closed.set()
            await kafka
            http_app.feed = None
            for task in background:
                task.cancel()


async def _serve_kafka(node: Node, ports: Ports, tls: Tls, closed: asyncio.Event) -> None:
    """Serve Kafka clients, once any recovery of the metadata store has settled who the users are.

    Until then clients are left waiting, since they treat a refused login as fatal.
    """
    while node.access.is_closed and not closed.is_set():
        await asyncio.sleep(_CLOSED_POLL_S)
    await serve_kafka(node, ports.kafka, tls, closed)
