"""`headrace load`: writes files to a topic as tables. The work is done in `headrace.files`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.options import Broker, Json, Topic, parse_pairs
from headrace.cli.output import print_json, row_progress
from headrace.connection.address import DEFAULT_ADDRESS
from headrace.connection.bootstrap import Bootstrap
from headrace.errors import InvalidArgument
from headrace.files.csv_dialect import CsvOptions
from headrace.files.inputs import open_inputs
from headrace.files.loading import Mode, TopicLoader
from headrace.names import check_topic_name
from headrace.records.table_record import MAX_RECORD_BYTES
from headrace.units import parse_size

app = typer.Typer(add_completion=False)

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
    resume: Annotated[
        bool, typer.Option("--resume", help="Write only the rows that an earlier load left out.")
    ] = False,
    append: Annotated[
        bool, typer.Option("--append", help="Write every row, despite an unfinished load.")
    ] = False,
    shuffle: Annotated[
        bool, typer.Option("--shuffle", help="Write the rows in a random order.")
    ] = False,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of an .xlsx workbook that has several.")
    ] = None,
    as_json: Json = False,
    orient: Annotated[
        str | None,
        typer.Option(metavar="columns|index", help="What a pandas JSON file's outer keys are."),
    ] = None,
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
    keep_totals: Annotated[
        bool,
        typer.Option("--keep-totals", help="Load a last row of sums.", rich_help_panel=_CSV),
    ] = False,
) -> None:
    """Write files to a topic, as tables.

    It reads CSV, TSV, JSON, JSON Lines, Parquet, Arrow, .xlsx, .npy and .npz, WebDataset tar files,
    Hive folders and folders of images by class, zipped or compressed too. Every file is checked to
    its end before anything is written. A topic that this creates keeps its data until deleted.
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
        keep_totals=keep_totals,
        sheet=sheet,
        orient=orient,
    )
    if resume and append:
        raise InvalidArgument("--resume and --append exclude each other; give one")
    mode: Mode = "resume" if resume else "append" if append else "new"
    block_bytes = min(parse_size(block_size), MAX_RECORD_BYTES)
    check_topic_name(topic)
    # Fail early if the broker is unreachable, since reading the files can take a long time.
    Bootstrap(broker).find_http()
    with open_inputs(files, options, list(dict.fromkeys(column or ()))) as inputs:
        with row_progress("Checking", None) as advance:
            inputs.survey(advance)
        inputs.check_block_size(block_bytes)
        loader = TopicLoader(
            inputs, broker, topic, mode=mode, block_bytes=block_bytes, shuffle=shuffle
        )
        _print_notes(inputs.notes)
        with row_progress("Loading", loader.missing_rows) as advance:
            loader.write(advance)
        _print_notes(loader.notes)
    if as_json:
        columns = {field.name: str(field.type) for field in inputs.schema}
        counts = {"rows": inputs.rows, "written_rows": loader.missing_rows}
        print_json({"topic": topic, **counts, "columns": columns})
    else:
        earlier = inputs.rows - loader.missing_rows
        rest = f", of which {earlier:,} were there already" if earlier else ""
        print(f"Loaded {inputs.rows:,} rows of {len(inputs.schema)} column(s) into {topic}{rest}.")


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
