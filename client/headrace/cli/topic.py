"""`headrace topic`: creates, lists, describes, alters and deletes topics."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

import typer

from headrace.admin import Admin
from headrace.cli.cluster import Wait, wait_for_moves
from headrace.cli.options import Broker, Json, Topic, parse_pairs
from headrace.cli.output import (
    format_contents,
    note_leaderless,
    print_json,
    print_table,
    printable,
    records_cell,
)
from headrace.connection.address import DEFAULT_ADDRESS
from headrace.connection.bootstrap import Bootstrap
from headrace.connection.registry import RegisteredSchema, Registry
from headrace.errors import Error, InvalidArgument
from headrace.reports import PartitionInfo, TopicInfo
from headrace.units import format_size

_SIZES = ("size", "hot", "on disk", "in objects")
_MAIN_SETTINGS = ("cleanup.policy", "durability", "retention.bytes", "retention.ms")
_NO_DELETION = "This deletes nothing now: retention takes only whole segments that are past it."

app = typer.Typer(
    help="Create, list, describe, alter and delete topics.",
    add_completion=False,
    no_args_is_help=True,
)

Config = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="A Kafka topic setting, such as retention.ms=2h."),
]
Factor = Annotated[
    int | None, typer.Option(metavar="N", help="How many brokers hold each partition.")
]


@app.command()
def create(
    name: Topic,
    partitions: Annotated[
        int | None, typer.Option(metavar="N", show_default="1", help="How many it has.")
    ] = None,
    replication_factor: Factor = None,
    config: Config = None,
    broker: Broker = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """Create a topic."""
    topic = Admin(broker).create_topic(
        name, partitions=partitions, replication_factor=replication_factor, config=_settings(config)
    )
    if as_json:
        print_json(asdict(topic))
    else:
        print(f"Created {name} with {len(topic.partitions)} partition(s).")


@app.command()
def alter(
    name: Topic,
    partitions: Annotated[int | None, typer.Option(metavar="N", help="More than it has.")] = None,
    replication_factor: Factor = None,
    config: Config = None,
    unset: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Put a setting back to its default.")
    ] = None,
    wait: Wait = True,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what the settings would delete.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before deleting.")] = False,
    broker: Broker = DEFAULT_ADDRESS,
) -> None:
    """Change a topic's settings or its replication factor, or add partitions.

    Before a change that deletes data, it says how much, and at a terminal it asks.
    """
    changes = {**dict.fromkeys(unset or ()), **_settings(config)}
    if partitions is None and replication_factor is None and not changes:
        raise InvalidArgument(
            "there is nothing to change; "
            "give --config, --unset, --partitions or --replication-factor"
        )
    admin = Admin(broker)
    warning = admin.preview_deletion(name, changes).warning if changes else None
    if dry_run:
        print(printable(warning or _NO_DELETION), "Nothing has changed.")
        return
    if warning:
        _confirm(warning, is_agreed=yes)
    topic = admin.alter_topic(
        name, partitions=partitions, replication_factor=replication_factor, config=changes
    )
    if replication_factor and wait and not _is_in_sync_on(topic, replication_factor):
        with Bootstrap(broker).web() as web:
            wait_for_moves(web, topic=name)
    print(f"Changed {name}.")


def _is_in_sync_on(topic: TopicInfo, factor: int) -> bool:
    return all(len(each.in_sync) == len(each.replicas) == factor for each in topic.partitions)


def _settings(pairs: list[str] | None) -> dict[str, str]:
    return parse_pairs(pairs, flag="--config")


def _confirm(warning: str, *, is_agreed: bool) -> None:
    """Say what will be deleted and, at a terminal, ask. A script is told and goes on."""
    print(f"warning: {printable(warning)}", file=sys.stderr)
    if not is_agreed and sys.stdin.isatty() and sys.stdout.isatty():
        print("Go on? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Error("nothing was changed; to agree in advance, give --yes")


@app.command("list")
def list_topics(broker: Broker = DEFAULT_ADDRESS, as_json: Json = False) -> None:
    """List the topics, with their records, bytes in each tier, and rows."""
    topics = Admin(broker).list_topics()
    _note_leaderless(topics)
    if as_json:
        print_json([asdict(topic) for topic in topics])
        return
    print_table(
        ["topic", "partitions", "records", *_SIZES, "rows"],
        [
            (
                t.name,
                len(t.partitions),
                records_cell(t.records, is_counted=t.is_counted),
                *_sizes(t),
                t.rows,
            )
            for t in topics
        ],
    )


@app.command()
def describe(
    name: Topic,
    every_setting: Annotated[
        bool, typer.Option("--all", help="Show every setting, as it does to a pipe.")
    ] = False,
    broker: Broker = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """Show a topic's rows, partitions, schema and settings."""
    topic, target = Admin(broker).describe_topic(name), Bootstrap(broker)
    _note_leaderless([topic])
    columns, subjects = _columns(target, topic), _subjects(target, name)
    if as_json:
        print_json(asdict(topic) | {"columns": columns, "subjects": subjects})
        return
    contents = format_contents(rows=topic.rows, records=topic.records, is_counted=topic.is_counted)
    print(f"{name} has {contents}, {format_size(topic.size_bytes)} in all.\n")
    print_table(
        ["partition", "leader", "replicas", "in sync", "start offset", "end offset", *_SIZES],
        [
            (p.index, *_brokers(p), p.start_offset, p.end_offset, *_sizes(p))
            for p in topic.partitions
        ],
    )
    _print_schema(columns, subjects)
    _print_settings(topic, is_complete=every_setting or not sys.stdout.isatty())


