"""`headrace load`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from headrace.address import DEFAULT_ADDRESS
from headrace.admin import Admin
from headrace.cli.options import Broker, Json, Topic, parse_pairs
from headrace.cli.output import print_json, row_progress
from headrace.errors import DataError, Error
from headrace.files.csv_dialect import CsvOptions
from headrace.files.inputs import Inputs, open_inputs
from headrace.names import check_topic_name
from headrace.producer import Producer
from headrace.target import Target
from headrace.units import MIB, format_size, parse_size

app = typer.Typer(add_completion=False)

_BLOCK_OVERHEAD_BYTES = 4096
_CSV = "Text files (each is detected unless given)"


@app.command()
def load(
    topic: Topic,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", show_default=False)],
    broker: Broker = DEFAULT_ADDRESS,
    block_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The most that one record holds.")
    ] = "900KiB",
    column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this column. May be repeated.")
    ] = None,
    as_json: Json = False,
    delimiter: Annotated[
        str | None, typer.Option(metavar="CHAR", help="Or the word tab.", rich_help_panel=_CSV)
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar=".|,", help="The decimal mark.", rich_help_panel=_CSV)
    ] = None,
    date_format: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="Such as %d/%m/%Y.", rich_help_panel=_CSV),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as cp1252.", rich_help_panel=_CSV)
    ] = None,
    skip_rows: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Lines above the header.", rich_help_panel=_CSV),
    ] = None,
    header: Annotated[
        bool | None,
        typer.Option(help="Whether the first row names the columns.", rich_help_panel=_CSV),
    ] = None,
    null: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="What a missing value looks like.", rich_help_panel=_CSV),
    ] = None,
    types: Annotated[
        list[str] | None,
        typer.Option(
            "--type", metavar="COLUMN=TYPE", help="Such as zip=string.", rich_help_panel=_CSV
        ),
    ] = None,
    keep_empty_rows: Annotated[
        bool,
        typer.Option("--keep-empty-rows", help="Load them as nulls.", rich_help_panel=_CSV),
    ] = False,
) -> None:
    """Write files to a topic, as tables.

    It reads CSV, TSV, JSON Lines, Parquet, Arrow, .npy and .npz, WebDataset tar files, and folders
    of images by class, zipped or compressed too. Text is checked to its end before anything is
    written. A topic that this creates keeps its data until it is deleted.
    """
    options = CsvOptions(
        delimiter=delimiter,
        decimal=decimal,
        date_format=date_format,
        encoding=encoding,
        skip_rows=skip_rows,
        header=header,
        nulls=null,
        types=parse_pairs(types, flag="--type"),
        keep_empty_rows=keep_empty_rows,
    )
    block_bytes = parse_size(block_size)
    check_topic_name(topic)
    Target(broker).find_http()  # Before the files are read, which can take long.
    with open_inputs(files, options, list(dict.fromkeys(column or ()))) as inputs:
        with row_progress("Checking", None) as advance:
            inputs.survey(advance)
        for note in inputs.notes:
            print(f"note: {note}", file=sys.stderr)
        _write(inputs, broker, topic, block_bytes)
    if as_json:
        columns = {field.name: str(field.type) for field in inputs.schema}
        print_json({"topic": topic, "rows": inputs.rows, "columns": columns})
    else:
        print(f"Loaded {inputs.rows:,} rows of {len(inputs.schema)} column(s) into {topic}.")


def _write(inputs: Inputs, broker: str, topic: str, block_bytes: int) -> None:
    if inputs.largest_row_bytes > block_bytes - _BLOCK_OVERHEAD_BYTES > 0:
        enough = -(-(inputs.largest_row_bytes + _BLOCK_OVERHEAD_BYTES) // MIB)
        raise DataError(
            f"a row takes {format_size(inputs.largest_row_bytes)}, which is more than a block "
            f"holds; give --block-size {enough}MiB"
        )
    config = {"retention.ms": -1}
    if block_bytes > 1_000_000:
        config["max.message.bytes"] = block_bytes + 65_536
    Admin(broker).create_topic(topic, config=config, exist_ok=True)
    producer = Producer(broker)
    try:
        with producer, row_progress("Loading", inputs.rows) as advance:
            for table in inputs.tables():
                producer.send_table(topic, table, block_size=block_bytes)
                advance(table.num_rows)
    except (Error, KeyboardInterrupt, SystemExit) as error:
        failure = error if isinstance(error, Error) else Error("the load was interrupted")
        failure.add_note(_what_was_written(producer, inputs.rows))
        raise failure from None


def _what_was_written(producer: Producer, total_rows: int) -> str:
    def spans(rows: list[range]) -> str:
        return ", ".join(f"{span.start + 1:,}-{span.stop:,}" for span in rows)

    written, unknown = producer.acknowledged_rows, producer.unconfirmed_rows
    text = (
        f"rows {spans(written)} of {total_rows:,} were written"
        if written
        else "no rows were written"
    )
    return f"{text}, but rows {spans(unknown)} got no answer and may have been" if unknown else text
