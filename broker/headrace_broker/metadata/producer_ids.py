"""Allocates producer ids from blocks that are reserved in the metadata store.

A reservation is on disk before any of its ids is used, so even a power cut cannot repeat an id.
"""

from collections.abc import Awaitable, Callable, Iterator

from headrace_broker.errors import ApiError, Code
from headrace_broker.metadata.stores.store import StoreUnavailable

_RESERVED_AT_ONCE = 1000


class ProducerIds:
    """One broker's allocator of producer ids, like Kafka's `ProducerIdManager`."""

    def __init__(self, reserve: Callable[[int], Awaitable[range]]) -> None:
        self._reserve = reserve
        self._reserved: Iterator[int] = iter(())

    async def next(self) -> int:
        while (id := next(self._reserved, None)) is None:
            try:
                self._reserved = iter(await self._reserve(_RESERVED_AT_ONCE))
            except StoreUnavailable as error:  # Clients retry on the error code below.
                raise ApiError(Code.COORDINATOR_LOAD_IN_PROGRESS, str(error)) from error
        return id
