"""Verifies bearer tokens: JWTs that one issuer has signed with a key in its JWKS.

The keys are fetched when they are old, and when a token does not verify with them, which is how a
rotation is noticed. Fetches are spaced out, and all the logins that wait for one share it.
"""

import asyncio
from math import inf
from typing import Any

import aiohttp
from joserfc import jwt
from joserfc.errors import BadSignatureError, InvalidClaimError, InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry

from headrace.connection.credentials import verifying_context
from headrace.errors import InvalidArgument
from headrace.names import check_user_name
from headrace_broker.clock import monotonic, now_ms
from headrace_broker.errors import ApiError, Code, StartupError, warn_seldom
from headrace_broker.settings import Settings

_ALGORITHMS = [f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)]
"""Signatures by a public key alone. With HMAC, anyone who had the JWKS could sign."""
_SIGNATURES = JWSRegistry(algorithms=[*_ALGORITHMS, "Ed25519"], strict_check_header=False)
_KEYS_LAST_S = 300.0
_FETCH_EVERY_S = 1.0
_FETCH_TIMEOUT_S = 3.0
_CLOCK_SKEW_S = 30
_LONGEST_MS = 365 * 24 * 3600 * 1000
_NOT_A_TOKEN = (JoseError, ValueError, TypeError, LookupError, AttributeError, RecursionError)


class TokenVerifier:
    """The issuer's keys, and the claims that a token needs."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        try:
            self._tls = verifying_context(settings.oauth_ca)
        except OSError as error:
            raise StartupError(f"cannot use oauth_ca, {settings.oauth_ca}: {error}") from error
        self._keys: KeySet | None = None
        self._is_reachable = False
        self._tried_at = -inf
        self._fetching = asyncio.Lock()

    async def verify(self, token: bytes) -> tuple[str, int]:
        """Return a token's user, and when it expires. Raises `ApiError`."""
        arrived_at, settings = monotonic(), self._settings
        await self._fetch(unless_since=arrived_at - _KEYS_LAST_S)
        try:
            if (claims := self._signed_claims(token)) is None:
                await self._fetch(unless_since=arrived_at)
                claims = self._signed_claims(token)
            if claims is None and not self._is_reachable:
                raise ApiError(Code.REQUEST_TIMED_OUT, "the issuer's keys cannot be fetched")
            if claims is None:
                raise _refusal("none of the issuer's keys has signed it")
            jwt.JWTClaimsRegistry(
                leeway=_CLOCK_SKEW_S,
                iss={"essential": True, "value": str(settings.oauth_issuer)},
                aud={"essential": True, "value": str(settings.oauth_audience)},
                exp={"essential": True},
            ).validate(claims)
            expires_ms = int(min(1000 * claims["exp"], now_ms() + _LONGEST_MS))
        except InvalidClaimError as error:
            found = claims.get(error.claim) if claims else None
            setting = {"iss": "; see oauth_issuer", "aud": "; see oauth_audience"}.get(
                error.claim, ""
            )
            raise _refusal(f"its {error.claim} is {found!r}{setting}") from None
        except _NOT_A_TOKEN as error:
            raise _refusal(error.description if isinstance(error, JoseError) else "") from None
        if expires_ms <= now_ms():
            raise _refusal("it has expired")
        return _user_in(claims, settings.oauth_user_claim), expires_ms

    def _signed_claims(self, token: bytes) -> dict[str, Any] | None:
        """Return a token's claims, or None if no key at hand has signed it."""
        try:
            return (
                jwt.decode(token, self._keys, registry=_SIGNATURES).claims if self._keys else None
            )
        except (BadSignatureError, InvalidKeyIdError):
            return None

    async def _fetch(self, *, unless_since: float) -> None:
        """Fetch the keys, unless that has been tried since some time. A failure keeps the old."""
        if self._tried_at >= unless_since:
            return
        async with self._fetching:
            if self._tried_at >= unless_since:
                return
            await asyncio.sleep(max(self._tried_at + _FETCH_EVERY_S - monotonic(), 0))
            try:
                self._keys, self._is_reachable = await self._download(), True
            except (aiohttp.ClientError, OSError, *_NOT_A_TOKEN) as error:
                self._is_reachable = False
                cause = getattr(error, "strerror", None) or str(error) or "timed out"
                warn_seldom(f"cannot fetch the keys at oauth_jwks: {cause}")
            self._tried_at = monotonic()

    async def _download(self) -> KeySet:
        url, timeout = str(self._settings.oauth_jwks), aiohttp.ClientTimeout(_FETCH_TIMEOUT_S)
        async with (
            aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session,
            session.get(url, ssl=self._tls, allow_redirects=False) as response,
        ):
            keys = (await response.json(content_type=None))["keys"]
        return KeySet.import_key_set({"keys": [key for key in keys if key.get("use") != "enc"]})


def _user_in(claims: dict[str, Any], claim: str) -> str:
    if not isinstance(name := claims.get(claim), str):
        raise _refusal(f"it has no text in the claim {claim!r}")
    try:
        check_user_name(name)
    except InvalidArgument as error:
        raise _refusal(str(error)) from None
    return name


def _refusal(cause: str) -> ApiError:
    cause = cause or "it is not a signed JWT"
    return ApiError(Code.SASL_AUTHENTICATION_FAILED, f"the token is refused: {cause}")
