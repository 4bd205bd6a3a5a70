"""`headrace export`: writes a topic's rows to a file."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from headrace.admin import Admin
from headrace.cli.options import Broker, Json, Topic
from headrace.cli.output import print_json, row_progress
from headrace.connection.address import DEFAULT_ADDRESS
from headrace.errors import DataError, SnapshotUnavailable
from headrace.files.outputs import open_output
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
    decode: Annotated[
        str | None, typer.Option(metavar="json|msgpack", help="For one row per record.")
    ] = None,
    on_error: Annotated[
        str, typer.Option(metavar="raise|skip", help="For a record that is no table, or no row.")
    ] = "raise",
    as_json: Json = False,
) -> None:
    """Write a table topic to a file, partition by partition.

    The name picks the format: .parquet, .csv, .jsonl (those two with .gz too), or .ninja for a
    mmap-ninja folder. The file appears, or is replaced, only once it is complete.
    """
    columns = list(dict.fromkeys(column)) if column else None
    if snapshot and snapshot not in [each.name for each in Admin(broker).list_snapshots(topic)]:
        raise SnapshotUnavailable(
            f"{topic!r} has no snapshot {snapshot!r}; see `headrace snapshot list {topic}`"
        )
    with scan(
        broker, topic, columns=columns, snapshot=snapshot, decode=decode, on_error=on_error
    ) as source:
        if not len(source.schema):
            raise DataError(
                f"topic {topic!r} is empty, so it has no columns; load a file into it first"
            )
        with (
            open_output(file, source.schema) as write,
            row_progress("Exporting", source.rows) as advance,
        ):
            for block in source.blocks:
                write(block)
                advance(block.num_rows)
    if source.skipped:
        print(f"note: skipped {source.skipped:,} record(s)", file=sys.stderr)
    if as_json:
        print_json({"topic": topic, "rows": source.rows, "file": str(file)})
    else:
        print(f"Exported {source.rows:,} rows to {file}.")
