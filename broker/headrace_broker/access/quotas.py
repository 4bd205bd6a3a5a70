"""Client quotas, with Kafka's entities and order of precedence (KIP-13, KIP-55, KIP-124, KIP-546).

A quota is a value for one key of an *entity*: a user, a client id, or both, each of which is either
named or the default. Each broker applies the whole value to its own clients. All the clients that
an entity covers share one limit, but a default gives each user or client id a limit of its own.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from math import inf, isfinite
from typing import NamedTuple

import msgspec

from headrace.errors import did_you_mean
from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError, Code, over_limit
from headrace_broker.metadata.cluster import Cluster
from headrace_broker.metadata.records import QUOTA_KIND
from headrace_broker.rate_limits import RateLimit

USER, CLIENT_ID = "user", "client-id"
PRODUCER_RATE, CONSUMER_RATE = "producer_byte_rate", "consumer_byte_rate"
REQUEST_PERCENTAGE = "request_percentage"
MAX_CONNECTIONS, LEASE_BYTES, SNAPSHOT_BYTES = "max_connections", "lease_bytes", "snapshot_bytes"
_RATES = (PRODUCER_RATE, CONSUMER_RATE, REQUEST_PERCENTAGE)
_OF_USERS = (MAX_CONNECTIONS, LEASE_BYTES, SNAPSHOT_BYTES)

TRAINER_CLIENT_ID, HTTP_CLIENT_ID = "headrace-trainer", "headrace-http"
"""The client ids of the requests that have none: a stream's, and the rest of HTTP."""
WAIT_S = 5.0
"""The longest that such a request waits for its quota, which is well within a client's timeout."""
_ANONYMOUS = "ANONYMOUS"
_BURST_S = 0.5
_RESPONSES_PER_S = 100
_MAX_QUOTAS = 100_000
_MAX_NAME = 1000
_REMEMBERED_CLIENTS = 20_000

Entity = tuple[tuple[str, str | None], ...]
"""Pairs of an entity type and a name, with the user first. A name of None is the default."""


