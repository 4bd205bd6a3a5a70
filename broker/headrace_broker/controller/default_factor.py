"""Which topics follow the cluster's default replication factor, and so gain replicas over time.

A topic does unless somebody chose its factor or its replicas. `TopicSpec.has_default_factor` says
which. A record without that field was brought by a single broker's folder, or was written before
the field existed, and the order in which topics and brokers appeared in the store then decides.
"""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from headrace_broker.metadata.cache import MetadataCache
from headrace_broker.metadata.records import TopicSpec


def may_have_default_factor(spec: TopicSpec, earlier_members: Collection[int]) -> bool:
    """Say whether the default can explain a topic's first replicas.

    `earlier_members` are the brokers that had joined when the topic's record was first written.
    Where a choice and the default would have given the same replicas, the safer answer is yes.
    """
    replicas = spec.first_replicas[0]
    was_brought = not set(replicas) <= set(earlier_members)
    return was_brought or len(replicas) >= len(earlier_members)


async def classify(cache: MetadataCache, names: Iterable[str]) -> None:
    """Store `has_default_factor` for those of the topics whose records lack it."""
    topics, members = cache.topics, cache.members
    for name in names:
        while (spec := topics.get(name)) and spec.has_default_factor is None:
            seen = topics.as_seen(name)
            created = await cache.store.first_revision(topics.path(name))
            earlier = [
                node_id
                for node_id in list(members)
                if await cache.store.first_revision(members.path(node_id)) < created
            ]
            new = replace(spec, has_default_factor=may_have_default_factor(spec, earlier))
            await cache.commit(seen, [topics.change(name, new)])


async def opt_out(cache: MetadataCache, name: str) -> None:
    """Record that a topic's replicas are chosen, so that the controller adds none."""
    topics = cache.topics
    while (spec := topics.get(name)) and spec.has_default_factor is not False:
        change = topics.change(name, replace(spec, has_default_factor=False))
        await cache.commit(topics.as_seen(name), [change])
