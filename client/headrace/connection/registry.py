"""A client of a schema registry, the broker's own or another, over Confluent's REST API."""

import json
import ssl
from base64 import b64encode
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, Literal, Self, TypeVar
from urllib.parse import quote, unquote, urlencode, urlsplit
from uuid import UUID

import msgspec

from headrace.connection.bootstrap import Bootstrap
from headrace.connection.credentials import verifying_context
from headrace.connection.feed import MAX_CONDITIONS, SchemaImport, WriterSchema
from headrace.connection.waiting import make_cancellable
from headrace.connection.web_client import TIMEOUT_S, ClusterUnsettled, WebClient
from headrace.errors import AccessDenied, BrokerUnavailable, DataError, Error, InvalidArgument

T = TypeVar("T")

SchemaType = Literal["AVRO", "PROTOBUF", "JSON"]

_CONTENT_TYPE = "application/vnd.schemaregistry.v1+json"
_HEADERS = {"Accept": f"{_CONTENT_TYPE}, application/json", "Content-Type": _CONTENT_TYPE}
_MAX_ANSWER_BYTES = 64 << 20
_MAX_IMPORT_DEPTH = 256


class NotInRegistry(DataError):
    """A registry has no such schema, subject, version or setting."""


class Reference(msgspec.Struct, frozen=True):
    """A schema's use of a subject's version, which it knows by `name`."""

    name: str
    subject: str
    version: int


class RegisteredSchema(msgspec.Struct, frozen=True, rename="camel"):
    """A schema as a registry reports it. Not every registry gives every field on every route."""

    schema: str
    schema_type: SchemaType = "AVRO"
    references: tuple[Reference, ...] | None = None
    id: int | None = None
    guid: str | None = None
    subject: str | None = None
    version: int | None = None


class _Use(msgspec.Struct):
    subject: str
    version: int


class _ContextId(msgspec.Struct):
    id: int


@dataclass(frozen=True)
class _Address:
    """Where another registry is, and how to log in to it."""

    is_https: bool
    host: str
    port: int | None
    path: str
    shown: str
    """The URL without its user and password."""
    authorization: str | None = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            parts = urlsplit(url)
            rest = parts.path + parts.query + parts.fragment
            # An `@` there is the end of a password that had a `/`, `?` or `#` in it.
            if parts.scheme not in ("http", "https") or not parts.hostname or "@" in rest:
                raise ValueError
            port = parts.port
        except (ValueError, AttributeError, TypeError):
            raise InvalidArgument(  # The URL is not quoted, since it may hold a password.
                "the registry's URL cannot be used; write it like https://user:password@host:8081, "
                "with any of / ? # @ in the password percent-encoded"
            ) from None
        authorization = None
        if parts.username or parts.password:
            pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
            authorization = f"Basic {b64encode(pair.encode(errors='replace')).decode()}"
        path = quote(parts.path.rstrip("/"), safe="/%:", errors="replace")
        shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        return cls(parts.scheme == "https", parts.hostname, port, path, shown, authorization)


