"""The registry's records after a branched history, or when a folder brings its own."""

from contextlib import asynccontextmanager
from uuid import UUID

import pytest

from headrace.errors import DataError
from headrace_broker.access.callers import ANYONE
from headrace_broker.controller.recovery_plan import FolderReport, branch_heads, rebuild
from headrace_broker.errors import StartupError
from headrace_broker.metadata import portable, schema_merge
from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.records import FACTS, ClusterIdentity
from headrace_broker.metadata.schema_records import (
    CONFIG,
    GLOBAL,
    Reference,
    Schema,
    next_id_after_loss,
)
from headrace_broker.metadata.store_image import under, writer_key
from headrace_broker.metadata.stores.embedded import EmbeddedStore, open_database
from headrace_broker.metadata.stores.store import StoreEntry
from headrace_broker.schemas import changes
from headrace_broker.schemas.catalog import Catalog
from headrace_broker.schemas.errors import RegistryError
from headrace_broker.schemas.service import SchemaRegistry
from headrace_broker.settings import Settings
from headrace_broker.tasks import running


def guid(text):
    return UUID(bytes=text.encode().ljust(16))


def candidate(text, *references):
    return changes.Candidate(Schema("AVRO", text, references), guid(text))


class Branch:
    """A store's image, as one broker changes its registry."""

    def __init__(self, writer, image=()):
        self._writer, self.image = writer_key(0, UUID(int=writer)), dict(image)

    @property
    def records(self):
        return {tuple(key.split("/", 1)): value for key, value in under(self.image, FACTS).items()}

    @property
    def catalog(self):
        catalog = Catalog()
        for key, value in self.records.items():
            catalog.apply(key, value)
        return catalog

    def commit(self, decided):
        revision = 1 + max((each.revision for each in self.image.values()), default=0)
        writes = {f"{FACTS}{kind}/{key}": value for (kind, key), value in decided.items()}
        self.image |= {
            k: StoreEntry(k, v, revision) for k, v in (writes | {self._writer: b""}).items()
        }
        self.image = {key: each for key, each in self.image.items() if each.value is not None}

    def register(self, subject, text, *references):
        entry, decided = changes.register(self.catalog, subject, candidate(text, *references))
        self.commit(decided)
        return entry.version.id

    def erase(self, subject):
        for permanent in (False, True):
            entries = changes.to_delete(self.catalog, subject, None, permanent=permanent)
            self.commit(changes.delete(self.catalog, entries, permanent=permanent))


def recovered(*branches):
    reports = {n: FolderReport.of(each.image) for n, each in enumerate(branches)}
    result = rebuild([branches[head].image for head in branch_heads(reports)], reports, now_ms=0)
    return Branch(9, {key: StoreEntry(key, value, 1) for key, value in result.items()})


def texts(catalog, subject):
    return [each.schema.text for each in catalog.entries(subject, deleted=True)]


@pytest.fixture
def branches():
    (trunk := Branch(0)).register("shared", "old")
    return Branch(1, trunk.image), Branch(2, trunk.image)


def test_an_id_that_two_branches_gave_out_keeps_both_schemas_and_is_not_given_again(branches):
    left, right = branches
    assert left.register("a", "left") == right.register("b", "right") == 2
    catalog = (merged := recovered(left, right)).catalog
    assert [each.schema.text for each in catalog.uses(2)] == ["left", "right"]
    assert (catalog.is_ambiguous(1), catalog.is_ambiguous(2)) == (False, True)
    assert changes.registered(catalog, "a", candidate("left")) is None
    assert merged.register("a", "left") > 100_000


@asynccontextmanager
async def registry_with(branch, folder):
    """Yield a metadata cache that has imported a branch's records, and its registry."""
    cache = MetadataCache(store := EmbeddedStore(open_database(folder / "cluster.db")))
    cluster = Cluster(cache, ClusterIdentity(1, "", b""), Settings())
    registry = SchemaRegistry(cluster, max_bytes=1 << 20)
    async with running(cache.run):
        await portable.import_schemas(cache, branch.records)
        yield cache, registry
    await store.close()


