"""Checking passwords that come as they are, by SASL PLAIN or HTTP's Basic scheme.

HTTP sends one with every request, so one that has fitted is remembered, as a keyed hash. That would
let a guesser take any delay for a no, and hang up. So after every other try, that user's next from
that host waits before it is compared with anything.
"""

import asyncio
import hmac
import secrets
from functools import partial

from headrace_broker.access.scram import ScramCredential
from headrace_broker.tiers.threads import Offload

PAUSE_S = 0.1


class Passwords:
    def __init__(self, work: Offload) -> None:
        self._work = work
        self._secret = secrets.token_bytes()
        self._fitted: dict[ScramCredential, bytes] = {}
        self._pauses: dict[tuple[str, str], asyncio.Event] = {}
        self._hashing = asyncio.Lock()

    async def fit(self, keys: ScramCredential, password: bytes, *, user: str, host: str) -> bool:
        """Cancel this when its connection ends: nothing else bounds how many wait."""
        while pause := self._pauses.get((user, host)):
            await pause.wait()
        hashed = hmac.digest(self._secret, password, "sha256")
        if hmac.compare_digest(self._fitted.get(keys, b""), hashed):
            return True
        self._pauses[user, host] = asyncio.Event()
        asyncio.get_running_loop().call_later(PAUSE_S, lambda: self._pauses.pop((user, host)).set())
        async with self._hashing:  # So that guessing takes one thread.
            if fits := await self._work(partial(keys.fit, password)):
                self._fitted[keys] = hashed
        return fits

    def forget(self, keys: ScramCredential) -> None:
        self._fitted.pop(keys, None)
