"""The routes under /registry: Confluent's Schema Registry REST API, version 1.

It differs from Confluent's in having no contexts, associations, metadata or rules. Requests that
would store any of those are refused, and unknown query parameters are ignored.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar
from uuid import UUID

import msgspec
from aiohttp import web

from headrace.pages import HEADERS
from headrace_broker.access.acls import Op
from headrace_broker.metadata.schema_records import GLOBAL, MAX_ID, Config, SchemaType
from headrace_broker.schemas.catalog import LATEST, Catalog, Entry
from headrace_broker.schemas.errors import RegistryCode, RegistryError
from headrace_broker.schemas.formats.sources import is_descriptor
from headrace_broker.schemas.service import Submission, WantedReference, parse_id
from headrace_broker.web.calls import HttpCall

T = TypeVar("T")

PREFIX = "/registry"
CONTENT_TYPE = "application/vnd.schemaregistry.v1+json"

_TYPES: dict[str, SchemaType] = {"JSON": "JSON", "PROTOBUF": "PROTOBUF", "AVRO": "AVRO"}
_MAX_REFERENCES = 100
_MAX_LISTED_SCHEMAS = 1000
_Number = Annotated[int, msgspec.Meta(ge=-1, le=MAX_ID)]


class _Query(msgspec.Struct, rename="camel"):
    """The query parameters of all the routes."""

    deleted: bool = False
    deleted_only: bool = False
    latest_only: bool = False
    permanent: bool = False
    normalize: bool = False
    verbose: bool = False
    force: bool = False
    default_to_global: bool = False
    format: str = ""
    subject: str = ""
    subject_prefix: str = ""
    offset: _Number = 0
    limit: _Number = -1

    def page(self, items: list[T]) -> list[T]:
        return items[max(self.offset, 0) :][: None if self.limit < 0 else self.limit]


class _SchemaBody(msgspec.Struct, rename="camel"):
    schema: str = ""
    schema_type: str | None = None
    references: (
        Annotated[list[WantedReference], msgspec.Meta(max_length=_MAX_REFERENCES)] | None
    ) = None
    id: _Number | None = None
    version: _Number | None = None
    guid: UUID | None = None
    metadata: dict[str, Any] | None = None
    rule_set: dict[str, Any] | None = None


class _ConfigBody(msgspec.Struct, rename="camel"):
    compatibility: str | None = None
    compatibility_level: str | None = None
    compatibility_policy: str | None = None
    normalize: bool | None = None


class _ModeBody(msgspec.Struct):
    mode: str | None = None


async def _root(call: HttpCall) -> web.StreamResponse:
    return await _reply(call, {})


async def _contexts(call: HttpCall) -> web.StreamResponse:
    return await _reply(call, ["."])


async def _types(call: HttpCall) -> web.StreamResponse:
    return await _reply(call, list(_TYPES))


async def _list_schemas(call: HttpCall) -> web.StreamResponse:
    query, catalog, entries = call.query(_Query), call.node.schemas.catalog, list[Entry]()
    rights = await call.node.schemas.current(call.caller)
    limit = _MAX_LISTED_SCHEMAS if query.limit < 0 else min(query.limit, _MAX_LISTED_SCHEMAS)
    for subject in _subjects(catalog, query):
        await asyncio.sleep(0)
        if rights.uses(subject) and len(entries) < query.offset + limit + 1:
            found = catalog.entries(subject, deleted=query.deleted)
            entries += found[-1:] if query.latest_only else found
    # One at a time, since a large schema that many subjects share is repeated for each.
    response = web.StreamResponse(headers=HEADERS | {"Content-Type": _content_type(call)})
    await call.stream(response, b"[")
    for number, entry in enumerate(query.page(entries)[:limit]):
        report = msgspec.json.encode(_report(catalog, entry, query))
        await call.stream(response, b"," * bool(number) + report)
        await asyncio.sleep(0)
    await call.stream(response, b"]")
    return response


async def _by_id(call: HttpCall) -> tuple[Entry, _Query]:
    query = call.query(_Query)
    id = parse_id(call.path["id"])
    return await call.node.schemas.by_id(call.caller, id, query.subject), query


async def _schema(call: HttpCall) -> web.StreamResponse:
    entry, query = await _by_id(call)
    return await _reply(call, _report(call.node.schemas.catalog, entry, query))


async def _schema_text(call: HttpCall) -> web.StreamResponse:
    return await call.send([_text(*await _by_id(call)).encode()], _content_type(call))


async def _uses(call: HttpCall, *, deleted: bool) -> list[Entry]:
    """Return the versions that have the path's id, as far as the caller may know of them."""
    rights = await call.node.schemas.current(call.caller)
    await _by_id(call)
    entries = call.node.schemas.catalog.uses(parse_id(call.path["id"]))
    return [
        e for e in entries if (deleted or not e.version.is_deleted) and await rights.may_list(e)
    ]


