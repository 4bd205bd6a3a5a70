"""What one append costs a broker while a consumer fetches thousands of partitions."""

import struct
from datetime import timedelta
from itertools import count

from headrace.errors import Error
from headrace.records.batch import build_batch
from headrace.units import MIB
from headrace_bench.harness.wire import (
    FETCH,
    PRODUCE,
    WireConnection,
    encode_request,
    produce_fields,
)
from headrace_bench.speed.contenders import Contender
from headrace_bench.speed.load_generator import Figures
from headrace_bench.speed.trials import Entries, Turns

APPENDS = 100
_VERSION = 12
_OFFSET_PLACEHOLDER = 0x0123456789ABCDEF
_SESSION = struct.Struct(">11xi")
"""A response up to its session id."""
_VALUE = b"the record that the consumer awaits"


def wide_fetch(turns: Turns, partitions: int) -> tuple[Entries, Entries]:
    """Measure the broker's CPU time per append and Fetch, with a fetch session and without."""
    with turns.topics(partitions) as topics:

        def take(*, has_session: bool) -> Entries:
            return turns.take(lambda each: _trial(each, topics[each].name, partitions, has_session))

        return take(has_session=True), take(has_session=False)


def _trial(contender: Contender, topic: str, partitions: int, has_session: bool) -> Figures:
    batch = build_batch([_VALUE], timestamp=-1)
    # Encoding thousands of partitions takes longer than answering them, so it is done once.
    full = _request(topic, [_OFFSET_PLACEHOLDER, *[0] * (partitions - 1)], 0, has_session - 1)
    with WireConnection(contender.address) as producer, WireConnection(contender.address) as reader:

        def append() -> int:
            response = producer.call(PRODUCE, 7, **produce_fields(topic, 0, batch))
            return int(response.responses[0].partition_responses[0].base_offset)

        def ask_for_all(offset: int) -> None:
            reader.socket.sendall(full.replace(_OFFSET_PLACEHOLDER.to_bytes(8), offset.to_bytes(8)))

        ask_for_all(first_offset := append())
        [session_id] = _SESSION.unpack_from(reader.read_frame())
        if has_session and not session_id:
            raise Error(f"{contender.name} has declined a fetch session")
        before_s = contender.cpu_s()
        for epoch, offset in zip(range(1, APPENDS + 1), count(first_offset + 1)):
            if has_session:
                reader.socket.sendall(_request(topic, [offset], session_id, epoch))
            else:
                ask_for_all(offset)
            if append() != offset or reader.read_frame().count(_VALUE) != 1:
                raise Error(f"{contender.name} has not delivered offset {offset} once")
        return {"cpu_ms": (contender.cpu_s() - before_s) / APPENDS * 1000}


def _request(topic: str, offsets: list[int], session_id: int, session_epoch: int) -> bytes:
    partitions = [
        {"partition": index, "fetch_offset": offset, "partition_max_bytes": MIB}
        for index, offset in enumerate(offsets)
    ]
    return encode_request(
        FETCH,
        _VERSION,
        max_wait=timedelta(seconds=10),
        min_bytes=1,
        session_id=session_id,
        session_epoch=session_epoch,
        topics=[{"topic": topic, "partitions": partitions}],
        forgotten_topics_data=[],
    )
