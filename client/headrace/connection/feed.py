"""What a `Stream` and the broker's feed say to each other, as msgpack.

A stream opens a *snapshot*, asks for its *manifest*, and then reads *blocks*. A block is one table
record or, in a topic with one row per record, a run of records. In a cluster, reads go to each
partition's leader, and any broker answers the rest.

The answer to a read has the same shape on both transports: an 8-byte length, an `ReadResponse`, and then
the blocks that travel inline, all padded to multiples of 8 bytes. Over the Unix socket, descriptors
of leased files come with the first byte.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import msgspec

from headrace.errors import InvalidArgument

HTTP_PORT_CONFIG = "headrace.http.port"
ALIGNMENT = 8
LENGTH_BYTES = 8
MAX_FILES = 64
MAX_REQUEST_BYTES = 16 << 20
INLINE = -1
MAX_RANGES = 1024
MAX_CONDITIONS = 1024
"""In all of a query's filters. pyarrow recurses once for each, and has no limit of its own."""
MAX_LABEL_CHARACTERS = 100
PROGRESS_EVERY_S = 2.0

_MAX_SOCKET_PATH_BYTES = 100
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_BOUNDED = msgspec.Meta(max_length=100_000)
"""msgspec checks an array's length before it decodes the items, which holds up the event loop."""
_FEW = msgspec.Meta(max_length=MAX_CONDITIONS)
_Name = Annotated[str, msgspec.Meta(max_length=1024)]
_Whole = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_Label = Annotated[str, msgspec.Meta(max_length=MAX_LABEL_CHARACTERS)]


class EpochEndOffset(msgspec.Struct, frozen=True, array_like=True):
    """The leader epoch of the record before an offset, by which a later leader knows the log."""

    end_offset: _Count
    leader_epoch: int


class CompactionChecksum(msgspec.Struct, frozen=True, array_like=True):
    """Which records compaction had left, from a snapshot's start to an offset."""

    partition: _Count
    end_offset: _Count
    checksum: int


class Snapshot(msgspec.Struct, frozen=True, omit_defaults=True):
    """A range of offsets in each of a topic's partitions. It covers only durable data."""

    topic_id: UUID
    starts: Annotated[tuple[_Count, ...], _BOUNDED]
    ends: Annotated[tuple[_Count, ...], _BOUNDED]
    marks: Annotated[tuple[EpochEndOffset, ...], _BOUNDED] = ()
    seals: Annotated[tuple[CompactionChecksum, ...], _BOUNDED] = ()
    """Only a cluster's snapshots have marks and seals."""


class JobSlot(msgspec.Struct):
    """A follower's place in its job: the ranks and workers that share a snapshot's name."""

    slot: _Whole
    slots: _Whole
    resume_offsets: Annotated[tuple[_Count, ...], _BOUNDED]
    """Where its latest checkpoint starts in each partition."""


class OpenRequest(msgspec.Struct):
    """Hold off retention from a snapshot: a given one, a named one, or else the topic as it is."""

    token: UUID
    """Opening it again renews or moves the hold."""
    topic: _Name
    name: _Name | None = None
    snapshot: Snapshot | None = None
    naming: bool = False
    """Give the name to that snapshot, unless it means one already that has not expired."""
    follows: bool = False
    member: JobSlot | None = None


class LocalSocket(msgspec.Struct):
    """Where a trainer on the broker's host can be given leases. It is also the first thing said."""

    socket: str
    ticket: bytes
    """It stands for the user until the broker stops."""
    run_id: UUID | None = None
    """In a cluster, the broker that is meant, which answers with a byte. Any other hangs up."""


class BrokerRoute(msgspec.Struct, frozen=True):
    run_id: UUID
    listeners: tuple[tuple[str | None, int], ...]
    """Kafka's. A host of None is the one by which the client reached any other shard."""
    http_port: int
    socket: str


class Routes(msgspec.Struct):
    """Where a topic's partitions are read, in a cluster."""

    brokers: dict[int, BrokerRoute]
    """Those that are running."""
    leaders: list[int]
    ticket: bytes


class OpenResponse(msgspec.Struct):
    snapshot: Snapshot
    hold_ms: int
    now_ms: int
    local: LocalSocket
    routes: Routes | None = None
    expiry_ms: int = 0
    """How long a name lasts unused."""
    has_moved: bool = False
    """Whether the name no longer holds this snapshot, since the job that follows it has gone on."""