async def _versions_of_id(call: HttpCall) -> web.StreamResponse:
    query = call.query(_Query)
    entries = query.page(await _uses(call, deleted=query.deleted))
    return await _reply(call, [each.key._asdict() for each in entries])


async def _subjects_of_id(call: HttpCall) -> web.StreamResponse:
    query = call.query(_Query)
    subjects = {each.key.subject for each in await _uses(call, deleted=query.deleted)}
    return await _reply(call, query.page(sorted(subjects)))


async def _ids_of_guid(call: HttpCall) -> web.StreamResponse:
    ids = {each.version.id for each in await _uses(call, deleted=True)}
    return await _reply(call, [{"context": ".", "id": id} for id in sorted(ids)])


async def _list_subjects(call: HttpCall) -> web.StreamResponse:
    query, rights = call.query(_Query), await call.node.schemas.current(call.caller)
    catalog, listed = call.node.schemas.catalog, []
    for subject in _subjects(catalog, query):
        await rights.take_turns()
        is_live = any(not each.is_deleted for each in catalog.subjects.get(subject, {}).values())
        is_wanted = not is_live if query.deleted_only else is_live or query.deleted
        if is_wanted and rights.may(Op.DESCRIBE, subject):
            listed.append(subject)
    return await _reply(call, query.page(listed))


async def _list_versions(call: HttpCall) -> web.StreamResponse:
    query, subject = call.query(_Query), call.path["subject"]
    (await call.node.schemas.current(call.caller)).require(Op.DESCRIBE, subject)
    entries = call.node.schemas.catalog.existing(
        subject, deleted=query.deleted or query.deleted_only
    )
    numbers = [e.key.version for e in entries if e.version.is_deleted or not query.deleted_only]
    return await _reply(call, query.page(numbers))


async def _by_version(call: HttpCall, *, deleted: bool = False) -> tuple[Entry, _Query]:
    query, subject = call.query(_Query), call.path["subject"]
    entry = await call.node.schemas.version(
        call.caller, subject, _version_in(call), deleted=deleted or query.deleted
    )
    return entry, query


async def _version(call: HttpCall) -> web.StreamResponse:
    return await _reply(call, _report(call.node.schemas.catalog, *await _by_version(call)))


async def _version_text(call: HttpCall) -> web.StreamResponse:
    return await call.send([_text(*await _by_version(call)).encode()], _content_type(call))


async def _referenced_by(call: HttpCall) -> web.StreamResponse:
    rights = await call.node.schemas.current(call.caller)
    entry, query = await _by_version(call, deleted=_version_in(call) != LATEST)
    referrers = list(call.node.schemas.catalog.referrers([entry]))
    wanted = (each for each in referrers if query.deleted or not each.version.is_deleted)
    ids = {each.version.id for each in wanted if await rights.may_list(each)}
    return await _reply(call, query.page(sorted(ids)))


async def _register(call: HttpCall) -> web.StreamResponse:
    submission = _submission(call, query := call.query(_Query))
    entry = await call.node.schemas.register(call.caller, call.path["subject"], submission)
    return await _reply_in_same_form(call, entry, submission, query)


async def _look_up(call: HttpCall) -> web.StreamResponse:
    submission = _submission(call, query := call.query(_Query))
    entry = await call.node.schemas.look_up(
        call.caller, call.path["subject"], submission, deleted=query.deleted
    )
    return await _reply_in_same_form(call, entry, submission, query)


async def _reply_in_same_form(
    call: HttpCall, entry: Entry, submission: Submission, query: _Query
) -> web.StreamResponse:
    """Answer a descriptor with a descriptor. Python's client caches the answer to decode by."""
    if is_descriptor(submission.text):
        query.format = "serialized"
    return await _reply(call, _report(call.node.schemas.catalog, entry, query))


async def _delete(call: HttpCall) -> web.StreamResponse:
    version = _version_in(call) if "version" in call.path else None
    numbers = await call.node.schemas.delete(
        call.caller, call.path["subject"], version, permanent=call.query(_Query).permanent
    )
    return await _reply(call, numbers if version is None else numbers[0])


async def _check(call: HttpCall) -> web.StreamResponse:
    query, version = call.query(_Query), _version_in(call) if "version" in call.path else None
    try:
        problems = await call.node.schemas.check(
            call.caller, call.path["subject"], _submission(call, query), version
        )
    except RegistryError as error:
        if not (query.verbose and error.code == RegistryCode.INVALID_SCHEMA):
            raise
        problems = [str(error)]
    details = {"messages": problems} if query.verbose else {}
    return await _reply(call, {"is_compatible": not problems, **details})


