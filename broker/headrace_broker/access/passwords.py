"""Verifies plaintext passwords, from SASL PLAIN or HTTP Basic authentication.

HTTP sends the password with every request and PBKDF2 is slow, so a correct password is cached as a
keyed hash. The cache alone would let an attacker guess quickly, by treating any delay as a wrong
guess and hanging up. So after each cache miss, the next attempt for that user from that host waits
out `PAUSE_S` before it is compared with anything.
"""

import asyncio
import hmac
import secrets
from functools import partial

from headrace_broker.access.scram import ScramCredential
from headrace_broker.tiers.threads import Offload

PAUSE_S = 0.1


class Passwords:
    """A rate-limited password verifier, with a cache of the passwords that were correct."""

    def __init__(self, work: Offload) -> None:
        self._work = work
        self._secret = secrets.token_bytes()
        self._verified: dict[ScramCredential, bytes] = {}
        self._pauses: dict[tuple[str, str], asyncio.Event] = {}
        self._hashing = asyncio.Lock()

    async def verify(self, keys: ScramCredential, password: bytes, *, user: str, host: str) -> bool:
        """Say whether a password matches a credential.

        Cancel this call when its connection ends: nothing else bounds how many calls wait.
        """
        while pause := self._pauses.get((user, host)):
            await pause.wait()
        hashed = hmac.digest(self._secret, password, "sha256")
        if hmac.compare_digest(self._verified.get(keys, b""), hashed):
            return True
        self._pauses[user, host] = asyncio.Event()
        asyncio.get_running_loop().call_later(PAUSE_S, lambda: self._pauses.pop((user, host)).set())
        async with self._hashing:  # Guessing can then occupy only one worker thread.
            if fits := await self._work(partial(keys.verify, password)):
                self._verified[keys] = hashed
        return fits

    def forget(self, keys: ScramCredential) -> None:
        self._verified.pop(keys, None)
