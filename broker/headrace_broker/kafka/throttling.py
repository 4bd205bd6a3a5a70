"""Applies client quotas to one Kafka connection.

As in Kafka (KIP-219), a request that passes a quota is served and answered at once. The response
gives the throttle time, and the connection is muted for that long. A request's time on the event
loop is known only once it has been answered, so it counts towards the next one's throttle time.
"""

from headrace_broker.access.callers import Caller
from headrace_broker.access.quotas import UNTHROTTLED, ClientQuotas
from headrace_broker.kafka.apis import fetch, produce
from headrace_broker.kafka.bounds import BoundedReader
from headrace_broker.kafka.messages import (
    CLIENT_ID_AT,
    Api,
    Body,
    Request,
    read_client_id,
    throttle_ms,
)
from headrace_broker.kafka.produce_parser import FLEXIBLE_FROM, Parsed
from headrace_broker.node import Node
from headrace_broker.tasks import timed

_MAX_REQUEST_DELAY_S = 1.0
"""As in Kafka, so that no `request_percentage` keeps an operator from undoing it."""


class ConnectionThrottle:
    """The limits of a connection's current request, and the pause that the request has earned."""

    def __init__(self, quotas: ClientQuotas) -> None:
        self._quotas = quotas
        self._throttle = UNTHROTTLED
        self._delay_s = 0.0
        self._seen_keys: set[int] = set()

    def begin(self, frame: memoryview, key: int, caller: Caller) -> float:
        """Find a request's limits, and return how long it must wait before it is served.

        Only a connection's first Produce and Fetch wait, so that reconnecting escapes no debt.
        """
        client_id = read_client_id(BoundedReader(frame, CLIENT_ID_AT))
        self._throttle = throttle = self._quotas.throttle(caller, client_id)
        if key in self._seen_keys:
            return 0.0
        self._seen_keys.add(key)
        limit = {produce.KEY: throttle.produce, fetch.API.key: throttle.fetch}.get(key)
        return limit.delay_s if limit else 0.0

    def take_delay_s(self) -> float:
        """Return how long to mute the connection for the last request."""
        delay_s, self._delay_s = self._delay_s, 0.0
        return delay_s

    def charge_produce(self, request: Parsed, version: int, size_bytes: int) -> Parsed:
        """Return the request with its throttle time written into the end of its response."""
        limit, (acks, items, ending) = self._throttle.produce, request
        self._delay_s = max(self._request_delay_s(), limit.charge(size_bytes) if limit else 0.0)
        at = len(ending) - 4 - (version >= FLEXIBLE_FROM)
        return acks, items, ending[:at] + throttle_ms(self._delay_s).to_bytes(4) + ending[at + 4 :]

    def charge_time(self, seconds: float) -> None:
        if limit := self._throttle.request:
            limit.charge(seconds)

    async def handle(self, api: Api, node: Node, request: Request) -> Body:
        """Serve any request but Produce."""
        throttle, delay_s = self._throttle, self._request_delay_s()
        work = api.handle(node, request._replace(throttle=throttle, throttle_s=delay_s))
        body = await (timed(work, self.charge_time) if throttle.request else work)
        if api is fetch.API:
            if throttle.fetch:
                delay_s = max(delay_s, throttle.fetch.charge(sum(map(len, body))))
            body[0] = throttle_ms(delay_s).to_bytes(4) + body[0][4:]
        self._delay_s = delay_s
        return body

    def _request_delay_s(self) -> float:
        return (
            min(limit.delay_s, _MAX_REQUEST_DELAY_S) if (limit := self._throttle.request) else 0.0
        )
