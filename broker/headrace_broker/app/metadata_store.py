"""Chooses the metadata store, which is the only difference between the three ways to run.

    single broker   `cluster.db` in its data folder, which no other process uses
    shards          the same file, shared by the processes of one host
    cluster         etcd

A single broker's folder may be started under another node id, or with `--etcd`. The folder then
leaves its cluster of one: its metadata is exported to `metadata.db` (`metadata/portable.py`),
`cluster.db` is deleted, and the folder creates or joins a cluster as a new folder would.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from headrace_broker.controller.admission import (
    NodeIdentity,
    check_node_identity,
    read_node_identity,
    write_node_identity,
)
from headrace_broker.errors import ApiError, StartupError
from headrace_broker.metadata import portable
from headrace_broker.metadata.cache import MetadataCache, StoreBehind
from headrace_broker.metadata.folder_metadata import FORMER_IDS, FolderMetadata
from headrace_broker.metadata.saved_image import read_saved_image, save_image
from headrace_broker.metadata.stores.embedded import (
    EmbeddedStore,
    SharedEmbeddedStore,
    open_database,
)
from headrace_broker.metadata.stores.etcd import open_etcd
from headrace_broker.metadata.stores.store import MetadataStore
from headrace_broker.settings import Settings
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.layout import FolderLayout

_LEFT = ("cluster", "left")
"""A record in `metadata.db` that marks `cluster.db` as obsolete, until that file is deleted."""


@asynccontextmanager
async def open_store(
    settings: Settings, metadata: FolderMetadata, store_path: Path
) -> AsyncIterator[MetadataStore]:
    """Yield the metadata store that the settings choose. Raises `StartupError`."""
    layout = FolderLayout(settings.data_dir.absolute())
    if store_path == layout.store:
        await _leave_if_moving(settings, metadata, layout)
    check_node_identity(read_node_identity(metadata), settings)
    store: MetadataStore
    if settings.etcd:
        store = open_etcd(settings)
    elif settings.shards > 1:
        store = SharedEmbeddedStore(store_path)
    else:
        store = EmbeddedStore(open_database(store_path))
    try:
        if isinstance(store, EmbeddedStore):
            await store.end_leases()
        yield store
    finally:
        await store.close()


@asynccontextmanager
async def stopped_cache(
    layout: FolderLayout, metadata: FolderMetadata, node_identity: NodeIdentity
) -> AsyncIterator[MetadataCache]:
    """Yield a metadata cache of a stopped broker's own `cluster.db`. Raises `StartupError`."""
    fix = "start and stop its broker once, as it last ran"
    if not layout.store.exists():
        raise StartupError(f"{layout.store} is missing; {fix}")
    store = EmbeddedStore(open_database(layout.store))
    try:
        cache = MetadataCache(store, read_saved_image(metadata), node_identity.folder_id)
        await cache.load()
        yield cache
    except (StoreBehind, ApiError) as error:
        raise StartupError(f"cannot use {layout.store} ({error}); {fix}") from error
    finally:
        await store.close()


async def _leave_if_moving(
    settings: Settings, metadata: FolderMetadata, layout: FolderLayout
) -> None:
    """Leave a cluster of one if the node id or store has changed, or finish leaving it."""
    node_identity = read_node_identity(metadata)
    try:
        is_moving = node_identity and (settings.etcd or node_identity.node_id != settings.node_id)
        if node_identity and is_moving and not node_identity.on_etcd and layout.store.exists():
            async with stopped_cache(layout, metadata, node_identity) as cache:
                if cache.members.keys() <= {node_identity.node_id}:
                    await leave_cluster(cache, metadata, node_identity)
        if _LEFT[1] in metadata.cluster_records(_LEFT[0]):
            for path in layout.store_files():
                path.unlink()
            LocalDisk().sync(layout.root)
            metadata.change_cluster_records(_LEFT[0], {_LEFT[1]: None})
    except OSError as error:
        raise StartupError(f"cannot change {layout.root}: {error}; check that disk") from error


async def leave_cluster(
    cache: MetadataCache, metadata: FolderMetadata, node_identity: NodeIdentity
) -> None:
    """Detach a single broker's data folder from its cluster, in one transaction."""
    exported = None
    if node_identity.is_migrated:
        exported = portable.export(cache, await portable.read_unwatched(cache.store))
    with metadata.transaction():
        if exported:
            exported.write_to(metadata)
        if any(each.log_ends for each in cache.partition_states.values()):
            # The last run lost records, and stopped before the election that follows a loss.
            metadata.record_loss()
        write_node_identity(metadata, None)
        metadata.change_cluster_records(FORMER_IDS, {node_identity.folder_id.hex: b""})
        save_image(metadata, {})
        metadata.change_cluster_records(_LEFT[0], {_LEFT[1]: b""})
