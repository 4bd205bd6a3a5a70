"""confluent-kafka's registry client, serializers and deserializers, unchanged."""

import json

import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.support.registry import message_class, proto, record, reference, url_of


@pytest.fixture
def client(broker):
    """Make clients, so that a reader has nothing in its cache from the writer."""
    made = []

    def client():
        made.append(SchemaRegistryClient({"url": url_of(broker)}))
        return made[-1]

    yield client
    for each in made:
        each.close()


@pytest.fixture
def context(topic):
    return SerializationContext(topic, MessageField.VALUE, headers=[])


def test_the_client_manages_a_subject(client, subject, topic):
    first, second = (Schema(record(*fields, doc=topic), "AVRO") for fields in ("a", "ab"))
    breaking = Schema(record({"name": "n", "type": "int"}), "AVRO")
    registered = client().register_schema_full_response(subject, first)
    id, fresh = registered.schema_id, client()
    assert json.loads(fresh.get_schema(id).schema_str) == json.loads(first.schema_str)
    assert client().get_schema_by_guid(registered.guid) == fresh.get_schema(id)
    assert fresh.lookup_schema(subject, first).version == 1
    assert fresh.test_compatibility(subject, second)
    assert not fresh.test_compatibility_all_versions(subject, breaking)
    with pytest.raises(SchemaRegistryError, match=r"Click\.n") as caught:
        fresh.register_schema(subject, breaking)
    assert (caught.value.http_status_code, caught.value.error_code) == (409, 40901)
    assert fresh.register_schema(subject, second) == fresh.get_latest_version(subject).schema_id
    assert (
        fresh.get_subjects(subject_prefix=topic) == fresh.get_subjects_by_schema_id(id) == [subject]
    )
    assert [each.version for each in fresh.get_schema_versions(id)] == [1]
    fresh.set_compatibility(subject, "full")
    assert fresh.get_compatibility(subject) == fresh.get_config(subject).compatibility_level.value
    assert fresh.update_mode(subject, "READWRITE") == fresh.get_global_mode()
    assert fresh.delete_version(subject, 2) == 2
    assert fresh.delete_subject(subject) == [1]
    assert fresh.delete_subject(subject, permanent=True) == [1, 2]


@pytest.mark.parametrize("conf", [{}, {"schema.id.serializer": header_schema_id_serializer}])
def test_avro_with_a_reference_and_a_second_version(client, context, topic, conf):
    client().register_schema(topic, Schema(record("city", name="geo.Place"), "AVRO"))
    references = [SchemaReference("geo.Place", topic, 1)]
    for more in ([], ["page"]):
        schema = Schema(record({"name": "at", "type": "geo.Place"}, *more), "AVRO", references)
        value = {"at": {"city": "Bergen"}, **dict.fromkeys(more, "home")}
        context.headers = []
        data = AvroSerializer(client(), schema, conf=conf)(value, context)
        assert AvroDeserializer(client())(data, context) == value
    assert client().get_versions(f"{topic}-value") == [1, 2]


def test_json_with_a_reference_and_a_second_version(client, context, topic):
    client().register_schema(topic, Schema('{"type": "string"}', "JSON"))
    references = [SchemaReference("city.json", topic, 1)]
    for more in ({}, {"page": {"type": "string"}}):
        properties = {"city": {"$ref": "city.json"}, **more}
        text = {"title": "Click", "properties": properties, "additionalProperties": False}
        schema, value = Schema(json.dumps(text), "JSON", references), dict.fromkeys(properties, "a")
        data = JSONSerializer(schema, client())(value, context)
        assert JSONDeserializer(None, schema_registry_client=client())(data, context) == value
    assert client().get_versions(f"{topic}-value") == [1, 2]


def click_text(place_file, more=""):
    body = f"message Click {{ geo.Place at = 1; google.protobuf.Timestamp time = 2; {more} }}"
    return proto(
        f"// A visit.\nmessage Unused {{}} {body}", place_file, "google/protobuf/timestamp.proto"
    )


PLACE = proto("package geo; message Place { string city = 1; }")


def test_protobuf_with_imports_is_served_as_source_too(client, context, rest, topic, subject):
    place_file = f"geo/{topic}.proto"
    for more in ("", "map<string, int32> counts = 3;"):
        kind = message_class("Click", click_text(place_file, more), {place_file: PLACE})
        value = kind(at={"city": "Oslo"}, time={"seconds": 5})
        data = ProtobufSerializer(kind, writer := client())(value, context)
        for reader in (client(), writer):
            assert ProtobufDeserializer(kind, {}, reader)(data, context) == value
    latest = rest.get(f"/subjects/{subject}/versions/2")
    assert "map<string, int32> counts = 3;" in latest["schema"]
    assert latest["references"] == [reference(place_file, place_file)]
    assert client().get_referenced_by(place_file, 1) == [latest["id"] - 1, latest["id"]]


@pytest.mark.parametrize("conf", [{}, {"use.latest.version": True}])
def test_protobuf_that_was_registered_as_source_serves_python(client, context, rest, topic, conf):
    place_file = "geo/place.proto"
    rest.register(place_file, PLACE, schemaType="PROTOBUF")
    text, references = click_text(place_file), [reference(place_file, place_file)]
    id = rest.register(f"{topic}-value", text, schemaType="PROTOBUF", references=references)
    assert rest.get(f"/schemas/ids/{id}")["schema"] == text
    kind = message_class("Click", text, {place_file: PLACE})
    value = kind(at={"city": "Oslo"})
    data = ProtobufSerializer(kind, client(), conf | {"auto.register.schemas": False})(
        value, context
    )
    assert int.from_bytes(data[1:5]) == id
    assert ProtobufDeserializer(kind, {}, client())(data, context) == value
