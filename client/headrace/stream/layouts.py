"""Settles a stream's `Layout`, and checks a user's names against it."""

import logging
from collections.abc import Iterable, Sequence
from typing import get_args

import pyarrow as pa

from headrace.connection import feed
from headrace.decoding.inference import infer_schema, unknown_fields, widen
from headrace.decoding.metadata import column_name
from headrace.decoding.shapes import Conflict, Shape, dotted_fields
from headrace.decoding.writers import RETIRED
from headrace.errors import ColumnNotFound, DataError, InvalidArgument
from headrace.stream.choice import RowChoice
from headrace.stream.source import Layout
from headrace.tables.paths import dotted_names, find_path
from headrace.tables.schemas import no_such_column

log = logging.getLogger("headrace")

_MAX_REPORTED_FIELDS = 100


class LayoutTracker:
    """One stream's layout, from the time that it is settled."""

    def __init__(self, topic: str, choice: RowChoice) -> None:
        self.layout: Layout | None = None
        self.columns: tuple[str, ...] = ()
        """The names of a batch's columns."""
        self._of = f"topic {topic!r}"
        self._choice = choice
        self._reported: set[str] = set()
        self._reported_versions: set[str] = set()

    def settle(self, schema: pa.Schema, versions: tuple[feed.WriterId, ...] = ()) -> None:
        """Adopt the selected and filtered fields of a schema. Raises `headrace.Error`."""
        choice, added = self._choice, self._choice.metadata_columns
        for name in set(added).intersection(schema.names):
            raise InvalidArgument(
                f"{self._of} has a field {name!r} of its own; leave {name[1:]!r} out of metadata"
            )
        current = [each.name for each in schema if RETIRED not in (each.metadata or {})]
        columns = tuple(dict.fromkeys([*(choice.columns or current), *added]))
        if not columns:
            raise DataError(f"the records of {self._of} have no fields; check what writes them")
        needed = {}
        for name in (*columns, *choice.filtered):
            if path := find_path(schema, name):
                needed[path.column] = schema.field(path.column)
            elif not choice.is_metadata(name):
                raise self._missing(name, [*dotted_names(schema), *added])
        self.layout = Layout(pa.schema(needed.values(), schema.metadata), versions)
        self.columns = columns

    def with_types(self, schema: pa.Schema) -> pa.Schema:
        """Return the user's schema, or else a declared one with the user's types put in."""
        if (given := self._choice.schema) is not None:
            return given
        self._check_typed(schema.names)
        types = self._choice.types
        return pa.schema(each.with_type(types.get(each.name, each.type)) for each in schema)

    def infer(self, shape: Shape, types: dict[str, pa.DataType] | None = None) -> None:
        """Settle the layout from the shape of all the rows. `types` has those that are known."""
        choice = self._choice
        self._check_typed(list(shape.fields))
        try:
            known = (types or {}) | dict(choice.types)
            schema = infer_schema(
                shape, wanted=choice.wanted, types=known, skips_strays=choice.skip_bad
            )
        except Conflict as conflict:
            name = conflict.path[0]
            raise DataError(
                f"in {self._of}, {conflict}; keep it as text, with types={{{name!r}: 'string'}} or "
                f"`export --type {name}=string`, or leave it out of the columns"
            ) from None
        except DataError as error:
            raise DataError(f"in {self._of}, {error}; name the columns that you want") from None
        for name in choice.wanted or ():
            if not (find_path(schema, name) or choice.is_metadata(name)):
                raise self._missing(name, dotted_fields(shape))
        self.settle(schema)

    def widen(self, shape: Shape) -> None:
        """Widen an inferred layout for a following stream's new rows, and report new fields."""
        assert self.layout is not None
        choice, schema = self._choice, self.layout.schema
        self.report_new(unknown_fields(shape, pa.struct(schema)))
        widened = widen(pa.struct(schema), shape, skips_strays=choice.skip_bad)
        pairs = zip(schema, widened, strict=True)
        self.settle(pa.schema(old if old.name in choice.types else new for old, new in pairs))

    def promote(self, schema: pa.Schema, versions: tuple[feed.WriterId, ...]) -> None:
        """Keep the columns, and take their types from newer versions. Raises `DataError`."""
        assert self.layout is not None
        choice, fields = self._choice, []
        for field in self.layout.schema:
            if field.name not in schema.names:
                raise DataError(f"field {field.name!r} has been renamed")
            is_given = choice.schema is not None or field.name in choice.types
            fields.append(field if is_given else field.with_type(schema.field(field.name).type))
        self.settle(pa.schema(fields), versions)

    def report_version(self, id: feed.WriterId, outcome: str) -> None:
        """Log, once each, what a following stream does with a schema that it did not start with."""
        if id.id not in self._reported_versions:
            self._reported_versions.add(id.id)
            log.warning(
                "%s has records of schema %s, which this stream %s; a new stream would have the "
                "newest version's columns",
                self._of,
                id.id,
                outcome,
            )

    def report_new(self, names: Iterable[str]) -> None:
        """Log, once each, the fields that a stream would have had if it had been opened later."""
        columns = self._choice.columns
        within = ("",) if columns is None else tuple(f"{name}." for name in columns)
        for name in names:
            is_new = name.startswith(within) and name not in self._reported
            if is_new and len(self._reported) < _MAX_REPORTED_FIELDS:
                self._reported.add(name)
                log.warning(
                    "%s has a new field %r, which this stream leaves out; open a new stream to "
                    "read it",
                    self._of,
                    name,
                )

    def _missing(self, name: str, names: Sequence[str]) -> ColumnNotFound:
        for each in get_args(feed.Metadata):
            if name == column_name(each):
                return ColumnNotFound(f"the column {name!r} needs metadata=[{each!r}]; add that")
        return no_such_column(name, names, of=self._of)

    def _check_typed(self, names: list[str]) -> None:
        for name in self._choice.types:
            if names and name not in names:
                raise no_such_column(name, names, of=self._of)
