"""`headrace export`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from headrace.address import DEFAULT_ADDRESS
from headrace.cli.options import Broker, Json, Topic
from headrace.cli.output import print_json, row_progress
from headrace.errors import DataError
from headrace.files.outputs import open_output
from headrace.stream.prefetch import Prefetch
from headrace.stream.source import Source

app = typer.Typer(add_completion=False)


@app.command()
def export(
    topic: Topic,
    file: Annotated[Path, typer.Argument(metavar="FILE", show_default=False)],
    broker: Broker = DEFAULT_ADDRESS,
    column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this column. May be repeated.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a table topic to a .parquet, .csv or .csv.gz file, partition by partition.

    The file appears, or is replaced, only once it is complete.
    """
    source = Source(broker, topic, columns=list(dict.fromkeys(column or ())), transport="auto")
    if not len(source.schema):
        raise DataError(
            f"topic {topic!r} is empty, so it has no columns; load a file into it first"
        )
    with (
        open_output(file, source.schema) as write,
        row_progress("Exporting", source.rows) as advance,
        closing(Prefetch(source.blocks(), depth=8)) as blocks,
    ):
        for block in blocks:
            write(block)
            advance(block.num_rows)
    if as_json:
        print_json({"topic": topic, "rows": source.rows, "file": str(file)})
    else:
        print(f"Exported {source.rows:,} rows to {file}.")