class Throttle(NamedTuple):
    """The limits on one client's bytes, and on its seconds of the event loop."""

    produce: RateLimit | None = None
    fetch: RateLimit | None = None
    request: RateLimit | None = None

    def response_bytes(self, wanted_bytes: int) -> int:
        """Return the size limit for a response, so that a throttled reader's pauses are short."""
        if self.fetch is None:
            return wanted_bytes
        return min(wanted_bytes, int(self.fetch.rate) // _RESPONSES_PER_S + 1)


UNTHROTTLED = Throttle()


def user_of(caller: Caller) -> str:
    """Return the user whose quotas bind a caller."""
    return caller.name or _ANONYMOUS


def entity_of(components: Iterable[tuple[str, str | None]]) -> Entity:
    """Validate and order an entity's components. Raises `ApiError`."""
    entity = tuple(sorted(components, key=lambda each: each[0], reverse=True))
    if [kind for kind, _ in entity] not in ([USER], [CLIENT_ID], [USER, CLIENT_ID]):
        raise ApiError(Code.INVALID_REQUEST, "a quota is for a user, a client-id, or both")
    if not all(name is None or 0 < len(name) <= _MAX_NAME for _, name in entity):
        raise ApiError(Code.INVALID_REQUEST, f"a name has from 1 to {_MAX_NAME} characters")
    return entity


class ClientQuotas:
    """The cluster's quotas, and this broker's rate limits for the clients that it has seen."""

    def __init__(self, cluster: Cluster) -> None:
        self.by_entity: dict[Entity, dict[str, float]] = {}
        self.has_rates = False
        """Whether any rate is limited. If not, requests need not look for their throttle."""
        self.muted: set[Callable[[], None]] = set()
        """How to wake each connection that a quota has muted, for when the quotas change."""
        self._cluster = cluster
        self._throttles: dict[tuple[str, str], Throttle] = {}
        self._limits: dict[tuple[str, Entity], RateLimit] = {}
        self._reload(cluster.cache.cluster_records.keys())
        cluster.cache.cluster_records.observers.append(self._reload)

    def limit(self, user: str, key: str) -> float:
        """Return one of the limits that are set for users alone, or infinity."""
        entities: tuple[Entity, ...] = ((USER, user),), ((USER, None),)
        found = (self.by_entity.get(each, {}).get(key) for each in entities)
        return next((value for value in found if value is not None), inf)

    def throttle(self, caller: Caller, client_id: str) -> Throttle:
        if not self.has_rates:
            return UNTHROTTLED
        client = user_of(caller), client_id
        if (throttle := self._throttles.get(client)) is None:
            if len(self._throttles) >= _REMEMBERED_CLIENTS:
                self._forget_clients()
            throttle = Throttle(*(self._rate_limit(key, *client) for key in _RATES))
            self._throttles[client] = throttle
        return throttle

    def _rate_limit(self, key: str, user: str, client_id: str) -> RateLimit | None:
        users, clients = ((USER, user), (USER, None)), ((CLIENT_ID, client_id), (CLIENT_ID, None))
        entities: list[Entity] = []
        for each in users:
            entities += [(each, clients[0]), (each, clients[1]), (each,)]
        for entity in (*entities, clients[:1], clients[1:]):
            if (value := self.by_entity.get(entity, {}).get(key)) is not None:
                sharers = tuple((kind, user if kind == USER else client_id) for kind, _ in entity)
                rate = value / 100 if key == REQUEST_PERCENTAGE else value
                if (limit := self._limits.get((key, sharers))) is None or limit.rate != rate:
                    limit = self._limits[key, sharers] = RateLimit(rate, burst_s=_BURST_S)
                return limit
        return None

    def _forget_clients(self) -> None:
        """Forget all but the latest debts, since a client may make up any number of ids."""
        owing = [(key, limit) for key, limit in self._limits.items() if limit.delay_s]
        self._throttles, self._limits = {}, dict(owing[-_REMEMBERED_CLIENTS:])

    async def alter(
        self, entity: Entity, changes: Mapping[str, float | None], *, validate_only: bool = False
    ) -> None:
        """Set some of an entity's keys, and remove those whose value is None. Raises `ApiError`."""
        for key, value in changes.items():
            _check(entity, key, value)
        is_added = entity not in self.by_entity and any(v is not None for v in changes.values())
        if is_added and len(self.by_entity) >= _MAX_QUOTAS:
            raise over_limit("limit on quotas", _MAX_QUOTAS)
        encode = msgspec.json.encode
        records = {
            encode((entity, key)).decode(): None if value is None else encode(value)
            for key, value in changes.items()
        }
        if not validate_only:
            await self._cluster.store_records(QUOTA_KIND, records)

    def _reload(self, changed: Collection[tuple[str, str]]) -> None:
        if not (keys := [key for kind, key in changed if kind == QUOTA_KIND]):
            return
        for record_key in keys:
            entity, key = msgspec.json.decode(record_key, type=tuple[Entity, str])
            values = self.by_entity.setdefault(entity, {})
            if stored := self._cluster.cache.cluster_records.get((QUOTA_KIND, record_key)):
                values[key] = float(stored)
            else:
                values.pop(key, None)
                if not values:
                    del self.by_entity[entity]
        self.has_rates = any(key in _RATES for each in self.by_entity.values() for key in each)
        self._forget_clients()
        while self.muted:
            asyncio.get_running_loop().call_soon(self.muted.pop())


def _check(entity: Entity, key: str, value: float | None) -> None:
    if key not in (known := (*_RATES, *_OF_USERS)):
        cause = f"{key!r} is not a quota; {did_you_mean(key, known) or 'use ' + ', '.join(known)}"
    elif key in _OF_USERS and [kind for kind, _ in entity] != [USER]:
        cause = f"{key} is for a user, with no client id"
    elif value is None:
        return
    elif not (isfinite(value) and value < 2**63 and (value > 0 if key in _RATES else value >= 0)):
        cause = f"{key} must be {'above' if key in _RATES else 'at least'} 0, not {value:g}"
    elif key != REQUEST_PERCENTAGE and value % 1:
        cause = f"{key} must be a whole number, not {value:g}"
    else:
        return
    raise ApiError(Code.INVALID_REQUEST, cause)
