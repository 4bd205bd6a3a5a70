"""Which topics follow the cluster's default replication factor, and so gain replicas over time.

A topic follows the default unless somebody chose its factor or its replicas, as recorded in
`TopicSpec.has_default_factor`. A record may lack that field, if an earlier release wrote it or
imported it from a single broker's folder. The controller then infers the value from the order in
which topics and brokers appeared in the store.
"""

from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.records import TopicSpec


def may_have_default_factor(spec: TopicSpec, earlier_members: Collection[int]) -> bool:
    """Say whether the default replication factor could have produced a topic's first replicas.

    `earlier_members` are the brokers that had joined when the topic's record was first written.
    Where an explicit choice and the default would have given the same replicas, this returns True,
    since adding replicas is the safer mistake.
    """
    replicas = spec.first_replicas[0]
    was_imported = not set(replicas) <= set(earlier_members)
    return was_imported or len(replicas) >= len(earlier_members)


async def classify(
    cache: MetadataCache, names: Iterable[str], *, is_interrupted: Callable[[], bool]
) -> None:
    """Infer and store `has_default_factor` for each named topic whose record lacks it.

    Each topic takes two requests to the store, so this stops early once `is_interrupted`.
    """
    topics, members, joined = cache.topics, cache.members, dict[int, int]()
    for name in names:
        while (spec := topics.get(name)) and spec.has_default_factor is None:
            if is_interrupted():
                return
            seen = topics.if_unchanged(name)
            for node_id in set(members).difference(joined):
                joined[node_id] = await cache.store.first_revision(members.path(node_id))
            created = await cache.store.first_revision(topics.path(name))
            earlier = [node_id for node_id, revision in joined.items() if revision < created]
            new = replace(spec, has_default_factor=may_have_default_factor(spec, earlier))
            await cache.commit(seen, [topics.change(name, new)])


async def opt_out(cache: MetadataCache, name: str) -> None:
    """Record that a topic's replicas were chosen explicitly, so that the controller adds none."""
    topics = cache.topics
    while (spec := topics.get(name)) and spec.has_default_factor is not False:
        change = topics.change(name, replace(spec, has_default_factor=False))
        await cache.commit(topics.if_unchanged(name), [change])
