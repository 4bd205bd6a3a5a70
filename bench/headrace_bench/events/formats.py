"""A click event of 19 fields, and how confluent-kafka writes and reads it in each format."""

import json
import random
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any, Literal, NamedTuple

from confluent_kafka import Producer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, message_factory

import headrace
from headrace.decoding.proto_files import compile_file

Format = Literal["avro", "protobuf", "json"]
Event = dict[str, Any]

FORMATS: tuple[Format, ...] = ("avro", "protobuf", "json")
PARTITIONS = 4
_DISTINCT_EVENTS = 20_000
_LONGS = ["user", "item", "session", "time_ms", "position", "category", "shop", "age", "visits"]
_DOUBLES = ["price", "score", "dwell_s", "discount", "rating"]
_TYPES = (
    dict.fromkeys(_LONGS, ("long", "int64"))
    | dict.fromkeys(_DOUBLES, ("double", "double"))
    | dict.fromkeys(["clicked", "is_mobile"], ("boolean", "bool"))
    | dict.fromkeys(["country", "query"], ("string", "string"))
    | {"history": ({"type": "array", "items": "long"}, "repeated int64")}
)
"""Each field's type in Avro and in Protobuf."""


class Codec(NamedTuple):
    """The functions from an event to a record's value, and back."""

    serialize: Callable[[Event], Any]
    deserialize: Callable[[bytes], Any]


def make_event(rng: random.Random) -> Event:
    event: Event = {name: rng.randrange(10 ** rng.randint(1, 9)) for name in _LONGS}
    event |= {name: round(rng.uniform(0, 100), 3) for name in _DOUBLES}
    event |= {"clicked": rng.random() < 0.1, "is_mobile": rng.random() < 0.6}
    event |= {"country": rng.choice(["de", "in", "us"]), "query": f"shoes size {rng.randrange(50)}"}
    return event | {"history": [rng.randrange(10**6) for _ in range(rng.randrange(8))]}


def codec_of(format: Format, registry_url: str, topic: str) -> Codec:
    """Return the usual serializers. JSON uses `json`, which is faster than `JSONDeserializer`."""
    if format == "json":
        return Codec(lambda event: json.dumps(event).encode(), json.loads)
    registry: Any = SchemaRegistryClient({"url": registry_url})
    context = SerializationContext(topic, MessageField.VALUE)
    if format == "avro":
        fields = [{"name": name, "type": kind} for name, (kind, _) in _TYPES.items()]
        schema = json.dumps({"type": "record", "name": "Click", "fields": fields})
        write: Any = AvroSerializer(registry, schema)
        read: Any = AvroDeserializer(registry)
        return Codec(lambda event: write(event, context), lambda value: read(value, context))
    message = _message_class()
    write, read = ProtobufSerializer(message, registry), ProtobufDeserializer(message)

    def deserialize(value: bytes) -> Event:
        parsed = read(
            value, context
        )  # Reading the fields is several times as fast as MessageToDict.
        return {name: getattr(parsed, name) for name in _TYPES} | {"history": list(parsed.history)}

    return Codec(lambda event: write(message(**event), context), deserialize)


def _message_class() -> Any:
    lines = (f"{kind} {name} = {n};" for n, (name, (_, kind)) in enumerate(_TYPES.items(), 1))
    pool = descriptor_pool.DescriptorPool()
    for file in compile_file(f'syntax = "proto3"; message Click {{ {" ".join(lines)} }}', ()):
        pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Click"))


def encoded_events(codec: Codec) -> list[bytes]:
    rng = random.Random(0)
    return [codec.serialize(make_event(rng)) for _ in range(_DISTINCT_EVENTS)]


def write_events(address: str, topic: str, values: list[bytes], count: int) -> None:
    """Make a topic of `count` records, which repeat `values`."""
    headrace.Admin(address).create_topic(topic, partitions=PARTITIONS)
    producer = Producer({"bootstrap.servers": address, "linger.ms": 20, "log_level": 0})
    for number, value in enumerate(islice(cycle(values), count)):
        producer.produce(topic, value, partition=number % PARTITIONS)
        if number % 50_000 == 0:
            producer.flush()
    producer.flush()
