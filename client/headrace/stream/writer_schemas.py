"""Fetches the schemas of a topic's Avro or Protobuf records from a registry, once each."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from headrace.connection import feed
from headrace.connection.registry import Registry
from headrace.errors import DataError
from headrace.stream.choice import RowChoice
from headrace.stream.remote import FeedClient


class WriterSchemas:
    """The schemas that one stream has met."""

    def __init__(self, remote: FeedClient, choice: RowChoice) -> None:
        self._remote = remote
        self._choice = choice
        self._registry = Registry.of(remote.target, choice.registry)
        self._schemas: dict[feed.WriterId, feed.WriterSchema] = {}
        self._versions: dict[str, dict[str, int]] = {}

    def get(self, id: feed.WriterId) -> feed.WriterSchema:
        """Return a schema. Raises `DataError` if the registry has none of the stream's format."""
        if id not in self._schemas:
            self._schemas[id] = self._remote.with_retries(partial(self._fetch, id))
        return self._schemas[id]

    def _fetch(self, id: feed.WriterId) -> feed.WriterSchema:
        subject = f"{(topic := self._remote.topic)}-value"
        found = self._registry.schema_type(id.id, subject=subject).lower()
        if found != self._choice.format:
            raise DataError(
                f"topic {topic!r} has records of schema {id.id}, which is {found} and not "
                f'{self._choice.format}; use decode="{found}"'
            )
        schema = self._registry.writer(id.id, id.message_indexes, subject=subject)
        self._versions[id.id] = self._registry.versions_of(id.id, subject=subject)
        return schema

    def oldest_first(self, ids: Sequence[feed.WriterId], *, needs_one: bool) -> list[feed.WriterId]:
        """Fetch some schemas, and order those of one subject by version, and the rest by id.

        With `on_error="skip"`, one that cannot be had is left out, but `needs_one` raises if all
        are.
        """
        found, failures = [], []
        for id in ids:
            try:
                self.get(id)
                found.append(id)
            except DataError as error:
                failures.append(error)
        if failures and not (self._choice.skip_bad and (found or not needs_one)):
            raise failures[0]
        # GUIDs have no order, so they stay in their order of appearance.
        found.sort(key=lambda each: int(each.id) if each.id.isdigit() else 2**32)
        for subject, places in self._by_subject(found).items():
            ranked = [
                (self._versions[found[at].id][subject], found[at].message_indexes, at)
                for at in places
            ]
            for place, id in zip(places, [found[at] for *_, at in sorted(ranked)], strict=True):
                found[place] = id
        return found

    def _by_subject(self, ids: Sequence[feed.WriterId]) -> dict[str, list[int]]:
        """Group the ids' indexes by the subject that the topic's serializer likely used."""
        topic, groups = self._remote.topic, defaultdict(list)
        counts = Counter(subject for id in ids for subject in self._versions[id.id])

        def likelihood(subject: str) -> tuple[bool, bool, bool, int, str]:
            prefix, dash, suffix = subject.rpartition("-")
            is_own = prefix == topic and suffix != "key"
            return is_own and suffix == "value", is_own, not dash, counts[subject], subject

        for index, id in enumerate(ids):
            if subjects := self._versions[id.id]:
                groups[max(subjects, key=likelihood)].append(index)
        return groups
