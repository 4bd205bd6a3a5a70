"""`Backend` on S3-compatible storage. Its keys come from the environment, and are never stored."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from obstore.exceptions import BaseError

from headrace.buckets import Keys, cause_of, open_bucket
from headrace.errors import Error
from headrace_flow.contents import CHUNK_BYTES
from headrace_flow.errors import StoreUnavailable
from headrace_flow.store.backends import Location

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_PART_BYTES = 16 * CHUNK_BYTES
_RANGE_BYTES = 8 * CHUNK_BYTES


class Bucket:
    def __init__(self, location: Location) -> None:
        self._url = location.url
        access, secret, token = map(os.environ.get, _KEYS)
        self._keys = Keys(access, secret, token) if access and secret else None
        if not (self._keys or location.host_credentials):
            raise StoreUnavailable(f"{self._url} needs keys; set {_KEYS[0]} and {_KEYS[1]}")
        with self._translating():
            self._store = open_bucket(
                self._url, endpoint=location.endpoint, region=location.region, keys=self._keys
            )

    def put(self, name: str, chunks: Iterable[bytes], size_bytes: int) -> None:
        failures: list[Error] = []

        def watched() -> Iterator[bytes]:
            try:
                yield from chunks
            except Error as error:  # obstore would pass it on as one of its own.
                failures.append(error)
                raise

        rest = watched()
        head = [chunk for chunk in (next(rest, None), next(rest, None)) if chunk is not None]
        try:
            with self._translating():
                if len(head) < 2:
                    self._store.put(name, b"".join(head), use_multipart=False)
                else:
                    parts = chain(head, rest)
                    self._store.put(name, parts, chunk_size=_PART_BYTES, max_concurrency=4)
        except (Error, FileNotFoundError) as error:
            raise (failures[0] if failures else error) from None

    def get(self, name: str) -> Iterator[bytes]:
        """By ranges, since each request has a time limit, and a file may be of any size."""
        with self._translating():
            size_bytes = self._store.head(name)["size"]
            for start in range(0, size_bytes, _RANGE_BYTES):
                end = min(start + _RANGE_BYTES, size_bytes)
                yield bytes(self._store.get_range(name, start=start, end=end))

    def delete(self, names: Sequence[str]) -> None:
        with self._translating():
            self._store.delete(list(names))

    def sizes(self, folder: str | None = None) -> dict[str, int]:
        with self._translating():
            return {each["path"]: each["size"] for each in self._store.list(folder).collect()}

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

    def _unavailable(self, error: Exception) -> StoreUnavailable:
        return StoreUnavailable(f"cannot use {self._url}: {cause_of(error, self._keys)}")
