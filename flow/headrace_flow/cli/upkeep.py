"""The commands that maintain a store: pins, quotas, operations, collection and migration."""

from typing import Annotated

import msgspec
import typer

from headrace.cli.options import Json
from headrace.cli.output import print_json, print_table, printable
from headrace.errors import InvalidArgument
from headrace.units import format_size, parse_duration_ms, parse_size
from headrace_flow.cli.options import DEFAULT_STORE, FlowFile, RunId, StoreDir
from headrace_flow.cli.output import say
from headrace_flow.definition.files import read_operations
from headrace_flow.definition.model import check_name
from headrace_flow.engine import pins
from headrace_flow.engine.notation import amount
from headrace_flow.store import migration
from headrace_flow.store.backends import Location
from headrace_flow.store.store import Store

app = typer.Typer()
projects = typer.Typer(help="List projects, and set their quotas and TTLs.", no_args_is_help=True)
operations = typer.Typer(help="Publish and list shared operations.", no_args_is_help=True)
stores = typer.Typer(help="Show, collect and move a store's contents.", no_args_is_help=True)

_DAY_MS = 86_400_000
_MAX_WHOLE = 2**62


@app.command()
def pin(id: RunId, folder: StoreDir = DEFAULT_STORE) -> None:
    """Keep a run's code, files, outputs and rows until it is unpinned."""
    with Store(folder) as store:
        pins.pin(store, id)
    print(f"Pinned run {id}.")


@app.command()
def unpin(id: RunId, folder: StoreDir = DEFAULT_STORE) -> None:
    """Let a run expire."""
    with Store(folder) as store:
        pins.unpin(store, id)
    print(f"Unpinned run {id}.")


@app.command()
def delete(id: RunId, folder: StoreDir = DEFAULT_STORE) -> None:
    """Forget a run, its record included."""
    with Store(folder) as store:
        store.runs.delete(id)
    print(f"Deleted run {id}. The next collection frees what no other run uses.")


@projects.command("list")
def list_projects(folder: StoreDir = DEFAULT_STORE, as_json: Json = False) -> None:
    """List projects, with what they keep."""
    with Store(folder) as store:
        found = store.projects.all()
    if as_json:
        print_json(msgspec.to_builtins(found))
        return
    rows = [
        (
            each.name,
            format_size(each.size_bytes),
            None if each.quota_bytes is None else format_size(each.quota_bytes),
            f"{each.ttl_ms / _DAY_MS:g}d",
        )
        for each in found
    ]
    print_table(["project", "keeps", "quota", "ttl"], rows)


@projects.command("set")
def set_project(
    name: Annotated[str, typer.Argument(metavar="NAME", show_default=False)],
    quota: Annotated[
        str | None, typer.Option(metavar="SIZE|off", help="The most that its runs may keep.")
    ] = None,
    ttl: Annotated[str | None, typer.Option(metavar="TIME", help="From a run's end.")] = None,
    folder: StoreDir = DEFAULT_STORE,
) -> None:
    """Bound what a project keeps."""
    check_name(name, "a project", dots=True)
    if quota is None and ttl is None:
        raise InvalidArgument("give --quota, --ttl or both")
    with Store(folder, create=True) as store, store.index.transaction():
        if quota is not None:
            quota_bytes = None if quota == "off" else min(parse_size(quota), _MAX_WHOLE)
            store.projects.set_quota(name, quota_bytes)
        if ttl is not None:
            store.projects.set_ttl(name, min(max(parse_duration_ms(ttl), 1), _MAX_WHOLE))


@operations.command()
def publish(file: FlowFile, folder: StoreDir = DEFAULT_STORE) -> None:
    """Put a file's operations in the store, with their code, for any flow to use."""
    with Store(folder, create=True) as store:
        found = read_operations(file, scanner := store.blobs.scanner())
        store.operations.publish(found, scanner)
    print(f"Published {', '.join(map(str, found))}.")


@operations.command("list")
def list_operations(folder: StoreDir = DEFAULT_STORE, as_json: Json = False) -> None:
    """List the published operations."""
    with Store(folder) as store:
        found = {
            str(each): {
                "in": list(each.step.inputs),
                "out": each.step.outputs,
                "param": each.step.params,
            }
            for each in store.operations.all()
        }
    if as_json:
        print_json(found)
    else:
        rows = [(name, *map(", ".join, parts.values())) for name, parts in found.items()]
        print_table(["operation", "in", "out", "param"], rows, text_columns=4)


@stores.command()
def status(folder: StoreDir = DEFAULT_STORE, as_json: Json = False) -> None:
    """Show where the contents are."""
    with Store(folder) as store:
        current, holdings = store.blobs.location.url, store.blobs.holdings()
    if as_json:
        places = {url: {"files": n, "size_bytes": size} for url, (n, size) in holdings.items()}
        print_json({"location": current, "locations": places})
        return
    rows = [
        (printable(url), "yes" * (url == current), files, format_size(size_bytes))
        for url, (files, size_bytes) in holdings.items()
    ]
    print_table(["back end", "takes new files", "files", "size"], rows, text_columns=2)


@stores.command()
def gc(
    only_copy: Annotated[
        bool,
        typer.Option(
            "--only-copy",
            help="Every other copy of the store's folder is gone: delete what was kept for them.",
        ),
    ] = False,
    folder: StoreDir = DEFAULT_STORE,
    as_json: Json = False,
) -> None:
    """Delete what has expired, and what crashes have left. Runs also do this, hourly."""
    with Store(folder) as store:
        if only_copy:
            store.blobs.ownership.reclaim()
        collected = store.collect()
        borrowed = store.blobs.ownership.borrowed_urls()
    for url in borrowed:
        say(
            f"headrace: nothing is deleted from {url}, which is shared with another copy of this "
            "store; if every other copy is gone, add --only-copy"
        )
    if as_json:
        print_json(msgspec.to_builtins(collected))
    else:
        print(f"Deleted {amount(collected.files, 'file')}, {format_size(collected.size_bytes)}.")


@stores.command()
def migrate(
    to: Annotated[str, typer.Argument(metavar="DIR | s3://BUCKET/PREFIX", show_default=False)],
    endpoint: Annotated[str | None, typer.Option(metavar="URL", help="If it is not AWS.")] = None,
    region: Annotated[str | None, typer.Option(metavar="NAME", help="The bucket's region.")] = None,
    host_credentials: Annotated[
        bool, typer.Option("--host-credentials", help="With no keys, ask the host for a role.")
    ] = False,
    folder: StoreDir = DEFAULT_STORE,
    as_json: Json = False,
) -> None:
    """Move the contents to another back end, while runs go on. The index stays in --store."""
    with Store(folder, create=True) as store:
        location = Location(to, endpoint, region, host_credentials)
        moved = migration.migrate(store.index, store.blobs, location)
    for cause in moved.damaged:
        say(f"headrace: {cause}; it is forgotten, so that runs make it again")
    if as_json:
        print_json(msgspec.to_builtins(moved))
    else:
        size = format_size(moved.size_bytes)
        print(printable(f"Moved {amount(moved.files, 'file')}, {size}, to {moved.location}."))