async def _settings(call: HttpCall) -> tuple[str, Config, Config]:
    """Return the path's subject or `GLOBAL`, its own settings, and those in effect for it."""
    subject, catalog = call.path.get("subject", GLOBAL), call.node.schemas.catalog
    rights = await call.node.schemas.current(call.caller)
    if subject != GLOBAL and not rights.may(Op.DESCRIBE_CONFIGS, subject):
        rights.require(Op.DESCRIBE, subject)
    return subject, catalog.configs.get(subject, Config()), catalog.config_of(subject)


def _is_inherited(call: HttpCall, subject: str, *own: object) -> bool:
    """Say whether a subject has none of some settings, and the request wants only its own."""
    is_unset = subject != GLOBAL and all(each is None for each in own)
    return is_unset and not call.query(_Query).default_to_global


async def _get_config(call: HttpCall) -> web.StreamResponse:
    subject, own, config = await _settings(call)
    if _is_inherited(call, subject, own.compatibility, own.policy, own.normalize):
        raise _not_set(RegistryCode.COMPATIBILITY_NOT_CONFIGURED, subject, "compatibility level")
    return await _reply(call, _config_report(config))


async def _put_config(call: HttpCall) -> web.StreamResponse:
    given = msgspec.json.decode(call.body, type=dict[str, Any])
    body = msgspec.convert(given, _ConfigBody)
    for name in (n for n in given if given[n] and n not in _ConfigBody.__struct_encode_fields__):
        raise RegistryError(
            RegistryCode.OPERATION_NOT_PERMITTED,
            f"this registry has no setting {name!r}; it has compatibility, compatibilityPolicy and "
            "normalize",
        )
    level, policy = body.compatibility or body.compatibility_level, body.compatibility_policy
    settings: dict[str, str | bool | None] = {
        "compatibility": level and level.upper(),
        "policy": policy and policy.upper(),
        "normalize": body.normalize,
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    await call.node.schemas.configure(call.caller, call.path.get("subject", GLOBAL), **settings)
    names = {"policy": "compatibilityPolicy"}
    return await _reply(call, {names.get(name, name): value for name, value in settings.items()})


async def _delete_config(call: HttpCall) -> web.StreamResponse:
    subject, own, config = await _settings(call)
    await call.node.schemas.configure(
        call.caller, subject, compatibility=None, policy=None, normalize=None
    )
    if _is_inherited(call, subject, own.compatibility, own.policy, own.normalize):
        raise _not_set(RegistryCode.SUBJECT_NOT_FOUND, subject, "compatibility level")
    return await _reply(call, _config_report(config))


async def _get_mode(call: HttpCall) -> web.StreamResponse:
    subject, own, config = await _settings(call)
    if _is_inherited(call, subject, own.mode):
        raise _not_set(RegistryCode.MODE_NOT_CONFIGURED, subject, "mode")
    return await _reply(call, {"mode": config.mode})


async def _put_mode(call: HttpCall) -> web.StreamResponse:
    mode = (msgspec.json.decode(call.body, type=_ModeBody).mode or "").upper()
    subject, force = call.path.get("subject", GLOBAL), call.query(_Query).force
    await call.node.schemas.set_mode(call.caller, subject, mode, force=force)
    return await _reply(call, {"mode": mode})


async def _delete_mode(call: HttpCall) -> web.StreamResponse:
    subject, own, config = await _settings(call)
    await call.node.schemas.set_mode(call.caller, subject, None)
    if _is_inherited(call, subject, own.mode):
        raise _not_set(RegistryCode.SUBJECT_NOT_FOUND, subject, "mode")
    return await _reply(call, {"mode": config.mode})


def _not_set(code: RegistryCode, subject: str, what: str) -> RegistryError:
    return RegistryError(code, f"subject {subject!r} has no {what} of its own, but the registry's")


def _config_report(config: Config) -> dict[str, object]:
    report: dict[str, object] = {"compatibilityLevel": config.compatibility}
    if config.policy != "STRICT":
        report["compatibilityPolicy"] = config.policy
    return report | ({"normalize": True} if config.normalize else {})


def _submission(call: HttpCall, query: _Query) -> Submission:
    try:
        body = msgspec.json.decode(call.body, type=_SchemaBody)
    except msgspec.ValidationError as error:
        raise RegistryError(
            RegistryCode.INVALID_SCHEMA, f"the body is malformed: {error}"
        ) from None
    if not (schema_type := _TYPES.get((body.schema_type or "AVRO").upper())):
        cause = f"{body.schema_type!r} is not a schemaType; use {', '.join(_TYPES)}"
        raise RegistryError(RegistryCode.INVALID_SCHEMA, cause)
    if not body.schema.strip():
        raise RegistryError(RegistryCode.INVALID_SCHEMA, 'the body has no "schema"; give its text')
    if any((body.metadata or {}).values()) or any((body.rule_set or {}).values()):
        cause = "this registry keeps no metadata or rules with a schema; leave them out"
        raise RegistryError(RegistryCode.INVALID_RULE_SET, cause)
    # Clients send 0 or -1 for a number that they leave to the registry.
    id, version = (each if each and each > 0 else None for each in (body.id, body.version))
    references = body.references or ()
    return Submission(schema_type, body.schema, references, query.normalize, id, version, body.guid)


def _version_in(call: HttpCall) -> int:
    if (text := call.path["version"]).lower() in ("latest", str(LATEST)):
        return LATEST
    if not (text.isdecimal() and len(text) <= 10 and 0 < int(text) <= MAX_ID):
        cause = f"{text!r} is not a version; give a number from 1 to {MAX_ID}, or latest"
        raise RegistryError(RegistryCode.INVALID_VERSION, cause)
    return int(text)


def _subjects(catalog: Catalog, query: _Query) -> list[str]:
    prefix = query.subject_prefix.removeprefix(":*:").removeprefix(":.:")  # Any context; ours.
    return sorted(each for each in catalog.subjects if each.startswith(prefix))


def _text(entry: Entry, query: _Query) -> str:
    return (query.format.lower() == "serialized" and entry.schema.descriptor) or entry.schema.text


def _report(catalog: Catalog, entry: Entry, query: _Query) -> dict[str, object]:
    report: dict[str, object] = {
        **entry.key._asdict(),
        "id": entry.version.id,
        "guid": entry.version.imported_guid or entry.version.guid,
        "schemaType": entry.schema.type,
        "schema": _text(entry, query),
    }
    if references := entry.schema.references:
        report["references"] = [{"name": r.name, **catalog.locate(r)._asdict()} for r in references]
    return report | ({"deleted": True} if entry.version.is_deleted else {})


async def _reply(call: HttpCall, message: object) -> web.StreamResponse:
    return await call.send([msgspec.json.encode(message)], _content_type(call))


def _content_type(call: HttpCall) -> str:
    accepted = call.request.headers.get("Accept", "")
    offered = (CONTENT_TYPE, "application/vnd.schemaregistry+json", "application/json")
    return next((each for each in offered if each in accepted), CONTENT_TYPE)


_ID, _GUID = "/schemas/ids/{id}", "/schemas/guids/{id}"
_SUBJECT = "{subject:[^/]+}"
_VERSIONS = f"/subjects/{_SUBJECT}/versions"
_VERSION = f"{_VERSIONS}/{{version}}"

ROUTES: dict[tuple[str, str], Callable[[HttpCall], Awaitable[web.StreamResponse]]] = {
    ("GET", ""): _root,
    ("GET", "/"): _root,
    ("GET", "/contexts"): _contexts,
    ("GET", "/schemas"): _list_schemas,
    ("GET", "/schemas/types"): _types,
    ("GET", _ID): _schema,
    ("GET", f"{_ID}/schema"): _schema_text,
    ("GET", f"{_ID}/subjects"): _subjects_of_id,
    ("GET", f"{_ID}/versions"): _versions_of_id,
    ("GET", _GUID): _schema,
    ("GET", f"{_GUID}/ids"): _ids_of_guid,
    ("GET", "/subjects"): _list_subjects,
    ("POST", f"/subjects/{_SUBJECT}"): _look_up,
    ("DELETE", f"/subjects/{_SUBJECT}"): _delete,
    ("GET", _VERSIONS): _list_versions,
    ("POST", _VERSIONS): _register,
    ("GET", _VERSION): _version,
    ("DELETE", _VERSION): _delete,
    ("GET", f"{_VERSION}/schema"): _version_text,
    ("GET", f"{_VERSION}/referencedby"): _referenced_by,
    ("POST", f"/compatibility{_VERSIONS}"): _check,
    ("POST", f"/compatibility{_VERSION}"): _check,
    **{
        (method, f"/{setting}{subject}"): route
        for setting, routes in {
            "config": {"GET": _get_config, "PUT": _put_config, "DELETE": _delete_config},
            "mode": {"GET": _get_mode, "PUT": _put_mode, "DELETE": _delete_mode},
        }.items()
        for method, route in routes.items()
        for subject in ("", f"/{_SUBJECT}")
    },
}
"""The table of routes under `PREFIX`."""
