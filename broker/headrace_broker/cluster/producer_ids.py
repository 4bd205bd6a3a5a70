"""Producer ids. Each is synced before it is used, so not even a lost hot tier repeats one."""

from collections.abc import Iterator
from functools import partial

from headrace_broker.cluster.metadata import MetadataStore
from headrace_broker.errors import Code, Refused
from headrace_broker.tiers.threads import Offload

_RESERVED_AT_ONCE = 1000


class ProducerIds:
    def __init__(self, metadata: MetadataStore, offload: Offload) -> None:
        self._reserve = partial(metadata.reserve_producer_ids, _RESERVED_AT_ONCE)
        self._offload = offload
        self._reserved: Iterator[int] = iter(())

    async def next(self) -> int:
        while (id := next(self._reserved, None)) is None:
            try:
                self._reserved = iter(await self._offload(self._reserve))
            except OSError as error:
                raise Refused(Code.KAFKA_STORAGE_ERROR, str(error)) from error
        return id
