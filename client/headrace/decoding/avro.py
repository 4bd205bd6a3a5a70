"""Decodes Avro records into Arrow.

`scan.py` checks the records' bytes against the writer's schema, and sorts their values into one
vector for each place in it. `avro_resolution.py` then makes the reader's columns from the vectors.

The scan is our own because the fast libraries cannot be trusted with a producer's bytes.
pyruhvro 0.4 ignores trailing bytes, wraps an int that is too large, never returns from a huge array
of nulls, and panics on any `bytes` or `fixed`. polars-avro 0.13 reads only container files, so a
short record takes bytes from the next, and it never returns from a block with bytes left over.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from headrace.connection.feed import WriterSchema
from headrace.decoding.assembly import Conversion, struct_array
from headrace.decoding.avro_resolution import Resolver, choose, match_fields
from headrace.decoding.avro_schema import Field, Type, parse
from headrace.decoding.avro_values import Scan, Scanner
from headrace.decoding.versions import Mismatch, Plan, PlannedDecoder, fit, merge_columns


class AvroDecoder(PlannedDecoder):
    """A `SchemaDecoder` that reads each record with the newest version of its event type.

    An event type is a top-level record's full name, together with its aliases. Each branch of a
    top-level union of records is one. Any other schema is read as a record with one field, `value`.
    """

    def __init__(self, versions: Sequence[WriterSchema]) -> None:
        self._readers: list[_Reader] = []
        for version in reversed(versions):
            records = _event_records(parse(version)).values()
            # Look them all up first: two branches of one union are never versions of each other.
            for record, reader in [(each, self._reader_of(each)) for each in records]:
                if reader:
                    reader.add_older(record)
                else:
                    self._readers.append(_Reader(version.id, record, set(_names(record))))
        super().__init__(versions, self._make_plan)

    def _reader_of(self, record: Type) -> "_Reader | None":
        matches = (
            *(each for each in self._readers if each.record.name == record.name),
            *(each for each in self._readers if record.name in each.names),
            *(each for each in self._readers if each.record.name in record.aliases),
        )
        return matches[0] if matches else None

    def _make_plan(self, writer: WriterSchema) -> Plan:
        schema, resolver = parse(writer), Resolver()
        branches: dict[int, Conversion[Scan]] = {}
        for index, record in _event_records(schema).items():
            reader = self._reader_of(record) or _Reader(writer.id, record, set())
            try:
                branches[index] = resolver.record(record, reader.record, ())
            except Mismatch as error:
                raise error.between(writer.id, reader.schema_id) from None
        unknown, scanner = resolver.unknown, Scanner(schema)
        rows = _merge(writer.id, schema, branches, unknown) if _is_events(schema) else branches[0]
        return Plan(Conversion(rows.type, lambda bodies, n: rows(scanner.scan(bodies), n)), unknown)


@dataclass
class _Reader:
    """The newest version of an event type, followed by the fields that only older ones have."""

    schema_id: str
    record: Type
    names: set[str]

    def add_older(self, record: Type) -> None:
        kept = {field.name for field in match_fields(record, self.record).values()}
        retired = [
            field._replace(retired=True) for field in record.fields if field.name not in kept
        ]
        self.record = replace(self.record, fields=[*self.record.fields, *retired])
        self.names.update(_names(record))


def _names(record: Type) -> list[str]:
    return [record.name, *record.aliases]


def _is_events(schema: Type) -> bool:
    """Return whether a schema is a union of records, and perhaps of null."""
    return schema.kind == "union" and {each.kind for each in schema.members} - {"null"} == {
        "record"
    }


def _event_records(schema: Type) -> dict[int, Type]:
    """Return the records whose fields are columns, by their index in a top-level union."""
    if _is_events(schema):
        return {index: each for index, each in enumerate(schema.members) if each.kind == "record"}
    return {
        0: schema if schema.kind == "record" else Type("record", fields=[Field("value", schema)])
    }


def _merge(
    schema_id: str, union: Type, branches: dict[int, Conversion[Scan]], unknown: list[str]
) -> Conversion[Scan]:
    """Convert a union of records to rows with the columns of all. Adds to `unknown`."""
    kind, fitted = merge_columns([(schema_id, rows.type) for rows in branches.values()]), {}
    for index, rows in branches.items():
        fitted[index], left_out = fit(rows, kind)
        unknown += left_out

    def make(scan: Scan, length: int) -> pa.Array:
        # A row whose union is null has a null in every column, and is not itself null.
        return struct_array(kind, choose(kind, fitted, scan, scan.words(union)).flatten(), length)

    return Conversion(kind, make)
