"""`headrace profile`: analyses the traces that `headrace.profiling` records."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.options import Json
from headrace.cli.output import print_json, print_table, printable
from headrace.errors import DataError, InvalidArgument
from headrace.profiling import trace_file
from headrace.profiling.diagnosis import diagnose, fit, stall_share
from headrace.profiling.html_report import render
from headrace.profiling.records import UNFINISHED
from headrace.profiling.table import HEADINGS, tabulate
from headrace.units import parse_rate

app = typer.Typer(add_completion=False)


@app.command(no_args_is_help=True)
def profile(
    traces: Annotated[
        list[Path],
        typer.Argument(metavar="TRACE...", help="One job's traces, or a folder of them."),
    ],
    as_json: Json = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a report with the timeline.")
    ] = None,
    link_rate: Annotated[
        str | None,
        typer.Option(metavar="RATE", help="A host's network, like 25Gbit/s. Else its card's rate."),
    ] = None,
    device_link_rate: Annotated[
        str | None, typer.Option(metavar="RATE", help="From a host to its GPUs, like 32GB/s.")
    ] = None,
) -> None:
    """Show where a job waited, and why. Record it with headrace.profile or HEADRACE_PROFILE."""
    network, device = (parse_rate(rate) if rate else None for rate in (link_rate, device_link_rate))
    ranks = trace_file.load(traces)
    if html and html.exists() and any(html.samefile(trace) for trace in traces):
        raise InvalidArgument(f"--html {html} would overwrite the trace; give another name")
    if not (ranks := [rank for rank in ranks if rank.totals.keys() - {UNFINISHED}]):
        raise DataError(
            "no transfer began and ended inside this profile; put the training loop in its block"
        )
    rows = tabulate(ranks, network_rate=network, device_rate=device)
    diagnosis, fits = diagnose(ranks), fit(ranks)
    if html:
        try:
            html.write_text(render(ranks, rows, diagnosis, fits), encoding="utf-8")
        except OSError as error:
            raise InvalidArgument(f"cannot write {html}: {error.strerror}") from error
    if not as_json:
        print_table(HEADINGS, [map(printable, row.cells()) for row in rows])
        print("", *map(printable, (diagnosis.summary, diagnosis.advice, fits.summary)), sep="\n")
        return
    print_json(
        {
            "transfers": list(map(asdict, rows)),
            "ranks": [
                {
                    "rank": rank.rank,
                    "host": rank.host,
                    "device": rank.gpu.name if rank.gpu else "CPU",
                    "elapsed_ms": rank.elapsed_ns / 1e6,
                    "stall_share": rank.stall_share(),
                }
                for rank in ranks
            ],
            "stall_share": stall_share(ranks),
            "diagnosis": asdict(diagnosis),
            "fit": asdict(fits),
        }
    )
