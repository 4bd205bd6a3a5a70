"""`headrace schema`: lists, shows, registers and deletes the schemas in a registry."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from headrace.cli.options import Broker, Json
from headrace.cli.output import print_json, print_table, printable
from headrace.connection.address import DEFAULT_ADDRESS
from headrace.connection.bootstrap import Bootstrap
from headrace.connection.registry import NotInRegistry, RegisteredSchema, Registry
from headrace.errors import AccessDenied, DataError, Error, InvalidArgument

app = typer.Typer(
    help="List, show, register and delete Avro, Protobuf and JSON schemas.",
    add_completion=False,
    no_args_is_help=True,
)

Subject = Annotated[str, typer.Argument(metavar="SUBJECT", show_default=False)]
AnySubject = Annotated[str | None, typer.Argument(metavar="[SUBJECT]", show_default=False)]
RegistryUrl = Annotated[
    str | None,
    typer.Option("--registry", metavar="URL", help="Another registry, in place of the broker's."),
]
Version = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="One version of the subject.")
]
Deleted = Annotated[bool, typer.Option("--deleted", help="Include what is soft-deleted.")]

_TYPES = ("AVRO", "PROTOBUF", "JSON")
_SUFFIXES = {".avsc": "AVRO", ".avro": "AVRO", ".proto": "PROTOBUF"}
_AVRO_TYPES = ("record", "enum", "fixed", "map")


class _Verdict(msgspec.Struct):
    is_compatible: bool
    messages: list[str] | None = None


@app.command("list")
def list_schemas(
    subject: AnySubject = None,
    deleted: Deleted = False,
    url: RegistryUrl = None,
    broker: Broker = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """List the subjects, each with its latest version, or all the versions of one subject."""
    registry = Registry.of(Bootstrap(broker), url)
    rows = []
    for name in [subject] if subject else registry.get(list[str], "subjects", deleted=deleted):
        live: list[int] = []
        with suppress(NotInRegistry):
            live = registry.get(list[int], "subjects", name, "versions")
        versions = registry.get(list[int], "subjects", name, "versions", deleted=deleted)
        for version in versions if subject else [max(live or versions)]:
            row = {"subject": name, "type": None, "version": version, "id": None}
            with suppress(AccessDenied):  # The right to describe a topic shows only its versions.
                found = _fetch(registry, name, version, deleted=deleted)
                row |= {"type": found.schema_type, "id": found.id}
            rows.append(row | {"deleted": version not in live})
    if as_json:
        print_json(rows)
        return
    cells = (
        [printable(f"{r['subject']}{' (deleted)' if r['deleted'] else ''}"), r["type"]]
        + [r[key] and str(r[key]) for key in ("version", "id")]
        for r in rows
    )
    print_table(["subject", "type", "version", "id"], cells, text_columns=2)


@app.command()
def show(
    subject: AnySubject = None,
    version: Version = None,
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="The id or GUID that a record has.")
    ] = None,
    deleted: Deleted = False,
    url: RegistryUrl = None,
    broker: Broker = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """Print a subject's latest schema, or another. Its numbers go to standard error."""
    registry = Registry.of(Bootstrap(broker), url)
    if id is not None and version is None:
        found = registry.schema(id, subject=subject)
    elif subject and id is None:
        found = _fetch(registry, subject, version, deleted=deleted)
    else:
        raise InvalidArgument("say which schema: give a SUBJECT and perhaps --version, or --id")
    report = _report(found) | {"compatibility": _level(registry, found.subject)}
    if as_json:
        print_json(report)
        return
    facts = ("subject", "version", "id", "type", "compatibility")
    lines = [", ".join(f"{name} {report[name]}" for name in facts if report[name] is not None)]
    lines += [f"refers to {r.name}={r.subject}:{r.version}" for r in found.references or ()]
    print(*map(printable, lines), sep="\n", file=sys.stderr)
    text = found.schema
    with suppress(ValueError):
        text = json.dumps(json.loads(text), indent=2, ensure_ascii=False)
    print(*(printable(line.expandtabs()) for line in text.splitlines()), sep="\n")


