"""Requests and responses in any version, through kio.

kio has a class per message and version. Handlers stay free of both: they read a request's
attributes, and answer with plain dicts from which each version takes the fields that it has.
"""

import dataclasses
import io
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

from kio.index import load_request_schema, load_response_schema
from kio.serial import entity_reader, entity_writer
from kio.serial.errors import SerialError

from headrace_broker.cluster.node import Node
from headrace_broker.kafka.bounds import Cursor, Malformed, Schema, checked, nested_schema

Fields = Mapping[str, Any]
Body = list[bytes | memoryview]
"""A response without its header. Views in it are sent or copied before the loop runs again."""

CLIENT_ID_AT = 8


class Request(NamedTuple):
    key: int
    version: int
    body: Any
    local_host: str
    """The address that the client reached this broker on."""

    @property
    def flexible(self) -> bool:
        return bool(self.body.__flexible__)

    def respond(self, **fields: Any) -> Body:
        return [encode_response(self.key, self.version, fields)]


class Api(NamedTuple):
    key: int
    versions: range
    handle: Callable[[Node, Request], Awaitable[Body]]


def decode_request(frame: memoryview, key: int, version: int, local_host: str) -> Request:
    """Raises `Malformed`."""
    schema = _request_schema(key, version)
    header = Cursor(frame, CLIENT_ID_AT)
    header.skip(header.length(2))
    if schema.__flexible__:
        header.skip_tags()
    try:
        body, _ = entity_reader(schema)(checked(schema, frame[header.position :]), 0)
    except (SerialError, ValueError, OverflowError) as error:
        raise Malformed(f"a field is invalid: {error}") from None
    return Request(key, version, body, local_host)


def encode_response(key: int, version: int, fields: Fields) -> bytes:
    return encode(_response_schema(key, version), {"throttle_time": timedelta(), **fields})


def encode(schema: Schema, fields: Fields) -> bytes:
    buffer = io.BytesIO()
    entity_writer(schema)(buffer, _build(schema, fields))
    return buffer.getvalue()


@cache
def _request_schema(key: int, version: int) -> Schema:
    return load_request_schema(key, version)


@cache
def _response_schema(key: int, version: int) -> Schema:
    return load_response_schema(key, version)


@cache
def _layout(schema: Schema) -> dict[str, Schema | None]:
    return {field.name: nested_schema(field.type) for field in dataclasses.fields(schema)}


def _build(schema: Schema, fields: Fields) -> Any:
    values = {}
    for name, nested in _layout(schema).items():
        if name in fields:
            value = fields[name]
            values[name] = value and tuple(_build(nested, v) for v in value) if nested else value
    return schema(**values)
