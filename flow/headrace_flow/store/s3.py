"""The back end on S3-compatible storage."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from typing import TypeVar

from obstore.exceptions import BaseError, GenericError

from headrace.connection.buckets import (
    MAX_RANGE_BYTES,
    PATIENCE_S,
    Keys,
    cause_of,
    is_throttled,
    open_bucket,
    pauses_s,
)
from headrace.errors import Error
from headrace.units import MIB
from headrace_flow.contents import CHUNK_BYTES
from headrace_flow.errors import FlowStoreUnavailable, StoreBusy

T = TypeVar("T")

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_PART_STEP_BYTES = 16 * MIB
"""A part's size is a multiple of this."""
_MAX_PARTS = 10_000
"""S3's limit for one upload."""
_MAX_PARTS_AT_ONCE, _MAX_BYTES_AT_ONCE = 4, 256 * MIB
_NO_ANSWER = "HTTP error"


class S3Backend:
    """A `Backend` on an S3 prefix. Access keys come from the environment, and are never stored."""

    def __init__(
        self, url: str, *, endpoint: str | None, region: str | None, host_credentials: bool
    ) -> None:
        self._url = url
        access, secret, token = map(os.environ.get, _KEYS)
        self._keys = Keys(access, secret, token) if access and secret else None
        if not (self._keys or host_credentials):
            raise FlowStoreUnavailable(f"{self._url} needs keys; set {_KEYS[0]} and {_KEYS[1]}")
        self._connect = cache(
            partial(open_bucket, self._url, endpoint=endpoint, region=region, keys=self._keys)
        )
        self._has_answered = False
        with self._translating():
            self._store = self._connect()

    def put(self, name: str, chunks: Iterable[bytes], size_bytes: int) -> None:
        rest = iter(chunks)
        head = [chunk for chunk in (next(rest, None), next(rest, None)) if chunk is not None]
        if len(head) < 2:
            store = self._connect(upload_bytes=CHUNK_BYTES)
            self._with_retries(partial(store.put, name, b"".join(head), use_multipart=False))
        else:
            self._put_in_parts(name, chain(head, rest), size_bytes)

    def _put_in_parts(self, name: str, chunks: Iterator[bytes], size_bytes: int) -> None:
        part_bytes = (math.ceil(size_bytes / _MAX_PARTS / _PART_STEP_BYTES) or 1) * _PART_STEP_BYTES
        at_once = min(_MAX_PARTS_AT_ONCE, _MAX_BYTES_AT_ONCE // part_bytes) or 1
        store = self._connect(upload_bytes=part_bytes, multipart=True)
        failures: list[Error] = []

        def watched(reader: ThreadPoolExecutor) -> Iterator[bytes]:
            # Read on another thread: the chunks may come from another bucket, and obstore cannot be
            # called from within one of its own calls.
            try:
                while (chunk := reader.submit(next, chunks, None).result()) is not None:
                    yield chunk
            except Error as error:  # obstore would wrap this in an error of its own.
                failures.append(error)
                raise

        try:
            with ThreadPoolExecutor(1) as reader, self._translating():
                store.put(name, watched(reader), chunk_size=part_bytes, max_concurrency=at_once)
        except (Error, FileNotFoundError) as error:
            raise (failures[0] if failures else error) from None

    def get(self, name: str) -> Iterator[bytes]:
        """Read a file in ranges, since each request has a time limit and a file may be any size."""
        size_bytes = self._with_retries(partial(self._store.head, name))["size"]
        for start in range(0, size_bytes, MAX_RANGE_BYTES):
            end = min(start + MAX_RANGE_BYTES, size_bytes)
            yield bytes(
                self._with_retries(partial(self._store.get_range, name, start=start, end=end))
            )

    def delete(self, names: Sequence[str]) -> None:
        self._with_retries(partial(self._store.delete, list(names)))

    def sizes(self, folder: str | None = None) -> dict[str, int]:
        listed = self._with_retries(lambda: self._store.list(folder).collect())
        return {each["path"]: each["size"] for each in listed}

    def _with_retries(self, request: Callable[[], T]) -> T:
        """Repeat a request while the server is busy. Unlike obstore's retries, Ctrl-C ends this.

        An endpoint that has never answered is more likely wrong than busy, so it fails at once.
        """
        pauses = pauses_s(PATIENCE_S)
        while True:
            try:
                with self._translating():
                    result = request()
            except StoreBusy:
                if not self._has_answered or (pause_s := next(pauses, None)) is None:
                    raise
                time.sleep(pause_s)
            else:
                self._has_answered = True
                return result

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            self._require_bucket()
            raise
        except Error:
            raise
        except (BaseError, OSError, ValueError) as error:
            raise self._unavailable(error) from None

    def _require_bucket(self) -> None:
        try:
            self._store.list_with_delimiter()
        except (BaseError, OSError) as error:
            raise self._unavailable(error) from None

    def _unavailable(self, error: Exception) -> FlowStoreUnavailable:
        self._has_answered |= is_throttled(error)
        is_unreachable = isinstance(error, GenericError) and _NO_ANSWER in str(error)
        kind = StoreBusy if is_unreachable or is_throttled(error) else FlowStoreUnavailable
        return kind(f"cannot use {self._url}: {cause_of(error, self._keys)}")
