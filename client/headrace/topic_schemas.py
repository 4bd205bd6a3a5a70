"""A writer's knowledge of its topics' schemas, which stops a table that readers could not use."""

import threading
from typing import TYPE_CHECKING

import msgspec

from headrace.errors import TopicNotFound
from headrace.target import Target

if TYPE_CHECKING:
    import pyarrow as pa


class TopicSchemas:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._admitted: dict[str, list[pa.Schema]] = {}
        self._lock = threading.Lock()

    def admit(self, topic: str, schema: "pa.Schema") -> None:
        """Raises `DataError`. The broker is asked once per topic and schema."""
        from headrace.formats.schemas import check_compatible, read_schema

        with self._lock:
            admitted = self._admitted.setdefault(topic, [])
            if schema not in admitted:
                # What was admitted here may not have reached the broker yet.
                known = [*map(read_schema, self._stored(topic)), *admitted]
                check_compatible(known, schema, topic=topic)
                admitted.append(schema)

    def _stored(self, topic: str) -> list[bytes]:
        try:
            answer = self._target.call("GET", "feed", "schemas", topic)
        except TopicNotFound:
            return []
        return msgspec.msgpack.decode(answer, type=list[bytes])
