"""Choosing a broker's metadata store, which is all that tells the three ways to run apart.

    single broker   `cluster.db` in its data folder, which no other process uses
    shards          the same file, shared by the processes of one host
    cluster         etcd

A single broker's folder may be started under another node id, or with `--etcd`. It then leaves its
cluster of one: its metadata moves back into `metadata.db` (`portable.py`), `cluster.db` goes, and
the folder founds or joins a cluster as a new folder would.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from headrace_broker.controller.admission import Badge, check_badge, read_badge, write_badge
from headrace_broker.errors import Refused, StartupError
from headrace_broker.metadata import portable
from headrace_broker.metadata.cache import StoreBehind, View
from headrace_broker.metadata.folder_metadata import FORMER_IDS, MetadataStore
from headrace_broker.metadata.saved_image import read_saved_image, save_image
from headrace_broker.metadata.stores.embedded import (
    EmbeddedStore,
    SharedEmbeddedStore,
    open_database,
)
from headrace_broker.metadata.stores.etcd import open_etcd
from headrace_broker.metadata.stores.store import Store
from headrace_broker.settings import Settings
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.layout import Layout

_LEFT = ("cluster", "left")
"""A record in `metadata.db` while `cluster.db` is of a cluster that the folder has left."""


@asynccontextmanager
async def open_store(
    settings: Settings, metadata: MetadataStore, store_path: Path
) -> AsyncIterator[Store]:
    """Raises `StartupError`."""
    layout = Layout(settings.data_dir.absolute())
    if store_path == layout.store:
        await _leave_if_moving(settings, metadata, layout)
    check_badge(read_badge(metadata), settings)
    store: Store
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
async def stopped_view(
    layout: Layout, metadata: MetadataStore, badge: Badge
) -> AsyncIterator[View]:
    """Yield the view of a folder's own `cluster.db` while no broker runs. Raises `StartupError`."""
    fix = "start and stop its broker once, as it last ran"
    if not layout.store.exists():
        raise StartupError(f"{layout.store} is missing; {fix}")
    store = EmbeddedStore(open_database(layout.store))
    try:
        view = View(store, read_saved_image(metadata), badge.folder_id)
        await view.load()
        yield view
    except (StoreBehind, Refused) as error:
        raise StartupError(f"cannot use {layout.store} ({error}); {fix}") from error
    finally:
        await store.close()


async def _leave_if_moving(settings: Settings, metadata: MetadataStore, layout: Layout) -> None:
    badge = read_badge(metadata)
    try:
        is_moving = badge and (settings.etcd or badge.node_id != settings.node_id)
        if badge and is_moving and not badge.on_etcd and layout.store.exists():
            async with stopped_view(layout, metadata, badge) as view:
                if view.members.keys() <= {badge.node_id}:
                    await leave_cluster(view, metadata, badge)
        if _LEFT[1] in metadata.facts(_LEFT[0]):
            for path in layout.store_files():
                path.unlink()
            LocalDisk().sync(layout.root)
            metadata.change_facts(_LEFT[0], {_LEFT[1]: None})
    except OSError as error:
        raise StartupError(f"cannot change {layout.root}: {error}; check that disk") from error


async def leave_cluster(view: View, metadata: MetadataStore, badge: Badge) -> None:
    """Make a single broker's folder one that belongs to no cluster, in one transaction."""
    exported = None
    if badge.has_arrived:
        exported = portable.export(view, await portable.read_unwatched(view.store))
    with metadata.transaction():
        if exported:
            exported.write_to(metadata)
        if any(each.claims for each in view.placements.values()):
            metadata.record_loss()  # The last run ended before it had elected after a loss.
        write_badge(metadata, None)
        metadata.change_facts(FORMER_IDS, {badge.folder_id.hex: b""})
        save_image(metadata, {})
        metadata.change_facts(_LEFT[0], {_LEFT[1]: b""})
