"""What `Producer` and `Admin` share: librdkafka's settings, and its errors as Headrace's."""

from typing import Any

from confluent_kafka import KafkaError

from headrace.address import Endpoint
from headrace.errors import (
    BrokerUnavailable,
    Error,
    InvalidArgument,
    TopicExists,
    topic_not_found,
)

ANSWER_TIMEOUT_S = 8.0
_INVALID = {
    KafkaError._INVALID_ARG,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.INVALID_REQUEST,
    KafkaError.TOPIC_EXCEPTION,
}


def base_config(endpoints: list[Endpoint]) -> dict[str, Any]:
    # Its log would repeat, on standard error, what is raised.
    servers = ",".join(map(str, endpoints))
    return {"bootstrap.servers": servers, "client.id": "headrace", "log_level": 0}


def translate(error: KafkaError, *, topic: str, endpoints: list[Endpoint]) -> Error:
    code = error.code()
    if code == KafkaError.UNKNOWN_TOPIC_OR_PART:
        return topic_not_found(topic, ())
    if code == KafkaError.TOPIC_ALREADY_EXISTS:
        return TopicExists(f"topic {topic!r} already exists; delete it, or choose another name")
    if code in _INVALID:
        return InvalidArgument(error.str())
    return BrokerUnavailable(
        f"the broker at {endpoints[0]} did not answer ({error.str()}); check that this is its "
        "Kafka port, and that its advertised_address can be reached from here"
    )