@app.command()
def register(
    subject: Subject,
    file: Annotated[Path, typer.Argument(metavar="FILE", show_default=False)],
    schema_type: Annotated[
        str | None,
        typer.Option(
            "--type", metavar="TYPE", help="avro, protobuf or json; by default the file's."
        ),
    ] = None,
    references: Annotated[
        list[str] | None,
        typer.Option(
            "--reference",
            metavar="NAME=SUBJECT[:VERSION]",
            help="A schema that this one imports or names; by default the latest version.",
        ),
    ] = None,
    compatibility: Annotated[
        str | None,
        typer.Option(
            metavar="LEVEL", help="The subject's level from now on, such as full or none."
        ),
    ] = None,
    normalize: Annotated[
        bool, typer.Option("--normalize", help="Ignore the order of keys, fields and references.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Only check that the subject would take it.")
    ] = False,
    url: RegistryUrl = None,
    broker: Broker = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """Add the schema in FILE, or - for standard input, to a subject such as clicks-value."""
    if check and compatibility:
        raise InvalidArgument(
            "--check changes nothing, so it uses the subject's level; give just one"
        )
    registry, text = Registry.of(Bootstrap(broker), url), _read(file)
    body = {
        "schema": text,
        "schemaType": _type_of(file, text, schema_type),
        "references": [_reference(registry, each) for each in references or ()],
    }
    path, query = ("subjects", subject), {"normalize": normalize}
    if check:
        verdict = registry.call(
            _Verdict,
            "POST",
            "compatibility",
            *path,
            "versions",
            body=body,
            query=query | {"verbose": True},
        )
        if not verdict.is_compatible:
            raise DataError(f"{subject!r} would refuse {file}: {'; '.join(verdict.messages or ())}")
        _say(as_json, {"subject": subject, "compatible": True}, f"{subject} would take {file}.")
        return
    with _at_level(registry, subject, compatibility):
        registry.call(object, "POST", *path, "versions", body=body, query=query)
    # Not every registry says which version a registration made.
    found = registry.call(RegisteredSchema, "POST", *path, body=body, query=query)
    _say(
        as_json, _report(found), f"{subject} has it as version {found.version}, with id {found.id}."
    )


@app.command()
def delete(
    subject: Subject,
    version: Version = None,
    permanent: Annotated[
        bool,
        typer.Option("--permanent", help="Erase it, so that its records can no longer be decoded."),
    ] = False,
    url: RegistryUrl = None,
    broker: Broker = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """Soft-delete a subject, or one version. Records that were written with it stay readable."""
    registry = Registry.of(Bootstrap(broker), url)
    path = ["subjects", subject, *(["versions", str(version)] if version else [])]
    if permanent:
        with suppress(NotInRegistry):  # It is soft-deleted already, or the next call says why not.
            registry.call(object, "DELETE", *path)
    answer = registry.call(object, "DELETE", *path, query={"permanent": permanent})
    versions = answer if isinstance(answer, list) else [answer]
    _say(
        as_json,
        {"subject": subject, "versions": versions, "permanent": permanent},
        f"{'Erased' if permanent else 'Soft-deleted'} {len(versions):,} version(s) of {subject}.",
    )


def _fetch(
    registry: Registry, subject: str, version: int | None, *, deleted: bool = False
) -> RegisteredSchema:
    path = "subjects", subject, "versions", str(version or "latest")
    return registry.get(RegisteredSchema, *path, deleted=deleted)


def _level(registry: Registry, subject: str | None, *, inherited: bool = True) -> str | None:
    if subject is not None:
        with suppress(NotInRegistry, AccessDenied):
            config = registry.get(dict[str, Any], "config", subject, defaultToGlobal=inherited)
            return config.get("compatibilityLevel")
    return None


@contextmanager
def _at_level(registry: Registry, subject: str, level: str | None) -> Iterator[None]:
    """Set a subject's compatibility level, and put the old one back if the block fails."""
    if level is None:
        yield
        return
    old = _level(registry, subject, inherited=False)
    wanted = {"compatibility": level.upper().replace("-", "_")}
    registry.call(object, "PUT", "config", subject, body=wanted)
    try:
        yield
    except Error:
        body = {"compatibility": old} if old else None
        registry.call(object, "PUT" if old else "DELETE", "config", subject, body=body)
        raise


def _read(file: Path) -> str:
    try:
        data = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
        return data.decode(json.detect_encoding(data))  # Which knows the byte order marks.
    except OSError as error:
        raise InvalidArgument(f"cannot read {file}: {error.strerror}; check the path") from None
    except UnicodeError:
        raise DataError(f"{file} is not text; give a schema's source, in UTF-8") from None


def _type_of(file: Path, text: str, given: str | None) -> str:
    if given is not None:
        if given.upper() not in _TYPES:
            raise InvalidArgument(f"{given!r} is not a schema type; use avro, protobuf or json")
        return given.upper()
    if known := _SUFFIXES.get(file.suffix.lower()):
        return known
    with suppress(ValueError, AttributeError):
        document = json.loads(text)
        if document.get("type") in _AVRO_TYPES:
            return "AVRO"
        if document.get("type") == "object" or document.keys() & {"$schema", "properties"}:
            return "JSON"
    raise InvalidArgument(f"cannot tell what {file} holds; give --type avro, protobuf or json")


def _reference(registry: Registry, text: str) -> dict[str, object]:
    name, _, subject = text.partition("=")
    if not (name and subject):
        raise InvalidArgument(
            f"--reference {text!r} names no subject; write NAME=SUBJECT[:VERSION]"
        )
    head, _, tail = subject.rpartition(":")
    if head and tail.isdecimal() and len(tail) <= 10:
        return {"name": name, "subject": head, "version": int(tail)}
    return {"name": name, "subject": subject, "version": _fetch(registry, subject, None).version}


def _report(found: RegisteredSchema) -> dict[str, Any]:
    return {
        **{name: getattr(found, name) for name in ("subject", "version", "id", "guid")},
        "type": found.schema_type,
        "references": msgspec.to_builtins(found.references or ()),
        "schema": found.schema,
    }


def _say(as_json: bool, report: object, sentence: str) -> None:
    if as_json:
        print_json(report)
    else:
        print(printable(sentence))
