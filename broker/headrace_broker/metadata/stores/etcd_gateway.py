"""An HTTP client for etcd's JSON gateway, with failover between etcd's members.

A member that is paused or partitioned does not answer, and waiting for a timeout could cost the
broker its lease. So idempotent calls are *hedged*: as soon as one member is slow, the call also
goes to the next, and the first answer wins. Any other call goes to a member that has just answered
a probe, and is sent again only if that member certainly did not execute it.
"""

import asyncio
import socket
import ssl
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle

import aiohttp
import msgspec

from headrace_broker.metadata.stores.etcd_errors import (
    AUTH_IS_OFF,
    NO_USER,
    Rejected,
    check_rejection,
    needs_login,
)
from headrace_broker.metadata.stores.etcd_tokens import Tokens
from headrace_broker.metadata.stores.store import StoreUnavailable

_TIMEOUT_S = 4
_CONNECT_TIMEOUT_S = 2
_HEDGE_DELAY_S = 0.3
"""How long a member has to answer before the next is asked too."""
_RETRY_S = 0.1
_QUIET_S = 1
"""How long a stream may be quiet before its member must show that it still has a quorum."""
_PROBE_TIMEOUT_S = 2
_KEEPALIVE = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 3}

_NOT_FOUND, _OUT_OF_RANGE = 5, 11
_NOT_PROPOSED = ("etcdserver: no leader", "etcdserver: too many requests")
"""Errors that a member returns before proposing a request to Raft, so the request had no effect."""
_GATEWAY_IS_OFF = (
    "its JSON gateway is off (HTTP 404), or this is not its client port; start etcd with "
    "--enable-grpc-gateway=true, or put that in its configuration file"
)

Request = Mapping[str, object]


@dataclass(frozen=True)
class EtcdUser:
    name: str
    password: str = field(repr=False)


class ResponseHeader(msgspec.Struct):
    revision: int = 0


class KeyValue(msgspec.Struct, gc=False):
    key: bytes
    mod_revision: int
    create_revision: int = 0
    value: bytes = b""


class Event(msgspec.Struct, gc=False):
    kv: KeyValue
    type: str = "PUT"


class _StreamError(msgspec.Struct):
    message: str = ""


class Reply(msgspec.Struct):
    """Any reply from the gateway, with only the fields that are used. etcd omits default values."""

    header: ResponseHeader = msgspec.field(default_factory=ResponseHeader)
    kvs: list[KeyValue] = []
    more: bool = False
    succeeded: bool = False
    lease: int = msgspec.field(default=0, name="ID")
    ttl_s: int = msgspec.field(default=0, name="TTL")
    events: list[Event] = []
    canceled: bool = False
    cancel_reason: str = ""
    compact_revision: int = 0
    token: str = ""
    result: "Reply | None" = None
    error: str | _StreamError = ""
    code: int = 0
    message: str = ""


_DECODER = msgspec.json.Decoder(Reply, strict=False)  # etcd sends 64-bit integers as strings.


class Missing(Exception):
    """The lease or revision that a request names does not exist. Every member would agree."""


class _EndpointFailed(StoreUnavailable):
    """A call to one member failed. `may_have_acted` is False if it was certainly not executed."""

    def __init__(self, endpoint: str, cause: str, *, may_have_acted: bool = True) -> None:
        super().__init__(f"etcd at {endpoint}: {cause}")
        self.cause = cause
        self.may_have_acted = may_have_acted