def _columns(target: Bootstrap, topic: TopicInfo) -> list[dict[str, Any]]:
    columns: list[dict[str, Any]] = []
    if topic.rows is not None:
        try:
            columns = json.loads(target.call("GET", "topics", topic.name, "schema"))["columns"]
        except Error as error:
            print(f"note: the schema is left out: {printable(str(error))}", file=sys.stderr)
    return columns


def _subjects(target: Bootstrap, topic: str) -> list[dict[str, Any]]:
    """Return the latest schemas that the registry has for a topic's keys and values."""
    registry, found = Registry(target), []
    for subject in (f"{topic}-key", f"{topic}-value"):
        with suppress(Error):  # There is none, or the user may not read it.
            each = registry.get(RegisteredSchema, "subjects", subject, "versions", "latest")
            about = {"subject": subject, "version": each.version, "type": each.schema_type}
            found.append(about | {"schema": each.schema})
    return found


def _print_schema(columns: list[dict[str, Any]], subjects: list[dict[str, Any]]) -> None:
    if columns:
        print()
        rows = [
            (printable(each["name"]), printable(each["type"]), "yes" if each["nullable"] else "no")
            for each in columns
        ]
        print_table(["column", "type", "nullable"], rows, text_columns=3)
    for each in subjects:
        print(f"\nSchema {each['subject']}, version {each['version']} ({each['type']}):")
        print("\n".join(map(printable, each["schema"].splitlines())))


def _print_settings(topic: TopicInfo, *, is_complete: bool) -> None:
    changed = [(key, topic.config[key], "changed") for key in topic.overrides]
    defaults = [
        (key, value, "")
        for key, value in topic.config.items()
        if key not in topic.overrides and (is_complete or key in _MAIN_SETTINGS)
    ]
    print()
    print_table(["setting", "value", ""], changed + defaults)
    if hidden := len(topic.config) - len(changed) - len(defaults):
        print(f"{hidden} more have their defaults; --all shows them.")


@app.command()
def delete(name: Topic, broker: Broker = DEFAULT_ADDRESS) -> None:
    """Delete a topic and all of its records."""
    Admin(broker).delete_topic(name)
    print(f"Deleted {name}.")


def _note_leaderless(topics: list[TopicInfo]) -> None:
    note_leaderless((t.name, p.index) for t in topics for p in t.partitions if p.leader is None)


def _brokers(of: PartitionInfo) -> list[str]:
    lists = ([] if of.leader is None else [of.leader], of.replicas, of.in_sync)
    return [",".join(map(str, each)) or "none" for each in lists]


def _sizes(of: TopicInfo | PartitionInfo) -> list[str]:
    return list(map(format_size, (of.size_bytes, of.hot_bytes, of.disk_bytes, of.object_bytes)))
