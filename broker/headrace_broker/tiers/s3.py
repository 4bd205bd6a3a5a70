"""`Bucket` on S3-compatible storage. Only a broker that has an `object_store` imports this."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import S3Store

from headrace.errors import InvalidArgument
from headrace_broker.settings import Settings
from headrace_broker.tiers.bucket import BucketError, Lost

_TIMEOUT = timedelta(seconds=60)
_SILENCE = timedelta(seconds=20)
_CONNECT_TIMEOUT = timedelta(seconds=5)
_RETRIES = 2
"""Few, because whoever asked tries again, and a reader should hear of an outage."""
_MAX_CAUSE_CHARACTERS = 400
_OBJECT = re.compile(r"\S*[0-9a-f]{32}-[0-9]+[^\s:]*")
"""A key or a URL with one, which would leave no room for the cause."""
_SYSTEM_ERROR = re.compile(r'message: "([^"]+)"')


class S3Bucket:
    """Making one sends nothing. Raises `InvalidArgument`."""

    def __init__(self, settings: Settings) -> None:
        assert settings.object_store is not None
        keys = (settings.object_access_key, settings.object_secret_key)
        self._secrets = [each for each in (*keys, settings.object_session_token) if each]
        bucket, _, prefix = settings.object_store.removeprefix("s3://").partition("/")
        try:
            self._store = S3Store(
                bucket,
                prefix=prefix or None,
                client_options={
                    "allow_http": (settings.object_endpoint or "").startswith("http:"),
                    "connect_timeout": _CONNECT_TIMEOUT,
                    "read_timeout": _SILENCE,
                    "timeout": _TIMEOUT,
                },
                retry_config={"max_retries": _RETRIES, "retry_timeout": _SILENCE},
                **_place(settings),
                **_credentials(settings),
            )
        except (BaseError, ValueError) as error:
            cause = self._cause(error)
            raise InvalidArgument(f"cannot use {settings.object_store}: {cause}") from None

    async def put(self, name: str, data: bytes) -> None:
        with self._translating(name):
            await self._store.put_async(name, data, use_multipart=False)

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
            raise Lost(f"{missing} does not exist") from None
        except (BaseError, OSError, ValueError) as error:
            raise BucketError(self._cause(error)) from None

    def _cause(self, error: Exception) -> str:
        summary, _, details = str(error).partition("\n\n")
        causes = [_OBJECT.sub("an object", summary), *_SYSTEM_ERROR.findall(details)]
        text = " ".join(": ".join(causes).split())
        for secret in self._secrets:  # A server's complaint may quote the request.
            text = text.replace(secret, "***")
        return text[:_MAX_CAUSE_CHARACTERS]


def _place(settings: Settings) -> dict[str, Any]:
    # Under both its names, or a variable could overrule the setting.
    endpoint = dict.fromkeys(("endpoint", "aws_endpoint_url_s3"), settings.object_endpoint)
    place = endpoint | {"region": settings.object_region}
    return {name: value for name, value in place.items() if value}


def _credentials(settings: Settings) -> dict[str, Any]:
    """Given no provider, obstore asks the host: for a pod's role, or for instance metadata."""
    if settings.object_host_credentials:
        return {}
    keys = {
        "access_key_id": settings.object_access_key,
        "secret_access_key": settings.object_secret_key,
        "token": settings.object_session_token,
        "expires_at": None,
    }
    return {"credential_provider": lambda: keys}