class Gateway:
    """A client of one etcd cluster. Calls raise `StoreUnavailable` if no member answers in time."""

    def __init__(
        self,
        endpoints: Sequence[str],
        *,
        probe_key: bytes,
        tls: ssl.SSLContext | None,
        user: EtcdUser | None,
    ) -> None:
        assert endpoints
        self._user = user
        self._tokens = Tokens(self._log_in)
        self._endpoints = list(endpoints)  # The last to answer comes first.
        self._probe = {"key": probe_key, "count_only": True}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls or True, limit=0),
            # Without this header, a member that has lost its quorum keeps its callers waiting.
            headers={"Grpc-Metadata-hasleader": "true", "Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT_S),
            trust_env=False,
        )

    async def close(self) -> None:
        await self._session.close()

    async def ask(
        self, path: str, request: Request, *, hedge_delay_s: float = _HEDGE_DELAY_S
    ) -> Reply:
        """Make an idempotent call, hedged across the members."""
        _, reply = await self._race(path, request, hedge_delay_s, _now() + _TIMEOUT_S)
        return reply

    async def send_once(self, path: str, request: Request) -> Reply:
        """Make a call that etcd must execute at most once."""
        deadline = _now() + _TIMEOUT_S
        while True:
            endpoint, _ = await self._race("kv/range", self._probe, _HEDGE_DELAY_S, deadline)
            try:
                timeout_s = max(deadline - _now(), _PROBE_TIMEOUT_S)
                return await self._call(endpoint, path, request, timeout_s)
            except _EndpointFailed as failure:
                if failure.may_have_acted or _now() + 2 * _RETRY_S > deadline:
                    raise
            await asyncio.sleep(_RETRY_S)

    async def stream(self, path: str, request: Request) -> AsyncGenerator[Reply, None]:
        """Yield a streaming call's replies while its member has a quorum, and then raise."""
        endpoint, _ = await self._race("kv/range", self._probe, _HEDGE_DELAY_S, _now() + _TIMEOUT_S)
        with _as_endpoint_failure(endpoint):
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                # The probe has just renewed the token, and etcd checks it only as a stream opens.
                token = await self._tokens.get(endpoint)
                response = await self._post(endpoint, path, request, token)
            async with response:
                _keep_alive(response)
                # aiohttp's own `readline` refuses a long line.
                unfinished = bytearray()
                while chunk := await self._read(endpoint, response):
                    *ends, rest = chunk.split(b"\n")
                    for end in ends:
                        yield _parse(endpoint, response, bytes(unfinished) + end)
                        unfinished.clear()
                    unfinished += rest
                if unfinished and not response.ok:
                    _parse(endpoint, response, bytes(unfinished))
        raise _EndpointFailed(endpoint, "it ended the stream")

    async def _read(self, endpoint: str, response: aiohttp.ClientResponse) -> bytes:
        """Return a stream's next bytes, probing its member whenever the stream is quiet."""
        while True:
            self._require_open()
            with suppress(TimeoutError):
                async with asyncio.timeout(_QUIET_S):
                    return await response.content.readany()
            if error := response.content.exception():  # The timeout was TCP's, not `_QUIET_S`.
                raise error
            await self._call(endpoint, "kv/range", self._probe, _PROBE_TIMEOUT_S)

    async def _race(
        self, path: str, request: Request, hedge_delay_s: float, deadline: float
    ) -> tuple[str, Reply]:
        """Hedge a call across the members, and return the first to answer, with its reply."""
        turns = cycle(tuple(self._endpoints))
        calls: dict[asyncio.Task[Reply], str] = {}
        failures: dict[str, str] = {}
        try:
            while (left_s := deadline - _now()) > 0:
                endpoint = next(turns)
                calls[asyncio.create_task(self._call(endpoint, path, request, None))] = endpoint
                done, _ = await asyncio.wait(
                    calls, timeout=min(hedge_delay_s, left_s), return_when=asyncio.FIRST_COMPLETED
                )
                for call in done:
                    endpoint = calls.pop(call)
                    if not isinstance(failure := call.exception(), _EndpointFailed):
                        self._endpoints.sort(key=endpoint.__ne__)
                        return endpoint, call.result()
                    failures[endpoint] = str(failure)
                if done and len(failures) == len(set(self._endpoints)):
                    await asyncio.sleep(_RETRY_S)
            # Log in afresh next time: a restored etcd hangs on a token that was issued at a later
            # point in its log.
            self._tokens.clear()
            silent = {each: f"etcd at {each}: no answer in time" for each in self._endpoints}
            raise StoreUnavailable("; ".join((silent | failures).values()))
        finally:
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)

    async def _call(
        self, endpoint: str, path: str, request: Request, timeout_s: float | None
    ) -> Reply:
        """Call one member, logging in again once if it refuses the token."""
        with _as_endpoint_failure(endpoint):
            async with asyncio.timeout(timeout_s):
                token = await self._tokens.get(endpoint)
                try:
                    return await self._exchange(endpoint, path, request, token)
                except (aiohttp.ClientError, OSError):
                    self._tokens.discard(endpoint, token)  # The member may be restarting.
                    raise
                except _EndpointFailed as failure:
                    if not needs_login(failure.cause):
                        raise
                    if self._user is None and NO_USER in failure.cause:
                        raise Rejected(
                            "etcd has authentication on; set etcd_user and etcd_password"
                        ) from None
                self._tokens.discard(endpoint, token)
                token = await self._tokens.get(endpoint)
                return await self._exchange(endpoint, path, request, token)

    async def _log_in(self, endpoint: str) -> str:
        if self._user is None:
            return ""
        login = {"name": self._user.name, "password": self._user.password}
        try:
            return (await self._exchange(endpoint, "auth/authenticate", login, "")).token
        except _EndpointFailed as failure:
            if AUTH_IS_OFF not in failure.cause:
                raise
            return ""  # So brokers can be given their user before authentication is turned on.

    async def _exchange(self, endpoint: str, path: str, request: Request, token: str) -> Reply:
        self._require_open()
        async with await self._post(endpoint, path, request, token) as response:
            return _parse(endpoint, response, await response.read())

    def _require_open(self) -> None:
        if self._session.closed:
            raise StoreUnavailable("the connection to etcd has been closed")

    async def _post(
        self, endpoint: str, path: str, request: Request, token: str
    ) -> aiohttp.ClientResponse:
        return await self._session.post(
            f"{endpoint}/v3/{path}",
            data=msgspec.json.encode(request),
            headers={"Authorization": token} if token else None,
            allow_redirects=False,
        )


