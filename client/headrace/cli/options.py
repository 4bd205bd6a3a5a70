"""Command-line options that several subcommands share."""

from collections.abc import Iterable
from typing import Annotated

import typer

from headrace.errors import InvalidArgument

Broker = Annotated[
    str,
    typer.Option(
        "--broker",
        metavar="HOST:PORT",
        envvar="HEADRACE_BROKER",
        help="The broker's Kafka address.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
RegistryUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Another schema registry than the broker's own."),
]
Since = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only records from this time on, such as 2026-01-31 or 7d."),
]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="Only records before this time.")]
Topic = Annotated[str, typer.Argument(metavar="TOPIC", show_default=False)]


def parse_pairs(pairs: Iterable[str] | None, *, flag: str) -> dict[str, str]:
    parsed = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise InvalidArgument(f"{flag} {pair!r} has no value; write it as {flag} KEY=VALUE")
        parsed[key] = value
    return parsed
