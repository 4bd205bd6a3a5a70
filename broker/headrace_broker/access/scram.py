"""The server's side of SCRAM (RFC 5802), and the salted credentials stored in place of passwords.

SCRAM is implemented here because Kafka's clients depart from the RFC in ways that libraries refuse:
they apply no SASLprep, and librdkafka before 2.6.1 repeats its own nonce.
"""

import hashlib
import hmac
import re
import secrets
from base64 import b64decode, b64encode
from collections.abc import Callable
from enum import IntEnum
from typing import Self

import msgspec

from headrace_broker.errors import ApiError, Code

ITERATIONS = range(4096, 16384 + 1)
"""The iteration counts that Kafka accepts."""
_FIRST = re.compile(r"([ny],(?:a=([^,]+))?,)(n=([^,]+),r=([!-+\--~]+)(?:,.*)?)", re.DOTALL)
_FINAL = re.compile(r"(c=([^,]+),r=([^,]+)(?:,.*)?),p=([^,]+)", re.DOTALL)


class Mechanism(IntEnum):
    """A SCRAM hash function, with Kafka's code for it."""

    SHA256 = 1
    SHA512 = 2

    @property
    def sasl_name(self) -> str:
        return f"SCRAM-SHA-{self.name[3:]}"

    def mac(self, key: bytes, message: bytes) -> bytes:
        return hmac.digest(key, message, self.name)

    def hash(self, data: bytes) -> bytes:
        return hashlib.new(self.name, data).digest()

    def salted(self, password: bytes, salt: bytes, iterations: int) -> bytes:
        return hashlib.pbkdf2_hmac(self.name, password, salt, iterations)


class ScramCredential(msgspec.Struct, frozen=True):
    """A user's stored SCRAM keys, which can verify a password but are not enough to log in."""

    mechanism: Mechanism
    salt: bytes
    iterations: int
    stored_key: bytes
    server_key: bytes

    @classmethod
    def of(cls, mechanism: Mechanism, salt: bytes, iterations: int, salted: bytes) -> Self:
        stored_key = mechanism.hash(mechanism.mac(salted, b"Client Key"))
        return cls(mechanism, salt, iterations, stored_key, mechanism.mac(salted, b"Server Key"))

    def verify(self, password: bytes) -> bool:
        """Say whether a password matches. This runs PBKDF2, and so blocks for milliseconds."""
        salted = self.mechanism.salted(password, self.salt, self.iterations)
        trial = self.of(self.mechanism, self.salt, self.iterations, salted)
        return hmac.compare_digest(trial.stored_key, self.stored_key)


def wrong_credentials() -> ApiError:
    return ApiError(Code.SASL_AUTHENTICATION_FAILED, "the user name or the password is wrong")


class Exchange:
    """The server's side of one SCRAM login, made from the client's first message.

    Send `challenge`, then pass the client's reply to `finish`. The constructor and `finish` both
    raise `ApiError` if the login fails.
    """

    def __init__(self, first: bytes, find: Callable[[str], ScramCredential]) -> None:
        match = _FIRST.fullmatch(first.decode(errors="replace"))
        if match is None or match[2] not in (None, match[4]):
            raise wrong_credentials()
        self._header, _, bare, name, nonce = match.groups()
        self.user = name.replace("=2C", ",").replace("=3D", "=")
        self.keys = keys = find(self.user)
        self._nonce = nonce + secrets.token_urlsafe(24)
        self.challenge = f"r={self._nonce},s={b64encode(keys.salt).decode()},i={keys.iterations}"
        self._transcript = f"{bare},{self.challenge},"

    def finish(self, final: bytes) -> bytes:
        """Check the client's proof, and return the server's."""
        keys, mechanism = self.keys, self.keys.mechanism
        match = _FINAL.fullmatch(final.decode(errors="replace"))
        if match is None or not match[3].endswith(self._nonce):
            raise wrong_credentials()
        transcript = (self._transcript + match[1]).encode()
        try:
            header, proof = b64decode(match[2]), b64decode(match[4])
            signature = mechanism.mac(keys.stored_key, transcript)
            client_key = bytes(a ^ b for a, b in zip(proof, signature, strict=True))
        except ValueError:
            raise wrong_credentials() from None
        proven = hmac.compare_digest(mechanism.hash(client_key), keys.stored_key)
        if not proven or header != self._header.encode():
            raise wrong_credentials()
        return b"v=" + b64encode(mechanism.mac(keys.server_key, transcript))
