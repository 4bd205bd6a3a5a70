"""Parses schemas and checks their compatibility. These functions run in the sandbox.

Each format's module is imported when it is first used, so the broker's own process never loads
`avro` or `protobuf`, and needs neither installed.
"""

from importlib import import_module
from itertools import islice
from typing import Protocol, cast

from headrace.errors import DataError
from headrace_broker.metadata.schema_records import SchemaType
from headrace_broker.schemas.formats.sources import Parsed, Source

_MODULES = {"AVRO": "avro", "PROTOBUF": "protobuf", "JSON": "json_schema"}
_MAX_PROBLEMS = 10


class Format(Protocol):
    """What each format's module has."""

    def parse(self, source: Source, *, normalize: bool) -> Parsed:
        """Check a schema, and return what to store. Raises `DataError`."""

    def problems(self, *, reader: Source, writer: Source, is_lenient: bool) -> list[str]:
        """Return why `reader` cannot read all that `writer` allows. Raises `DataError`."""


def parse(schema_type: SchemaType, source: Source, *, normalize: bool) -> Parsed:
    """Raises `DataError` or `MissingExtra`."""
    try:
        return _format(schema_type).parse(source, normalize=normalize)
    except RecursionError:
        raise DataError("it is nested too deeply; flatten it") from None


def problems(
    schema_type: SchemaType,
    new: Source,
    old: Source,
    *,
    old_name: str,
    level: str,
    is_lenient: bool = False,
) -> list[str]:
    """Return the first few reasons why a level does not let `new` follow `old`."""
    directions = []
    if level.startswith(("BACKWARD", "FULL")):
        directions.append((f"reading {old_name}'s records with the new schema", new, old))
    if level.startswith(("FORWARD", "FULL")):
        directions.append((f"reading new records with {old_name}", old, new))
    found = []
    for label, reader, writer in directions:
        try:
            causes = _format(schema_type).problems(
                reader=reader, writer=writer, is_lenient=is_lenient
            )
        except RecursionError:
            causes = ["the registry cannot prove anything of schemas that nest this deeply"]
        found += [f"{label}, {cause}" for cause in islice(dict.fromkeys(causes), _MAX_PROBLEMS)]
    return found


def _format(schema_type: SchemaType) -> Format:
    return cast(Format, import_module(f"{__package__}.{_MODULES[schema_type]}"))
