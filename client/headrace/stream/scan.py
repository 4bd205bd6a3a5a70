"""Reads a whole snapshot block by block, with no ranks or batches, for `read_table` and export."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from headrace.connection import feed
from headrace.connection.bootstrap import Bootstrap
from headrace.connection.credentials import Credentials
from headrace.connection.times import When
from headrace.errors import SnapshotUnavailable
from headrace.names import check_snapshot_name
from headrace.stream.choice import Decode, RowChoice, Sample, Split, Types
from headrace.stream.prefetch import StreamThreads
from headrace.stream.source import Source
from headrace.stream.topics import TopicReader

_RECONNECT_S = 10
_BLOCKS_PER_READ = 4


class Scan(NamedTuple):
    """An open scan. `rows` is the total in `blocks`."""

    schema: pa.Schema
    rows: int
    blocks: Iterator[pa.RecordBatch]
    source: Source


def read_table(
    address: str,
    topic: str,
    *,
    columns: Sequence[str] | None = None,
    filters: Sequence[Any] | None = None,
    snapshot: str | None = None,
    decode: Decode = None,
    registry: str | None = None,
    schema: pa.Schema | None = None,
    types: Types | None = None,
    metadata: Sequence[feed.Metadata] | None = None,
    since: When | None = None,
    until: When | None = None,
    split: Split | None = None,
    sample: Sample | None = None,
    seed: int = 0,
    on_error: Literal["raise", "skip"] = "raise",
    credentials: Credentials | None = None,
) -> pa.Table:
    """Return a topic's rows, partition by partition. The arguments are those of `Stream`.

    If `on_error="skip"` leaves records out, a warning counts them by cause.
    """
    if snapshot is not None:
        check_snapshot_name(snapshot)
    choice = RowChoice.of(
        columns=columns,
        filters=filters,
        decode=decode,
        schema=schema,
        types=types,
        registry=registry,
        metadata=metadata,
        since=since,
        until=until,
        on_error=on_error,
        split=split,
        sample=sample,
        seed=seed,
    )
    with scan(address, topic, choice, snapshot=snapshot, credentials=credentials) as found:
        found.source.warn_of_skipped(topic)
        return pa.Table.from_batches(found.blocks, found.schema)


@contextmanager
def scan(
    address: str,
    topic: str,
    choice: RowChoice,
    *,
    snapshot: str | None,
    credentials: Credentials | None = None,
) -> Iterator[Scan]:
    """Hold a snapshot and yield its blocks, which must be consumed inside the `with` block."""
    target, threads = Bootstrap(address, credentials), StreamThreads()
    reader = TopicReader(target, topic, choice, transport="auto", reconnect_s=_RECONNECT_S)
    thread_group, hold = (
        threads.new_thread_group(),
        reader.new_hold(snapshot, threads.new_thread_group()),
    )
    try:
        source = reader.open(hold)
        numbers = source.rows.nonzero()[0].tolist()
        groups = (
            (at, source.group(numbers[at : at + _BLOCKS_PER_READ]))
            for at in range(0, len(numbers), _BLOCKS_PER_READ)
        )
        fetched = reader.blocks.read(source, groups, thread_group)
        blocks = (block for _, group in fetched for block in group)
        yield Scan(reader.manifests.schema, int(source.rows.sum()), blocks, source)
    except SnapshotUnavailable as error:
        raise reader.remote.explain(error) from None
    finally:
        thread_group.stop()
        hold.release()
        threads.join()
