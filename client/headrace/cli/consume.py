"""`headrace consume`: prints a topic's records, like `kafka-console-consumer`."""

import base64
import json
import os
import sys
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Annotated, Any

import typer

from headrace.admin import Admin
from headrace.cli.options import Broker, Json, RegistryUrl, Topic
from headrace.cli.output import printable
from headrace.connection.address import DEFAULT_ADDRESS
from headrace.connection.bootstrap import Bootstrap
from headrace.connection.feed import WriterId, WriterSchema
from headrace.connection.registry import Registry
from headrace.consumer import Consumer, Record
from headrace.decoding.framing import ID_BYTES, SCHEMA_ID_HEADER, split_framing
from headrace.errors import DataError, InvalidArgument, TopicNotFound
from headrace.records import table_record
from headrace.units import format_size

app = typer.Typer(add_completion=False)

_BROKEN_PIPE = 141


@app.command(no_args_is_help=True)
def consume(
    topic: Topic,
    group: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Go on from this group's offsets, and commit."),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Wait for more at the end.")
    ] = False,
    latest: Annotated[bool, typer.Option("--latest", help="Start at the end, and follow.")] = False,
    count: Annotated[
        int | None, typer.Option("--count", "-n", min=0, help="Stop after so many.")
    ] = None,
    keys: Annotated[bool, typer.Option("--keys", help="Print each key and a tab first.")] = False,
    msgpack: Annotated[
        bool, typer.Option("--msgpack", help="Show msgpack values as JSON.")
    ] = False,
    decode: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="Show avro, protobuf, json or msgpack values as JSON."),
    ] = None,
    registry: RegistryUrl = None,
    broker: Broker = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """Print a topic's committed records, one per line. For tables, see `headrace export`."""
    if decode not in (None, "avro", "protobuf", "json", "msgpack"):
        raise InvalidArgument(f"--decode is {decode!r}; use avro, protobuf, json or msgpack")
    decode = "msgpack" if msgpack else decode
    out, on_terminal = sys.stdout.buffer, sys.stdout.isatty()
    try:
        with Consumer(
            broker,
            topic,
            group=group,
            start="latest" if latest else "earliest",
            decode="msgpack" if decode == "msgpack" else None,
            follow=follow or latest,
        ) as consumer:
            records = _noting_tables(islice(consumer, count))
            if decode and decode != "msgpack":
                records = _decoded(records, decode, Registry.of(Bootstrap(broker), registry))
            lines = (_line(record, keys, bool(decode), on_terminal) for record in records)
            for part in _json_array(records) if as_json else lines:
                out.write(part)
                # Flush each record, so that it is written before its offset can be committed, and
                # appears at once when following.
                if group or follow or latest:
                    out.flush()
            out.flush()
    except BrokenPipeError:
        # Redirect to /dev/null, or the flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())
        sys.exit(_BROKEN_PIPE)
    except TopicNotFound:
        Admin(broker).describe_topic(topic)  # Raises an error that suggests a similar name.
        raise


def _is_table(record: Record) -> bool:
    return any(name == table_record.HEADER for name, _ in record.headers)


def _noting_tables(records: Iterator[Record]) -> Iterator[Record]:
    """Pass records through, printing a note at the first one that is an Arrow table."""
    for record in records:
        if is_table := _is_table(record):
            fix = f"`headrace export {record.topic} rows.csv` writes their rows"
            print(f"note: these records are Arrow tables; {fix}", file=sys.stderr)
        yield record
        if is_table:
            break
    yield from records


def _decoded(records: Iterator[Record], format: str, registry: Registry) -> Iterator[Record]:
    """Replace each value with its Python values. Raises `DataError`."""
    from headrace.decoding.single import decode_one  # Only this needs pyarrow.

    @cache
    def writer_of(id: WriterId, subject: str) -> WriterSchema:
        if (found := registry.schema_type(id.id, subject=subject).lower()) != format:
            raise ValueError(f"its schema is {found}; use --decode {found}")
        return registry.writer(id.id, id.message_indexes, subject=subject)

    def decode(value: bytes, header: bytes | None, topic: str) -> Any:
        if format == "json" and (not value or value[0] not in ID_BYTES):
            return decode_one(format, None, value)
        id, body = split_framing(value, header, format)
        return decode_one(
            format, None if format == "json" else writer_of(id, f"{topic}-value"), body
        )

    for record in records:
        header = dict(record.headers).get(SCHEMA_ID_HEADER.decode())
        try:
            value = None if record.value is None else decode(record.value, header, record.topic)
        except ValueError as error:
            place = f"partition {record.partition}, offset {record.offset}"
            raise DataError(f"the record at {place} cannot be read as {format}: {error}") from None
        yield record._replace(value=value)


def _line(record: Record, keys: bool, decoded: bool, on_terminal: bool) -> bytes:
    value = _dumps(record.value) if decoded else record.value or b""
    if on_terminal and _is_table(record):
        value = f"(a table of {format_size(len(value))})".encode()
    fields = [record.key or b"", value] if keys else [value]
    if on_terminal:
        fields = [printable(field.decode(errors="backslashreplace")).encode() for field in fields]
    return b"\t".join(fields) + b"\n"


def _json_array(records: Iterator[Record]) -> Iterator[bytes]:
    yield b"["
    try:
        for number, record in enumerate(records):
            yield b",\n"[not number :] + _dumps(record._asdict())
    except (KeyboardInterrupt, SystemExit):  # Following ends this way, so close the array.
        yield b"\n]\n"
        raise
    yield b"\n]\n"


def _dumps(value: object) -> bytes:
    return json.dumps(_plain(value)).encode()


def _plain(value: Any) -> Any:
    """Make a value JSON-safe. Bytes become text if they are UTF-8, else `{"base64": ...}`."""
    match value:
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return {"base64": base64.b64encode(value).decode()}
        case dict():
            return {str(_plain(key)): _plain(each) for key, each in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
        case float():
            return value if abs(value) < float("inf") else None
    return value if value is None or isinstance(value, str | int) else str(value)
