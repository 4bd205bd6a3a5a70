"""Producer ids. Each is synced before it is used, so not even a lost hot tier repeats one."""

from collections.abc import Awaitable, Callable, Iterator

from headrace_broker.errors import ApiError, Code
from headrace_broker.metadata.stores.store import StoreUnavailable

_RESERVED_AT_ONCE = 1000


class ProducerIds:
    def __init__(self, reserve: Callable[[int], Awaitable[range]]) -> None:
        self._reserve = reserve
        self._reserved: Iterator[int] = iter(())

    async def next(self) -> int:
        while (id := next(self._reserved, None)) is None:
            try:
                self._reserved = iter(await self._reserve(_RESERVED_AT_ONCE))
            except StoreUnavailable as error:  # This is the code on which clients ask again.
                raise ApiError(Code.COORDINATOR_LOAD_IN_PROGRESS, str(error)) from error
        return id
