"""`headrace export`: writes a topic's rows to a file."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from headrace.admin import Admin
from headrace.cli.options import Broker, Json, RegistryUrl, Since, Topic, Until, parse_pairs
from headrace.cli.output import print_json, row_progress
from headrace.connection.address import DEFAULT_ADDRESS
from headrace.errors import DataError, SnapshotUnavailable
from headrace.files.csv_types import named_type
from headrace.files.outputs import open_output
from headrace.stream.choice import RowChoice
from headrace.stream.scan import scan

app = typer.Typer(add_completion=False)


@app.command()
def export(
    topic: Topic,
    file: Annotated[Path, typer.Argument(metavar="FILE", show_default=False)],
    broker: Broker = DEFAULT_ADDRESS,
    column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this column. May be repeated.")
    ] = None,
    snapshot: Annotated[str | None, typer.Option(metavar="NAME", help="Only its rows.")] = None,
    since: Since = None,
    until: Until = None,
    decode: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help="For one row per record: json, msgpack, avro, protobuf, text or bytes.",
        ),
    ] = None,
    registry: RegistryUrl = None,
    types: Annotated[
        list[str] | None,
        typer.Option(
            "--type", metavar="FIELD=TYPE", help="A decoded field's type. May be repeated."
        ),
    ] = None,
    metadata: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Add key, timestamp, partition, offset, topic or headers. May be repeated.",
        ),
    ] = None,
    on_error: Annotated[
        str, typer.Option(metavar="raise|skip", help="For a record that is no table, or no row.")
    ] = "raise",
    as_json: Json = False,
) -> None:
    """Write a topic's rows to a file, partition by partition.

    The name picks the format: .parquet, .csv, .jsonl (those two with .gz too), or .ninja for a
    mmap-ninja folder. The file appears, or is replaced, only once it is complete.
    """
    choice = RowChoice.of(
        columns=list(dict.fromkeys(column)) if column else None,
        decode=decode,
        types={k: named_type(k, v) for k, v in parse_pairs(types, flag="--type").items()},
        registry=registry,
        metadata=list(dict.fromkeys(metadata or ())),
        since=since,
        until=until,
        on_error=on_error,
    )
    if snapshot and snapshot not in [each.name for each in Admin(broker).list_snapshots(topic)]:
        raise SnapshotUnavailable(
            f"{topic!r} has no snapshot {snapshot!r}; see `headrace snapshot list {topic}`"
        )
    with scan(broker, topic, choice, snapshot=snapshot) as found:
        if not len(found.schema):
            raise DataError(
                f"topic {topic!r} is empty, so it has no columns; load a file into it first"
            )
        with (
            open_output(file, found.schema) as write,
            row_progress("Exporting", found.rows) as advance,
        ):
            for block in found.blocks:
                write(block)
                advance(block.num_rows)
    if skipped := found.source.skipped:
        print(f"note: skipped {found.source.describe_skipped()}", file=sys.stderr)
    if as_json:
        print_json(
            {"topic": topic, "rows": found.rows, "file": str(file)}
            | ({"skipped": skipped} if skipped else {})
        )
    else:
        print(f"Exported {found.rows:,} rows to {file}.")