@contextmanager
def _as_endpoint_failure(endpoint: str) -> Iterator[None]:
    """Convert network errors into `_EndpointFailed`."""
    try:
        yield
    except (aiohttp.ClientError, OSError) as error:
        unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        raise _EndpointFailed(
            endpoint, _cause(endpoint, error), may_have_acted=not unsent
        ) from error


def _now() -> float:
    return asyncio.get_running_loop().time()


def _parse(endpoint: str, response: aiohttp.ClientResponse, body: bytes) -> Reply:
    try:
        reply = _DECODER.decode(body)
    except msgspec.DecodeError as error:
        said = body[:200].decode(errors="replace").strip()
        check_rejection(said)
        if response.status == 404:
            raise _EndpointFailed(endpoint, _GATEWAY_IS_OFF, may_have_acted=False) from error
        raise _EndpointFailed(
            endpoint, f"HTTP {response.status} is not etcd's reply: {said!r}"
        ) from error
    message = reply.error.message if isinstance(reply.error, _StreamError) else reply.message
    if reply.code in (_NOT_FOUND, _OUT_OF_RANGE) and message.startswith("etcdserver:"):
        raise Missing(message)
    reply = reply.result or reply
    check_rejection(message or reply.cancel_reason)
    if not response.ok or reply.header.revision == 0 == reply.compact_revision:
        cause = message or f"HTTP {response.status} is not etcd's reply"
        raise _EndpointFailed(endpoint, cause, may_have_acted=message not in _NOT_PROPOSED)
    return reply


def _cause(endpoint: str, error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its TLS certificate is not trusted ({error.certificate_error}); check etcd_ca"
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, aiohttp.ClientConnectorError):
        if isinstance(error.os_error, ConnectionRefusedError):
            return "connection refused"
        if not isinstance(error.os_error, ssl.SSLError | ConnectionResetError):
            return f"cannot connect ({error.os_error})"
    # Under TLS 1.3 a server refuses our certificate after the handshake, and may just hang up.
    hint = "; if TLS is at fault, check etcd_cert" if endpoint.startswith("https:") else ""
    return f"the connection failed ({error}){hint}"


def _keep_alive(response: aiohttp.ClientResponse) -> None:
    """Enable TCP keepalive, to detect a lost stream while probes on other connections succeed."""
    transport = response.connection and response.connection.transport
    if transport and (connection := transport.get_extra_info("socket")):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
