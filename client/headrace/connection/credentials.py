"""A client's credentials, and the TLS settings with which it verifies a broker."""

import os
import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from headrace.errors import InvalidArgument
from headrace.names import check_user_name

_File = str | os.PathLike[str] | None
_SWITCH = {"": None, "1": True, "true": True, "0": False, "false": False}
_JWT = re.compile(r"[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)
ITERATIONS = 8192
SALT_BYTES = 24
"""The size of the salt with which `headrace user` hashes a password, over `ITERATIONS` rounds."""
_MAX_PASSWORD_BYTES = 1024


@dataclass(frozen=True)
class Credentials:
    """A user and a password, a bearer token, a certificate, or none. Certificates are PEM.

    TLS is used if `tls` says so. Left at None, it is used when a file is given, and when a password
    or a token would leave this host. With no `ca_file`, the system's authorities are trusted.
    """

    user: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: bool | None = field(default=None, kw_only=True)
    ca_file: _File = field(default=None, kw_only=True)
    cert_file: _File = field(default=None, kw_only=True)
    key_file: _File = field(default=None, kw_only=True)
    """The private key. Not needed if `cert_file` includes it."""
    token: str | Callable[[], str] | None = field(default=None, kw_only=True, repr=False)
    """A JWT, or a function that returns a current one. The function is called for each request."""
    token_file: _File = field(default=None, kw_only=True)
    """A file with a JWT, which something else renews."""

    @property
    def has_token(self) -> bool:
        return bool(self.token or self.token_file)

    @property
    def logs_in(self) -> bool:
        """Whether a password or a token is sent."""
        return bool(self.user) or self.has_token

    def current_token(self) -> str:
        """Return the bearer token. Raises `InvalidArgument` if there is no JWT."""
        token = self.token() if callable(self.token) else self.token
        if self.token_file:
            try:
                token = Path(self.token_file).read_text("utf-8-sig", "replace")
            except OSError as error:
                raise InvalidArgument(f"cannot read {self.token_file}: {error.strerror}") from error
        if not (isinstance(token, str) and _JWT.fullmatch(token := token.strip())):
            raise InvalidArgument(
                "the token is not a JWT; give its three parts alone, with no Bearer"
            )
        return token

    def __post_init__(self) -> None:
        if (self.user is None) != (self.password is None):
            raise InvalidArgument(
                "a user and a password go together; give both, as HEADRACE_USER and "
                "HEADRACE_PASSWORD or to Credentials"
            )
        if self.user is not None and self.password is not None:
            check_user_name(self.user)
            encode_password(self.password)
        if sum(map(bool, (self.user, self.token, self.token_file))) > 1:
            raise InvalidArgument("give only one of a user, a token and a token file")
        if self.key_file and not self.cert_file:
            raise InvalidArgument("a key file is of no use without its certificate; give both")
        if self.tls is False and (self.ca_file or self.cert_file):
            raise InvalidArgument("certificates are of no use with TLS off; leave one or other out")

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        """Read each field from its variable, such as `HEADRACE_USER` or `HEADRACE_CA_FILE`."""
        names = ("user", "password", "ca_file", "cert_file", "key_file", "token", "token_file")
        given = {name: environment.get(f"HEADRACE_{name.upper()}") or None for name in names}
        if (tls := environment.get("HEADRACE_TLS", "").lower()) not in _SWITCH:
            raise InvalidArgument(f"HEADRACE_TLS is {tls!r}; use true or false")
        return cls(**given, tls=_SWITCH[tls])


def encode_password(password: str) -> bytes:
    """Return a password's bytes. Raises `InvalidArgument` if it is not a legal password."""
    data = password.encode(errors="surrogateescape") if isinstance(password, str) else b""
    if not 0 < len(data) <= _MAX_PASSWORD_BYTES or not password.isprintable():
        raise InvalidArgument(
            f"a password needs from 1 to {_MAX_PASSWORD_BYTES} printable characters"
        )
    return data


def tls_context(credentials: Credentials, host: str) -> ssl.SSLContext | None:
    """Return the TLS context for connecting to a host, or None to use plaintext."""
    given = (credentials.ca_file, credentials.cert_file, credentials.key_file)
    files = [os.fspath(file) if file else None for file in given]
    implied = any(files) or (credentials.logs_in and not is_loopback(host))
    if not (implied if credentials.tls is None else credentials.tls):
        return None
    try:
        return _load(*files, changed=tuple(Path(file).stat().st_mtime for file in files if file))
    except OSError as error:
        named = error.filename or " with ".join(filter(None, files))
        raise InvalidArgument(
            f"cannot use {named} for TLS ({error.strerror}); give unencrypted PEM files that match"
        ) from error


@lru_cache(maxsize=16)
def _load(
    ca_file: str | None, cert_file: str | None, key_file: str | None, *, changed: object
) -> ssl.SSLContext:
    """Build a context. `changed` is only a cache key, so that a renewed file is loaded again."""
    context = verifying_context(ca_file)
    if cert_file:
        context.load_cert_chain(cert_file, key_file, password="")
    return context


def verifying_context(ca_file: _File) -> ssl.SSLContext:
    """Return a client's context that trusts this authority, or else the system's."""
    context = ssl.create_default_context(cafile=ca_file)
    # Python 3.13 turns on RFC 5280's strict checks. They refuse authorities that librdkafka, Java,
    # Go and curl accept, such as one from plain `openssl req -x509`, which has no keyUsage.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
