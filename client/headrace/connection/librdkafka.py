"""The librdkafka settings and error translation that `Producer`, `Consumer` and `Admin` share."""

import json
import os
from base64 import urlsafe_b64decode
from functools import partial
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from headrace.connection.bootstrap import Bootstrap
from headrace.connection.credentials import Credentials, tls_context
from headrace.errors import (
    AccessDenied,
    BrokerUnavailable,
    Error,
    InvalidArgument,
    TopicExists,
    topic_not_found,
)

ANSWER_TIMEOUT_S = 8.0
_LEADER_CHECK_TIMEOUT_S = 1.0
_MAX_STRING_BYTES = 2**15 - 1
_INVALID = {
    KafkaError._INVALID_ARG,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.INVALID_REQUEST,
    KafkaError.TOPIC_EXCEPTION,
}
DENIED = {
    KafkaError._AUTHENTICATION,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
}


def base_config(target: Bootstrap) -> dict[str, Any]:
    credentials = target.credentials
    tls = any(tls_context(credentials, endpoint.host) for endpoint in target.endpoints)
    config = {
        "bootstrap.servers": ",".join(map(str, target.endpoints)),
        "client.id": "headrace",
        "log_level": 0,  # librdkafka would repeat on standard error what is raised anyway.
        "security.protocol": "sasl_" * credentials.logs_in + ("ssl" if tls else "plaintext"),
        "sasl.mechanism": "OAUTHBEARER" if credentials.has_token else credentials.user and "PLAIN",
        "oauth_cb": partial(_token_and_expiry, credentials) if credentials.has_token else None,
        "sasl.username": credentials.user,
        "sasl.password": credentials.password,
        "ssl.ca.location": credentials.ca_file,
        "ssl.certificate.location": credentials.cert_file,
        "ssl.key.location": credentials.key_file or credentials.cert_file,
    }
    return {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in config.items()
        if value is not None
    }


def _token_and_expiry(credentials: Credentials, _: object) -> tuple[str, float]:
    """Return a token and its expiry, before which librdkafka asks for the next."""
    token = credentials.current_token()
    claims = json.loads(urlsafe_b64decode(token.split(".")[1] + "=="))
    return token, float(claims.get("exp", 0))


def check_string(what: str, text: str) -> None:
    """Refuse text that Kafka's protocol cannot carry. librdkafka would garble its length."""
    if len(text.encode(errors="replace")) > _MAX_STRING_BYTES:
        raise InvalidArgument(
            f"{what} {text!r} is too long; use {_MAX_STRING_BYTES:,} bytes at most"
        )


def refusal_of(target: Bootstrap) -> AccessDenied | None:
    """Return why the brokers now refuse a client's credentials, if they do."""
    try:
        target.check()
    except AccessDenied as refusal:
        return refusal
    except BrokerUnavailable:
        pass
    return None


def leaderless(client: Consumer | Producer, topic: str) -> list[int]:
    """Return a topic's partitions that have no leader, or none if no broker answers quickly."""
    try:
        partitions = (
            client.list_topics(topic, timeout=_LEADER_CHECK_TIMEOUT_S).topics[topic].partitions
        )
    except KafkaException:
        return []
    return sorted(index for index, each in partitions.items() if each.leader < 0)


def translate(error: KafkaError, *, topic: str, target: Bootstrap) -> Error:
    """Return the Headrace error for one of librdkafka's."""
    code = error.code()
    if code in DENIED:
        cause, _, fix = error.str().partition("; ")
        subject = f"topic {topic!r}: " if topic and repr(topic) not in cause else ""
        return AccessDenied(f"{subject}{cause}; {fix or 'see `headrace user grant`'}")
    if code == KafkaError.UNKNOWN_TOPIC_OR_PART:
        return topic_not_found(topic, ())
    if code == KafkaError.TOPIC_ALREADY_EXISTS:
        return TopicExists(f"topic {topic!r} already exists; delete it, or choose another name")
    if code in _INVALID:
        return InvalidArgument(error.str())
    return BrokerUnavailable(
        f"the broker at {target.endpoints[0]} did not answer ({error.str()}); check that "
        "this is its Kafka port, and that its advertised_address can be reached from here"
    )
