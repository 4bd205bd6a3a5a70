"""The interface of the metadata store: a small subset of etcd's model.

The store is a key-value map with compare-and-swap commits, watches and leases. Every commit that
changes something gets the next *revision*, and each key keeps the revision at which it was last
put. A key that is put with a lease is deleted when that lease ends.
"""

from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from headrace_broker.errors import ApiError, Code

MAX_OPERATIONS = 128
"""The most conditions, and the most changes, that one commit may have."""
MAX_COMMIT_BYTES = 1 << 20
MAX_CHANGES = MAX_OPERATIONS - 2
MAX_CHANGE_BYTES = MAX_COMMIT_BYTES - 1024
"""`MAX_CHANGES` and `MAX_CHANGE_BYTES` leave room for what `MetadataCache.commit` adds."""
ABSENT = 0
"""The revision of a key that does not exist."""


class StoreUnavailable(ApiError):
    """The store failed or did not answer in time. A commit that raises this may have been made."""

    def __init__(self, cause: str, code: Code = Code.REQUEST_TIMED_OUT) -> None:
        super().__init__(code, cause)


class Compacted(Exception):
    """The store's history does not cover the revision that a watch asked for. List keys again."""


class AtLeast(int):
    """An expected revision that any later one also satisfies."""


class StoreEntry(NamedTuple):
    """A key with its value and revision, as read from the store or reported by a watch."""

    key: str
    value: bytes | None
    """None in a change that deleted the key."""
    revision: int


class StoreListing(NamedTuple):
    entries: list[StoreEntry]
    revision: int


class Put(NamedTuple):
    key: str
    value: bytes
    lease: int = 0


class Delete(NamedTuple):
    key: str
    is_prefix: bool = False


class MetadataStore(Protocol):
    """A linearisable key-value store: a read sees every commit that has returned.

    Any method may raise `StoreUnavailable`.
    """

    is_shared: bool
    """Whether other brokers can use the store. If not, a lease lasts without being renewed."""

    async def get(self, key: str) -> StoreEntry | None: ...

    async def first_revision(self, key: str) -> int:
        """Return the revision that created a key, or `ABSENT`.

        A store that does not keep it returns the revision at which the key was last put.
        """

    async def list(self, prefix: str) -> StoreListing:
        """Return the keys with a prefix, in order, as they were at one revision."""

    async def commit(
        self, expect: Mapping[str, int], changes: Sequence[Put | Delete]
    ) -> int | None:
        """Make all the changes atomically, if each key in `expect` is at that revision.

        Returns the commit's revision, or the current revision if there was nothing to change.
        Returns None, and changes nothing, if a condition fails or a `Put` names a lease that has
        ended. See `check_commit` for limits.
        """

    def watch(self, prefix: str, *, after: int) -> AsyncGenerator[Sequence[StoreEntry], None]:
        """Yield the changes after a revision, in order, in batches that never split a commit.

        Raises `Compacted` if those changes are gone. A watch that loses contact with the store
        raises `StoreUnavailable` instead of falling silent; watch again after the last change seen.
        """

    async def grant(self, ttl_s: int) -> int:
        """Return a new lease."""

    async def renew(self, lease: int) -> bool:
        """Restart a lease's time to live. Returns False if the lease has already ended."""

    async def revoke(self, lease: int) -> None:
        """End a lease, unless it has ended."""

    async def close(self) -> None: ...


def check_commit(expect: Mapping[str, int], changes: Sequence[Put | Delete]) -> None:
    """Refuse a commit that etcd might refuse, so that every store has the same limits."""
    puts = [change for change in changes if isinstance(change, Put)]
    count = max(len(expect), len(changes))
    size_bytes = sum(len(key.encode()) for key in [*expect, *(change.key for change in changes)])
    size_bytes += sum(len(put.value) for put in puts)
    if count > MAX_OPERATIONS or size_bytes > MAX_COMMIT_BYTES:
        raise ApiError(
            Code.INVALID_REQUEST,
            f"a change to the cluster's metadata has {count:,} operations and {size_bytes:,} bytes;"
            f" the limits are {MAX_OPERATIONS} and {MAX_COMMIT_BYTES:,}",
        )
    uses = Counter(change.key for change in changes)
    prefixes = tuple(each.key for each in changes if isinstance(each, Delete) and each.is_prefix)
    for put in puts:
        if uses[put.key] > 1 or put.key.startswith(prefixes):
            raise ValueError(f"a commit that puts {put.key!r} may not change it again")


def in_commits(changes: Iterable[Put | Delete]) -> Iterator[list[Put | Delete]]:
    """Split changes, in order, into batches that each fit one commit."""
    run: list[Put | Delete] = []
    run_bytes = 0
    for change in changes:
        size_bytes = len(change.key.encode()) + len(getattr(change, "value", b""))
        if run and (len(run) == MAX_CHANGES or run_bytes + size_bytes > MAX_CHANGE_BYTES):
            yield run
            run, run_bytes = [], 0
        run.append(change)
        run_bytes += size_bytes
    if run:
        yield run


def end_of(prefix: bytes) -> bytes:
    """Return the exclusive upper bound of the range of keys that have a prefix."""
    return prefix + b"\xff"  # No UTF-8 text has this byte.
