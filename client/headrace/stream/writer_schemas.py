"""Fetches the schemas of a topic's Avro or Protobuf records from a registry, once each."""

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
        self._versions: dict[str, int | None] = {}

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
        self._versions[id.id] = self._registry.version_in(subject, id.id)
        return schema

    def oldest_first(self, ids: Sequence[feed.WriterId]) -> list[feed.WriterId]:
        """Fetch some schemas, and order them by version, or by id if any is of another subject.

        With `on_error="skip"`, one that cannot be had is left out, unless all are.
        """
        found, failures = [], []
        for id in ids:
            try:
                self.get(id)
                found.append(id)
            except DataError as error:
                failures.append(error)
        if failures and not (self._choice.skip_bad and found):
            raise failures[0]
        if all(self._versions[each.id] for each in found):
            return sorted(found, key=lambda each: (self._versions[each.id], each.message_indexes))
        # GUIDs have no order, so they stay in their order of appearance.
        return sorted(found, key=lambda each: int(each.id) if each.id.isdigit() else 2**32)
