"""A whole topic, block by block, for tools that have no use for batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa

from headrace.names import check_topic_name
from headrace.stream.prefetch import Crew
from headrace.stream.reader import Reader
from headrace.stream.remote import Hold, Remote
from headrace.stream.source import Surveyor
from headrace.target import Target

_RECONNECT_S = 10
_BLOCKS_PER_READ = 8


class Scan(NamedTuple):
    schema: pa.Schema
    rows: int
    blocks: Iterator[pa.RecordBatch]


@contextmanager
def scan(
    address: str,
    topic: str,
    *,
    columns: Sequence[str] | None,
    snapshot: str | None,
    decode: str | None,
) -> Iterator[Scan]:
    check_topic_name(topic)
    remote = Remote(Target(address), topic, reconnect_s=_RECONNECT_S)
    reader, crew = Reader(remote, "auto"), Crew()
    surveyor = Surveyor(
        remote, columns=columns, filters=None, decode=decode, schema=None, on_error="raise"
    )
    hold = Hold(remote, snapshot, reader.drop_kept)
    try:
        opened = hold.take(None).snapshot
        reader.choose_transport()
        source = surveyor.survey(opened, reader)
        numbers = range(len(source.rows))
        groups = (
            (at, source.group(numbers[at : at + _BLOCKS_PER_READ]))
            for at in numbers[::_BLOCKS_PER_READ]
        )
        fetched = crew.ahead(reader.read(opened, groups, crew), depth=1)
        blocks = (block for _, group in fetched for block in group.values())
        yield Scan(reader.schema, int(source.rows.sum()), blocks)
    finally:
        crew.stop()
        hold.release()
