"""A minimal Kafka client that sends exactly the request, and the API version, that it is given."""

import socket
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Self

from kio.index import load_request_schema, load_response_schema
from kio.serial import entity_reader

from headrace.connection.address import parse_address
from headrace.errors import Error
from headrace.records.batch import Header, split_batches
from headrace.units import MIB
from headrace_broker.kafka.messages import encode

PRODUCE, FETCH, LIST_OFFSETS, METADATA = range(4)
API_VERSIONS, CREATE_TOPICS, DELETE_TOPICS, INIT_PRODUCER_ID, DESCRIBE_CONFIGS = 18, 19, 20, 22, 32
DESCRIBE_QUORUM = 55
TIMEOUT = timedelta(seconds=30)
_COORDINATOR_LOAD_IN_PROGRESS = 14


def encode_request(key: int, version: int, correlation_id: int = 0, /, **fields: Any) -> bytes:
    """Encode a request with its size and header. Fields that this version lacks are left out."""
    schema = load_request_schema(key, version)
    header = struct.pack(">hhih", key, version, correlation_id, -1) + b"\0" * schema.__flexible__
    body = encode(schema, {"timeout": TIMEOUT, **fields})
    return (len(header) + len(body)).to_bytes(4) + header + body


def produce_fields(topic: str, partition: int, batch: bytes | memoryview) -> dict[str, Any]:
    data = [{"index": partition, "records": bytes(batch)}]
    return {"acks": -1, "topic_data": [{"name": topic, "partition_data": data}]}


def decode_response(key: int, version: int, frame: bytes) -> Any:
    """Decode a response. `frame` excludes the size prefix, and so starts at the correlation id."""
    schema = load_response_schema(key, version)
    return entity_reader(schema)(frame, 4 + (schema.__flexible__ and key != API_VERSIONS))[0]


class WireConnection:
    """A blocking connection to one broker. It does not route requests to leaders."""

    def __init__(self, address: str, timeout_s: float = TIMEOUT.total_seconds()) -> None:
        self.socket = socket.create_connection(parse_address(address)[0], timeout_s)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._reader = self.socket.makefile("rb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._reader.close()
        self.socket.close()

    def read_frame(self) -> bytes:
        size_bytes = int.from_bytes(self._reader.read(4))
        frame = self._reader.read(size_bytes)
        if not 0 < size_bytes == len(frame):
            raise ConnectionError("the broker closed the connection")
        return frame

    def call(self, key: int, version: int, /, **fields: Any) -> Any:
        return self.send(key, version, **fields)()

    def send(self, key: int, version: int, /, **fields: Any) -> Callable[[], Any]:
        """Send a request, and return a function that waits for its response."""
        self.socket.sendall(encode_request(key, version, **fields))
        return lambda: decode_response(key, version, self.read_frame())

    def metadata(self, *topics: str) -> Any:
        """Send a Metadata request for the brokers and these topics, without auto-creating any."""
        wanted = [{"name": name} for name in topics]
        return self.call(METADATA, 4, topics=wanted, allow_auto_topic_creation=False)

    def create_topic(
        self, name: str, partitions: int, config: Mapping[str, str] | None = None
    ) -> None:
        configs = [{"name": key, "value": value} for key, value in (config or {}).items()]
        topic = {"name": name, "num_partitions": partitions, "replication_factor": -1}
        wanted = topic | {"assignments": [], "configs": configs}
        _check(self.call(CREATE_TOPICS, 4, topics=[wanted]).topics[0], f"create {name}")

    def delete_topic(self, name: str) -> None:
        _check(self.call(DELETE_TOPICS, 3, topic_names=(name,)).responses[0], f"delete {name}")

    def new_producer(self) -> dict[str, int]:
        """Get a producer id and epoch, retrying while the coordinator is loading."""
        fields = {"transactional_id": None, "transaction_timeout": TIMEOUT}
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        while (
            given := self.call(INIT_PRODUCER_ID, 1, **fields)
        ).error_code == _COORDINATOR_LOAD_IN_PROGRESS:
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        _check(given, "get a producer id")
        return {"producer_id": given.producer_id, "producer_epoch": given.producer_epoch}

    def is_led(self, topic: str, partition: int) -> bool:
        """Say whether this broker serves a partition yet. In Kafka that lags its creation."""
        wanted = {"name": topic, "partitions": [{"partition_index": partition, "timestamp": -1}]}
        answer = self.call(LIST_OFFSETS, 1, replica_id=-1, topics=[wanted])
        return not answer.topics[0].partitions[0].error_code

    def read_partition(
        self, topic: str, partition: int, offset: int = 0
    ) -> Iterator[tuple[Header, memoryview]]:
        """Yield every batch from an offset to the high watermark."""
        while True:
            wanted = {
                "partition": partition,
                "fetch_offset": offset,
                "partition_max_bytes": 8 * MIB,
            }
            topics = [{"topic": topic, "partitions": [wanted]}]
            response = self.call(
                FETCH,
                11,
                max_wait=timedelta(),
                min_bytes=0,
                topics=topics,
                forgotten_topics_data=[],
            )
            answer = response.responses[0].partitions[0]
            _check(answer, f"read {topic} at offset {offset}")
            for header, batch in split_batches(memoryview(answer.records)):
                offset = header.end_offset
                yield header, batch
            if offset >= answer.high_watermark:
                return


def _check(answer: Any, action: str) -> None:
    if answer.error_code:
        raise Error(f"cannot {action}: {answer.error_code.name}")