async def test_an_id_with_two_schemas_resolves_only_in_a_subject(branches, tmp_path):
    for branch, name in zip(branches, ("left", "right"), strict=True):
        branch.register(name, name, Reference("it", "shared", 1, guid("old")))
    async with registry_with(recovered(*branches), tmp_path) as (_, registry):
        with pytest.raises(DataError, match="two schemas"):
            await registry.writer(ANYONE, "2")
        for id, subject in [("2", "right"), (str(guid("right")), None)]:
            writer, kind = await registry.writer(ANYONE, id, subject=subject)
            assert (writer.text, writer.imports[0].text, kind) == ("right", "old", "AVRO")


async def test_a_folder_is_imported_in_several_commits_and_refused_if_it_clashes(
    branches, tmp_path
):
    folder, other = branches
    for number in range(70):
        folder.register(f"s{number}", str(number))
    other.register("a", "other")
    async with registry_with(folder, tmp_path) as (cache, _):
        await portable.import_schemas(cache, folder.records)
        with pytest.raises(StartupError, match="a schema with id 2"):
            await portable.import_schemas(cache, other.records)
        assert cache.cluster_records == folder.records


def test_a_version_that_two_branches_gave_out_is_renumbered_with_its_references(branches):
    for branch, text in zip(branches, ("left", "right"), strict=True):
        branch.register("shared", text)
        branch.register(text, f"uses {text}", Reference("it", "shared", 2, guid(text)))
    catalog = recovered(*branches).catalog
    assert sorted(texts(catalog, "shared")) == ["left", "old", "right"]
    for text in ("left", "right"):
        [reference] = catalog.find(text, 1).schema.references
        assert catalog.at(catalog.locate(reference)).schema.text == text


def test_what_one_branch_erased_comes_back_only_if_the_other_uses_it(branches):
    left, right = branches
    left.erase("shared")
    right.register("other", "unrelated")
    assert texts(recovered(left, right).catalog, "shared") == []
    right.register("user", "new", Reference("it", "shared", 1, guid("old")))
    catalog = recovered(left, right).catalog
    assert catalog.find("shared", 1, deleted=True).version.is_deleted
    assert catalog.imports(catalog.find("user", 1).schema.references)[0].text == "old"


def test_one_backup_restored_twice_goes_on_from_different_ids():
    now_ms = 1_800_000_000_000
    first, second = (next_id_after_loss(50, now_ms=now_ms + later) for later in (0, 60_000))
    assert 100_000 < first < second
    assert next_id_after_loss(first, now_ms=0) > first


def test_a_folders_schemas_join_a_cluster_unless_an_id_or_a_version_differs(branches):
    folder, cluster = branches
    folder.register("a", "own")
    folder.commit(changes.configure(folder.catalog, GLOBAL, compatibility="NONE"))
    assert schema_merge.clash(folder.records, cluster.records) is None
    assert (CONFIG, GLOBAL) in schema_merge.to_import(folder.records, {})
    assert [kind for kind, _ in schema_merge.to_import(folder.records, cluster.records)] == [
        "schema",
        "schema-version",
    ]
    cluster.register("b", "other")
    cluster.erase("b")
    assert schema_merge.clash(folder.records, cluster.records) == "a schema with id 2"


def test_a_chain_of_references_and_a_subjects_versions_are_limited():
    catalog, references = Catalog(), ()
    for number in range(changes.MAX_VERSIONS):
        new = candidate(str(number), *references)
        for key, value in changes.register(catalog, "s", new)[1].items():
            catalog.apply(key, value)
        references = [Reference(str(number), "s", number + 1, new.guid)]
    with pytest.raises(RegistryError, match="fewer references"):
        catalog.imports(references)
    with pytest.raises(RegistryError, match="1,000 versions"):
        changes.register(catalog, "s", candidate("more"))
