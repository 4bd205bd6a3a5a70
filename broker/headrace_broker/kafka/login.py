"""One connection's SASL authentication: PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512."""

import asyncio
from functools import partial

from headrace_broker.access.callers import Caller
from headrace_broker.access.passwords import PAUSE_S
from headrace_broker.access.scram import Exchange, Mechanism, wrong_credentials
from headrace_broker.access.service import Access
from headrace_broker.errors import ApiError, Code

MECHANISMS = {"PLAIN": None} | {each.sasl_name: each for each in Mechanism}


class Login:
    """The state of a SASL exchange in progress."""

    def __init__(self, mechanism: str, host: str, *, is_bare: bool) -> None:
        if mechanism not in MECHANISMS:
            raise ApiError(Code.UNSUPPORTED_SASL_MECHANISM, "it asks for an unknown SASL mechanism")
        self.is_bare = is_bare
        """Whether tokens come as raw frames with no request header, as after SaslHandshake 0."""
        self._mechanism = MECHANISMS[mechanism]
        self._host = host
        self._exchange: Exchange | None = None

    async def answer(self, access: Access, token: bytes) -> tuple[bytes, Caller | None]:
        """Return the next token, and the user if that was the last step. Raises `ApiError`."""
        try:
            if self._mechanism is None:
                return b"", await access.log_in(*_plain(token), self._host)
            if (exchange := self._exchange) is None:
                find = partial(access.keys_of, mechanism=self._mechanism)
                self._exchange = Exchange(token, find)
                return self._exchange.challenge.encode(), None
            return exchange.finish(token), access.proven(exchange.user, exchange.keys, self._host)
        except ApiError:
            await asyncio.sleep(PAUSE_S)
            raise


def _plain(token: bytes) -> tuple[str, bytes]:
    match token.split(b"\0"):
        case [acting_for, name, password] if acting_for in (b"", name):
            return name.decode(errors="replace"), password
    raise wrong_credentials()