class TrainerProgress(msgspec.Struct, kw_only=True):
    """What a trainer says of itself every few seconds. The counts are since it last did."""

    token: UUID
    topic: _Name
    job: _Label
    host: _Label
    pid: _Whole
    rank: _Whole
    world_size: _Whole
    transport: Literal["local", "network"]
    epoch: _Whole
    step: _Whole
    rows: _Whole
    waited_ms: _Whole
    elapsed_ms: _Whole


class SeenIncrement(msgspec.Struct, array_like=True):
    """A link that a stream has been given."""

    number: _Count
    base: _Count
    """The sum of the offsets that the link starts at."""
    made_ms: int


class FollowRequest(msgspec.Struct):
    """Ask for a link of a chain of snapshots. Whoever asks first makes it, for all who follow."""

    chain: Annotated[str, msgspec.Meta(max_length=256)]
    number: _Count
    after: Snapshot
    wait_ms: _Count
    give_up: bool
    """If nothing has arrived after the wait, record an empty link, so that every rank stops."""
    seen: SeenIncrement | None = None
    """No link is made if the broker has lost this one."""


class Increment(msgspec.Struct, omit_defaults=True):
    ends: tuple[int, ...]
    made_ms: int
    marks: tuple[EpochEndOffset, ...] = ()


class Condition(msgspec.Struct, frozen=True, array_like=True):
    column: str
    operator: str
    values: bytes
    """A block with one column."""


class Query(msgspec.Struct, frozen=True):
    """Which rows and columns are wanted."""

    schema: bytes = b""
    """An Arrow schema message with every column that is wanted or filtered on."""
    columns: Annotated[tuple[str, ...], _BOUNDED] | None = None
    filters: Annotated[tuple[Annotated[tuple[Condition, ...], _FEW], ...], _FEW] = ()
    decode: Literal["json", "msgpack"] | None = None
    skip_bad: bool = False

    def __post_init__(self) -> None:
        """Raises `InvalidArgument`, in a client that makes it and in a broker that decodes it."""
        check_conditions(sum(map(len, self.filters)))
        if self.columns and len(set(self.columns)) < len(self.columns):
            raise InvalidArgument("a column is asked for twice; give a list of distinct names")


def check_conditions(count: int) -> None:
    if count > MAX_CONDITIONS:
        raise InvalidArgument(
            f"the filters have {count:,} conditions, and may have {MAX_CONDITIONS:,}; to test a "
            'column against many values, use one condition with "in" or "not in"'
        )


class ManifestRequest(msgspec.Struct):
    snapshot: Snapshot
    query: Query


class PartitionBlocks(msgspec.Struct):
    """One partition's blocks. The bytes are columns of little-endian 64-bit integers."""

    starts: bytes = b""
    ends: bytes = b""
    """Offsets. Markers, aborted records and what was compacted lie between or within them."""
    rows: bytes = b""
    """That the query keeps."""
    sizes: bytes = b""
    """Of those rows, roughly."""


class Manifest(msgspec.Struct):
    schemas: list[bytes]
    """Each distinct schema, as an Arrow message, in order of first appearance."""
    partitions: list[PartitionBlocks]
    bad_records: int = 0


class BlockRange(msgspec.Struct, frozen=True, array_like=True):
    """One block."""

    partition: _Count
    start_offset: _Count
    end_offset: _Count


class ReadRequest(msgspec.Struct):
    """Tables that are copied are cut to the query. Leased ones are whole, and a run of records
    comes as those Kafka batches that hold its committed records."""

    topic_id: UUID
    ranges: Annotated[list[BlockRange], _BOUNDED]
    query: Query
    snapshot: Snapshot | None = None
    """In a cluster, so that the leader can tell whether it still has those very records."""


class BlockLocation(msgspec.Struct, array_like=True):
    file: int
    """Which of the answer's descriptors holds the block, or `INLINE`."""
    position: int
    size_bytes: int


class ReadResponse(msgspec.Struct):
    places: list[BlockLocation] = []
    """The first of the blocks that were asked for, in order; at least one unless it failed."""
    error: str | None = None
    status: int = 200
    """As HTTP would give it."""
    disk_s: float = 0
    """How long the broker waited for blocks that were not in its hot tier."""


def framed(message: msgspec.Struct) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(LENGTH_BYTES, "little") + data + padding(len(data))


def padding(size_bytes: int) -> bytes:
    return bytes(-size_bytes % ALIGNMENT)


def padded(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGNMENT


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """Yield a name for a Unix socket that fits the address, however deep its folder is."""
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_BYTES:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
