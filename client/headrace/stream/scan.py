"""Reads a whole snapshot block by block, with no ranks or batches, for `read_table` and export."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from headrace.connection.bootstrap import Bootstrap
from headrace.connection.credentials import Credentials
from headrace.errors import SnapshotUnavailable
from headrace.names import check_snapshot_name, check_topic_name
from headrace.stream.prefetch import StreamThreads
from headrace.stream.reader import BlockReader
from headrace.stream.remote import FeedClient, Hold
from headrace.stream.source import ManifestLoader

_RECONNECT_S = 10
_BLOCKS_PER_READ = 8


class Scan(NamedTuple):
    """An open scan. `rows` is the total in `blocks`, and `skipped` counts bad records left out."""

    schema: pa.Schema
    rows: int
    blocks: Iterator[pa.RecordBatch]
    skipped: int


def read_table(
    address: str,
    topic: str,
    *,
    columns: Sequence[str] | None = None,
    filters: Sequence[Any] | None = None,
    snapshot: str | None = None,
    decode: Literal["json", "msgpack"] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    credentials: Credentials | None = None,
) -> pa.Table:
    """Return a topic's rows, partition by partition. The arguments are those of `Stream`."""
    if snapshot is not None:
        check_snapshot_name(snapshot)
    with scan(
        address,
        topic,
        columns=columns,
        snapshot=snapshot,
        decode=decode,
        on_error=on_error,
        filters=filters,
        credentials=credentials,
    ) as found:
        return pa.Table.from_batches(found.blocks, found.schema)


@contextmanager
def scan(
    address: str,
    topic: str,
    *,
    columns: Sequence[str] | None,
    snapshot: str | None,
    decode: str | None,
    on_error: str = "raise",
    filters: Sequence[Any] | None = None,
    credentials: Credentials | None = None,
) -> Iterator[Scan]:
    """Hold a snapshot and yield its blocks, which must be consumed inside the `with` block."""
    check_topic_name(topic)
    remote = FeedClient(Bootstrap(address, credentials), topic, reconnect_s=_RECONNECT_S)
    reader, threads = BlockReader(remote, "auto"), StreamThreads()
    thread_group = threads.new_thread_group()
    manifest_loader = ManifestLoader(
        remote, columns=columns, filters=filters, decode=decode, schema=None, on_error=on_error
    )
    hold = Hold(remote, snapshot, reader.drop_kept, threads.new_thread_group())
    try:
        opened = hold.take(None).snapshot
        reader.choose_transport()
        source = manifest_loader.load(opened, reader)
        numbers = source.rows.nonzero()[0].tolist()
        groups = (
            (at, source.group(numbers[at : at + _BLOCKS_PER_READ]))
            for at in range(0, len(numbers), _BLOCKS_PER_READ)
        )
        fetched = thread_group.ahead(reader.read(opened, groups, thread_group), depth=1)
        blocks = (block for _, group in fetched for block in group.values())
        yield Scan(reader.schema, int(source.rows.sum()), blocks, source.bad_records)
    except SnapshotUnavailable as error:
        raise remote.explain(error) from None
    finally:
        thread_group.stop()
        hold.release()
        threads.join()
