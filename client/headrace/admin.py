"""Creating, inspecting and deleting topics and their snapshots."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import msgspec
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from headrace.address import DEFAULT_ADDRESS, find_http, parse_address
from headrace.errors import InvalidArgument, TopicExists
from headrace.librdkafka import base_config, translate
from headrace.names import check_snapshot_name, check_topic_name
from headrace.web_client import TIMEOUT_S, WebClient


@dataclass(frozen=True, kw_only=True)
class PartitionInfo:
    """`hot_bytes` and `disk_bytes` overlap: spilled data stays hot until its room is needed."""

    index: int
    start_offset: int
    end_offset: int
    size_bytes: int
    hot_bytes: int
    disk_bytes: int


@dataclass(frozen=True, kw_only=True)
class TopicInfo:
    name: str
    id: str
    config: dict[str, str]
    partitions: list[PartitionInfo]

    @property
    def records(self) -> int:
        return sum(p.end_offset - p.start_offset for p in self.partitions)

    @property
    def size_bytes(self) -> int:
        return sum(p.size_bytes for p in self.partitions)

    @property
    def hot_bytes(self) -> int:
        return sum(p.hot_bytes for p in self.partitions)

    @property
    def disk_bytes(self) -> int:
        return sum(p.disk_bytes for p in self.partitions)


@dataclass(frozen=True, kw_only=True)
class SnapshotInfo:
    """The offsets are per partition, and the times are since the Unix epoch."""

    name: str
    start_offsets: list[int]
    end_offsets: list[int]
    leader_epochs: list[int]
    created_ms: int
    used_ms: int
    pinned: bool
    expired: bool


class Admin:
    """Manages a broker's topics. Every method raises `BrokerUnavailable` if it is out of reach."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._endpoints = parse_address(address)
        self._client: AdminClient | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._client = None

    def create_topic(
        self,
        name: str,
        *,
        partitions: int | None = None,
        config: Mapping[str, str | int] | None = None,
        exist_ok: bool = False,
    ) -> TopicInfo:
        """Create a topic. `config` takes Kafka's names, such as `retention.ms`.

        Raises `TopicExists` unless `exist_ok`, which leaves an existing topic as it is.
        """
        check_topic_name(name)
        if partitions is not None and not (isinstance(partitions, int) and 0 < partitions < 2**31):
            raise InvalidArgument(f"a topic cannot have {partitions!r} partitions; use 1 or more")
        settings = {key: str(value) for key, value in (config or {}).items()}
        topic = NewTopic(name, partitions or -1, config=settings)
        try:
            self._change(
                name, lambda kafka: kafka.create_topics([topic], request_timeout=TIMEOUT_S)
            )
        except TopicExists:
            if not exist_ok:
                raise
        return self.describe_topic(name)

    def delete_topic(self, name: str) -> None:
        """Delete a topic and all of its records. Raises `TopicNotFound`."""
        self.describe_topic(name)  # Its error suggests the name that was meant.
        self._change(name, lambda kafka: kafka.delete_topics([name], request_timeout=TIMEOUT_S))

    def describe_topic(self, name: str) -> TopicInfo:
        """Raises `TopicNotFound`."""
        check_topic_name(name)
        return msgspec.json.decode(self._call("GET", "topics", name), type=TopicInfo)

    def list_topics(self) -> list[TopicInfo]:
        return msgspec.json.decode(self._call("GET", "topics"), type=list[TopicInfo])

    def create_snapshot(self, topic: str, name: str, *, pinned: bool = False) -> SnapshotInfo:
        """Name the topic as it is now, unless the name exists. `pinned` keeps it from expiring."""
        return self._snapshot("PUT", topic, name, {"pinned": True} if pinned else {})

    def pin_snapshot(self, topic: str, name: str, *, pinned: bool = True) -> SnapshotInfo:
        """Keep a snapshot from expiring, or let it again. Raises `SnapshotUnavailable`."""
        return self._snapshot("PATCH", topic, name, {"pinned": pinned})

    def drop_snapshot(self, topic: str, name: str) -> None:
        """Forget a name, and let retention have its data. Raises `SnapshotUnavailable`."""
        self._snapshot("DELETE", topic, name, {})

    def list_snapshots(self, topic: str) -> list[SnapshotInfo]:
        check_topic_name(topic)
        return msgspec.json.decode(
            self._call("GET", "topics", topic, "snapshots"), type=list[SnapshotInfo]
        )

    def _snapshot(
        self, method: str, topic: str, name: str, change: Mapping[str, bool]
    ) -> SnapshotInfo:
        check_topic_name(topic)
        check_snapshot_name(name)
        answer = self._call(
            method, "topics", topic, "snapshots", name, body=msgspec.json.encode(change)
        )
        return msgspec.json.decode(answer, type=SnapshotInfo)

    def _call(self, method: str, *path: str, body: bytes | None = None) -> bytes:
        with closing(WebClient(find_http(self._endpoints))) as web:
            return web.call(method, *path, body=body)

    def _change(self, name: str, call: Callable[[AdminClient], Mapping[str, Future[Any]]]) -> None:
        find_http(self._endpoints)  # Fails at once, where librdkafka would go on trying.
        if (client := self._client) is None:
            client = self._client = AdminClient(base_config(self._endpoints))
        try:
            call(client)[name].result()
        except KafkaException as error:
            raise translate(error.args[0], topic=name, endpoints=self._endpoints) from None
