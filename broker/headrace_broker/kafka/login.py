"""One connection's SASL authentication: PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER."""

import asyncio
import re
from functools import partial

from headrace_broker.access.callers import Caller
from headrace_broker.access.passwords import PAUSE_S
from headrace_broker.access.scram import Exchange, Mechanism, wrong_credentials
from headrace_broker.access.service import Access
from headrace_broker.errors import ApiError, Code

_PLAIN, OAUTHBEARER = "PLAIN", "OAUTHBEARER"
_SCRAM = {each.sasl_name: each for each in Mechanism}
_BEARER = re.compile(rb"[ny],(?:a=([^,]*))?,\x01(?:[^\x01]+\x01)*?auth=(?i:bearer) +([^\x01]+)\x01")
"""The start of a client's message in RFC 7628: whom it acts for, and its token."""


def offered_mechanisms(access: Access) -> tuple[str, ...]:
    return (_PLAIN, *_SCRAM) * access.takes_passwords + (OAUTHBEARER,) * access.takes_tokens


class Login:
    """The state of a SASL exchange in progress."""

    def __init__(self, mechanism: str, host: str, *, is_bare: bool, renews: str | None) -> None:
        """`renews` is the user whose session this re-authenticates, if any (KIP-368)."""
        self.is_bare = is_bare
        """Whether tokens come as raw frames with no request header, as after SaslHandshake 0."""
        self._mechanism = mechanism
        self._host = host
        self._renews = renews
        self._name = renews or ""
        """The user that the client claims to be, as far as that is known."""
        self._exchange: Exchange | None = None

    async def answer(self, access: Access, token: bytes) -> tuple[bytes, Caller | None]:
        """Return the next token, and the user if that was the last step. Raises `ApiError`."""
        try:
            if self._mechanism == OAUTHBEARER:
                return b"", await self._by_token(access, token)
            if self._mechanism == _PLAIN:
                self._name, password = _plain(token)
                return b"", await access.log_in(self._name, password, self._host)
            if (exchange := self._exchange) is None:
                find = partial(access.keys_of, mechanism=_SCRAM[self._mechanism])
                self._exchange = Exchange(token, find)
                self._name = self._exchange.user
                return self._exchange.challenge.encode(), None
            return exchange.finish(token), access.proven(exchange.user, exchange.keys, self._host)
        except ApiError as refusal:
            access.note_failed_login(self._name, self._host, "kafka", refusal)
            await asyncio.sleep(PAUSE_S)
            raise

    async def _by_token(self, access: Access, message: bytes) -> Caller:
        if (match := _BEARER.match(message)) is None:
            raise ApiError(Code.SASL_AUTHENTICATION_FAILED, "the message has no bearer token")
        user = await access.log_in_by_token(match[2], self._host)
        if (match[1] and match[1] != user.name.encode()) or self._renews not in (None, user.name):
            raise ApiError(Code.SASL_AUTHENTICATION_FAILED, "the token is of another user")
        return user


def _plain(token: bytes) -> tuple[str, bytes]:
    match token.split(b"\0"):
        case [acting_for, name, password] if acting_for in (b"", name):
            return name.decode(errors="replace"), password
    raise wrong_credentials()
