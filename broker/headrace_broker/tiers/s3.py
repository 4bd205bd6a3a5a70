"""`Bucket` on S3-compatible storage. Only a broker that has an `object_store` imports this."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from obstore.exceptions import BaseError

from headrace.connection.buckets import (
    PATIENCE_S,
    Keys,
    cause_of,
    is_throttled,
    open_bucket,
    pauses_s,
)
from headrace.errors import InvalidArgument
from headrace_broker.settings import Settings
from headrace_broker.tiers.bucket import BucketError, ObjectMissing
from headrace_broker.tuning import DEFAULT_TUNING


class S3Bucket:
    """A `Bucket` that uses obstore. The constructor sends nothing, and raises `InvalidArgument`."""

    def __init__(self, settings: Settings) -> None:
        assert settings.object_store is not None
        self._keys = Keys(
            settings.object_access_key, settings.object_secret_key, settings.object_session_token
        )
        connect = partial(
            open_bucket,
            settings.object_store,
            endpoint=settings.object_endpoint,
            region=settings.object_region,
            keys=None if settings.object_host_credentials else self._keys,
        )
        try:
            part_bytes = DEFAULT_TUNING.object_part_bytes
            self._store, self._uploads = connect(), connect(upload_bytes=part_bytes)
        except (BaseError, ValueError) as error:
            cause = cause_of(error, self._keys)
            raise InvalidArgument(f"cannot use {settings.object_store}: {cause}") from None

    async def put(self, name: str, data: bytes) -> None:
        """Write an object, retrying if throttled, since a failed part restarts the whole upload."""
        pauses = pauses_s(PATIENCE_S)
        with self._translating(name):
            while True:
                try:
                    await self._uploads.put_async(name, data, use_multipart=False)
                    return
                except BaseError as error:
                    if not is_throttled(error) or (pause_s := next(pauses, None)) is None:
                        raise
                await asyncio.sleep(pause_s)

    async def get(self, name: str, position: int, size_bytes: int) -> memoryview:
        with self._translating(name):
            data = await self._store.get_range_async(name, start=position, length=size_bytes)
        return memoryview(data)

    async def sizes(self, key: str) -> Mapping[str, int]:
        with self._translating(key):
            listed = await self._store.list(key).collect_async()
        return {each["path"]: each["size"] for each in listed}

    async def delete(self, names: Sequence[str]) -> None:
        with self._translating(names[0]):
            await self._store.delete_async(list(names))

    @contextmanager
    def _translating(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            missing = "the bucket" if "NoSuchBucket" in str(error) else f"the object {name}"
            raise ObjectMissing(f"{missing} does not exist") from None
        except (BaseError, OSError, ValueError) as error:
            raise BucketError(cause_of(error, self._keys)) from None


class BlockingS3Bucket(S3Bucket):
    """An `S3Bucket` whose reads block, for a command that exits straight after them.

    obstore completes an asynchronous call from a thread of its own, which aborts the process if it
    is still waiting for the GIL when the interpreter exits.
    """

    async def get(self, name: str, position: int, size_bytes: int) -> memoryview:
        with self._translating(name):
            return memoryview(self._store.get_range(name, start=position, length=size_bytes))