class Registry:
    """A schema registry. It can be pickled, and keeps no connection open between calls.

    Methods raise `DataError` for what the registry lacks or rejects, `AccessDenied` for a refusal,
    and `BrokerUnavailable` if it cannot be reached. An `id` is a number or a GUID, as text.
    """

    def __init__(self, where: Bootstrap | _Address) -> None:
        self._where = where
        self._fetched: dict[tuple[str, ...], RegisteredSchema] = {}
        """The schemas that have been fetched. They never change."""

    @classmethod
    def of(cls, target: Bootstrap, url: str | None) -> Self:
        """Return the registry at `url` or, with None, that of the broker `target`.

        Another registry is sent only the `user:password@` of its URL, never the broker's
        credentials, and its certificate must come from an authority that the system trusts.
        """
        return cls(target if url is None else _Address.parse(url))

    def __str__(self) -> str:
        if isinstance(self._where, Bootstrap):
            return "the broker's schema registry"
        return f"the schema registry at {self._where.shown}"

    def __repr__(self) -> str:
        return f"<Registry: {self}>"

    def schema(self, id: str, *, subject: str | None = None) -> RegisteredSchema:
        """Return the schema with an id, even if it is soft-deleted.

        `subject` is the one under which it is expected. A registry uses that only where an id alone
        could mean several schemas.
        """
        path = _path_of(id)
        if (key := (*path, subject or "")) not in self._fetched:
            try:
                found = self.get(RegisteredSchema, *path, subject=subject)
            except NotInRegistry:
                if subject is None:
                    raise NotInRegistry(
                        f"{self} has no schema with id {id}; give the URL of the registry that the "
                        "producer used"
                    ) from None
                found = self.schema(id)  # Some registries look in that subject alone.
            self._fetched[key] = found
        return self._fetched[key]

    def schema_type(self, id: str, *, subject: str | None = None) -> SchemaType:
        return self.schema(id, subject=subject).schema_type

    def writer(
        self, id: str, message_indexes: tuple[int, ...] = (), *, subject: str | None = None
    ) -> WriterSchema:
        """Return a schema with all that it refers to, directly or not."""
        imports: list[SchemaImport] = []
        names: set[str] = set()

        def visit(schema: RegisteredSchema, depth: int) -> None:
            for reference in (each for each in schema.references or () if each.name not in names):
                names.add(reference.name)
                if len(names) > MAX_CONDITIONS or depth > _MAX_IMPORT_DEPTH:
                    raise DataError(f"schema {id} refers to too many others; give it fewer")
                visit(found := self._referenced(reference), depth + 1)
                imports.append(SchemaImport(reference.name, found.schema))

        visit(schema := self.schema(id, subject=subject), 0)
        return WriterSchema(id, schema.schema, tuple(imports), tuple(message_indexes))

    def _referenced(self, reference: Reference) -> RegisteredSchema:
        path = "subjects", reference.subject, "versions", str(reference.version)
        if path not in self._fetched:
            self._fetched[path] = self.get(RegisteredSchema, *path, deleted=True)
        return self._fetched[path]

    def versions_of(self, id: str, *, subject: str | None = None) -> dict[str, int]:
        """Return the latest version that has a schema, soft-deleted or not, in each subject."""
        self.schema(id, subject=subject)
        path, uses = _path_of(id), list[_Use]()
        with suppress(NotInRegistry):
            is_guid = path[1] == "guids"
            ids = [str(e.id) for e in self.get(list[_ContextId], *path, "ids")] if is_guid else [id]
            for each in ids:
                uses += self.get(
                    list[_Use], *_path_of(each), "versions", subject=subject, deleted=True
                )
        return {use.subject: use.version for use in sorted(uses, key=lambda use: use.version)}

    def get(self, kind: type[T], *path: str, **query: object) -> T:
        return self.call(kind, "GET", *path, query=query)

    def call(
        self,
        kind: type[T],
        method: str,
        *path: str,
        body: object = None,
        query: Mapping[str, object] | None = None,
    ) -> T:
        """Call a route, and decode its answer as `kind`. A query's None values are left out."""
        url = "/" + "/".join(quote(part, safe="", errors="replace") for part in path)
        given = {k: str(v).lower() if isinstance(v, bool) else v for k, v in (query or {}).items()}
        if given := {name: value for name, value in given.items() if value is not None}:
            url += f"?{urlencode(given, errors='replace')}"
        data = None if body is None else json.dumps(body).encode()
        if isinstance(self._where, Bootstrap):
            answer = self._where.retrying(partial(self._ask_broker, method, url, data))
        else:
            answer = self._ask_other(self._where, method, url, data)
        try:
            return msgspec.json.decode(answer, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BrokerUnavailable(
                f"{self} does not answer as Confluent's API does ({error}); check its URL"
            ) from None

    def _ask_broker(self, method: str, url: str, body: bytes | None, web: WebClient) -> bytes:
        with web.exchange(method, f"/registry{url}", body) as response:
            answer, is_passing = response.read(), bool(response.getheader("Retry-After"))
        if response.status != 200:
            refusal = self._refusal(response.status, answer)
            raise ClusterUnsettled(str(refusal)) if is_passing else refusal
        return answer

    def _ask_other(self, address: _Address, method: str, url: str, body: bytes | None) -> bytes:
        """Send one request. A redirect is not followed, since it would take the password along."""
        headers = _HEADERS | ({"Authorization": it} if (it := address.authorization) else {})
        try:
            with closing(_connection_to(address)) as connection:
                connection.connect()
                make_cancellable(connection.sock)
                connection.request(method, address.path + url, body, headers)
                response = connection.getresponse()
                answer = response.read(_MAX_ANSWER_BYTES)
        except ssl.SSLCertVerificationError as error:
            raise AccessDenied(
                f"the certificate of {self} cannot be trusted ({error.verify_message}); set "
                "SSL_CERT_FILE to its authority's, and use a host name that it lists"
            ) from None
        except (OSError, HTTPException, UnicodeError) as error:
            cause = " ".join(str(getattr(error, "strerror", None) or error).split())
            raise BrokerUnavailable(
                f"{self} does not answer ({cause}); check its URL, and that it is running"
            ) from None
        if response.status != 200:
            raise self._refusal(response.status, answer)
        return answer

    def _refusal(self, status: int, answer: bytes) -> Error:
        try:
            message: Any = " ".join(json.loads(answer)["message"].split())
        except (ValueError, LookupError, TypeError, AttributeError):
            message = None
        is_own = isinstance(self._where, Bootstrap)
        if status in (401, 403):
            fix = "; check the user:password@ in its URL" * (not is_own)
            return AccessDenied(f"{self} refuses this user: {message or status}{fix}")
        if message is None or not 400 <= status < 500 or status in (408, 429):
            fix = "" if message else "; upgrade the broker" if is_own else "; check its URL"
            return BrokerUnavailable(f"{self} answered {message or status}{fix}")
        cause = message if is_own else f"{self} answered: {message}"
        return NotInRegistry(cause) if status == 404 else DataError(cause)


def _connection_to(address: _Address) -> HTTPConnection:
    if not address.is_https:
        return HTTPConnection(address.host, address.port or 80, timeout=TIMEOUT_S)
    context = verifying_context(None)
    return HTTPSConnection(address.host, address.port or 443, timeout=TIMEOUT_S, context=context)


def _path_of(id: str) -> tuple[str, str, str]:
    if id.removeprefix("-").isdecimal() and len(id) <= 20:
        return "schemas", "ids", id
    try:
        return "schemas", "guids", str(UUID(id))
    except ValueError:
        raise DataError(f"{id!r} is no schema's id; give a number or a GUID") from None
