"""A request of any served version is read or is `Malformed`, and our own parsers agree with kio."""

import dataclasses
import struct
from contextlib import suppress
from typing import get_args, get_origin
from uuid import UUID

from kio.index import load_request_schema, load_response_schema
from kio.serial import entity_reader

from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.apis import fetch, produce
from headrace_broker.kafka.apis.api_versions import SERVED
from headrace_broker.kafka.bounds import _WIDTHS, Malformed, checked, nested_schema
from headrace_broker.kafka.fetch_parser import Fetch
from headrace_broker.kafka.messages import Api, decode_request, in_ms
from headrace_broker.kafka.produce_parser import ProduceParser
from tests.fuzz.mutation import Liar

_PRODUCE = Api(produce.KEY, produce.VERSIONS, None)
_REFUSAL = ApiError(Code.INVALID_RECORD, "")


def _write_struct(liar, schema):
    flexible = schema.__flexible__
    fields = [field for field in dataclasses.fields(schema) if "tag" not in field.metadata]
    return b"".join(_write_field(liar, f, flexible) for f in fields) + _write_tags(liar, flexible)


def _write_field(liar, field, flexible):
    def element():
        if nested := nested_schema(field.type):
            return _write_struct(liar, nested)
        return _write_value(liar, field.metadata["kafka_type"], flexible)

    if not any(get_origin(option) is tuple for option in (field.type, *get_args(field.type))):
        return element()
    count = liar.rng.choice([0, 1, 1, 1, 1, 3])
    return _write_length(liar, count, 4, flexible) + b"".join(element() for _ in range(count))


def _write_value(liar, kafka_type, flexible):
    if width := _WIDTHS.get(kafka_type):
        return liar.fixed(liar.rng.randrange(2 if width == 1 else 50), width)
    data = liar.rng.choice([b"", b"t", "é".encode(), b"x" * 130])
    return _write_length(liar, len(data), 2 if kafka_type == "string" else 4, flexible) + data


def _write_length(liar, length, width, flexible):
    return liar.unsigned(length + 1) if flexible else liar.fixed(length, width)


def _write_tags(liar, flexible):
    if not flexible:
        return b""
    tags = [bytes(liar.rng.randrange(4)) for _ in range(liar.rng.choice([0] * 8 + [1, 2]))]
    fields = (liar.unsigned(90 + n) + liar.unsigned(len(tag)) + tag for n, tag in enumerate(tags))
    return liar.unsigned(len(tags)) + b"".join(fields)


def _decode(frame, api, version):
    with suppress(Malformed):
        return decode_request(memoryview(frame), api, version, None).body


def _parse_produce(parser, frame, version):
    with suppress(Malformed):
        return parser.parse(memoryview(frame), version)


def _check_produce(liar, frame, version, kio):
    parser = ProduceParser()
    parsed = _parse_produce(parser, frame, version)
    for sequel in (frame, liar.edited(frame), frame[:-1], frame[:-1] + b"\1"):
        afresh = _parse_produce(ProduceParser(), sequel, version)
        assert _parse_produce(parser, sequel, version) == afresh, "the last request had a say"
    if parsed and kio:
        acks, items, ending = parsed
        assert (acks, [item[1:] for item in items]) == (
            kio.acks,
            [(t.name, p.index, p.records or b"") for t in kio.topic_data for p in t.partition_data],
        )
        results = (lead + produce._failure(index, _REFUSAL, version) for lead, _, index, _ in items)
        answer = b"".join(results) + ending
        response, size_bytes = entity_reader(load_response_schema(produce.KEY, version))(answer, 0)
        assert size_bytes == len(answer)
        assert [each.name for each in response.responses] == [t.name for t in kio.topic_data]
    return parsed


def _check_fetch(frame, version, kio):
    parsed = _decode(frame, fetch.API, version)
    if parsed and kio:
        limits = (in_ms(kio.max_wait), kio.min_bytes, kio.max_bytes, kio.isolation_level == 1)

        def key(topic):
            return topic.topic if version < 13 else topic.topic_id or UUID(int=0)

        topics = [(key(t), [*map(_wanted, t.partitions)]) for t in kio.topics]
        forgotten = [(key(t), t.partitions) for t in getattr(kio, "forgotten_topics_data", ())]
        session = getattr(kio, "session_id", 0), getattr(kio, "session_epoch", -1)
        assert parsed == Fetch(*limits, *session, topics, forgotten, getattr(kio, "rack_id", ""))
    return parsed


def _wanted(partition):
    epoch = getattr(partition, "current_leader_epoch", -1)
    return partition.partition, epoch, partition.fetch_offset, partition.partition_max_bytes


def case(rng):
    api = rng.choice([_PRODUCE, fetch.API, *rng.choices(list(SERVED.values()), k=2)])
    liar, version = Liar(rng), rng.choice(api.versions)
    schema = load_request_schema(api.key, version)
    rest = _write_value(liar, "string", False) + _write_tags(liar, schema.__flexible__)
    frame = struct.pack(">hhi", api.key, version, 0) + liar.edited(
        rest + _write_struct(liar, schema)
    )
    kio = _decode(frame, api._replace(parse=None), version)
    assert kio or liar.lies, frame
    if api in (_PRODUCE, fetch.API):
        ours = (
            _check_produce(liar, frame, version, kio)
            if api is _PRODUCE
            else _check_fetch(frame, version, kio)
        )
        # kio also judges the values that ours never read, such as whether a rack is UTF-8.
        framed = _decode(frame, api._replace(parse=lambda data, _: checked(schema, data)), version)
        assert bool(kio) <= bool(ours) <= bool(framed), (frame, ours, kio)
    return "read" if kio else "malformed"
