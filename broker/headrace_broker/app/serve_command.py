"""The `headrace serve` command: loads the settings, and runs a broker or the shard supervisor."""

import gc
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.cli.options import parse_pairs
from headrace_broker.logging_format import set_up_logging
from headrace_broker.settings import Settings, load_settings

app = typer.Typer(add_completion=False)


def _option(metavar: str, help: str, default: object) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=str(default))


@app.command()
def serve(
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", envvar="HEADRACE_CONFIG", help="A TOML file of settings."),
    ] = None,
    data_dir: Annotated[
        list[str] | None,
        _option("DIR", "Where data rests. Repeat it to use several disks.", Settings.data_dir),
    ] = None,
    hot_dir: Annotated[
        str | None, _option("DIR", "A DAX mount, or a folder that emulates one.", "/dev/shm")
    ] = None,
    hot_size: Annotated[
        str | None, _option("SIZE", "The hot tier's size, such as 512MiB.", "from what is free")
    ] = None,
    durability: Annotated[
        str | None, _option("hot|disk", "Where a write is when it is acknowledged.", "hot")
    ] = None,
    host: Annotated[str | None, _option("HOST", "The address to listen on.", Settings.host)] = None,
    port: Annotated[str | None, _option("N", "Kafka's port; 0 for any.", Settings.port)] = None,
    http_port: Annotated[
        str | None, _option("N", "The HTTP port; 0 for any.", Settings.http_port)
    ] = None,
    advertised_address: Annotated[
        str | None,
        _option("HOST[:PORT]", "Where Kafka clients are told to connect.", "where they came"),
    ] = None,
    shards: Annotated[
        str | None, _option("N", "How many broker processes share this host.", Settings.shards)
    ] = None,
    node_id: Annotated[
        str | None, _option("N", "This broker's number in its cluster.", Settings.node_id)
    ] = None,
    etcd: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Join the cluster in this etcd. May be repeated."),
    ] = None,
    recover: Annotated[
        bool,
        typer.Option(
            "--recover", help="Rebuild a restored or lost metadata store from the data folders."
        ),
    ] = False,
    others: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any other setting. May be repeated."),
    ] = None,
) -> None:
    """Run a broker.

    Settings come from flags, then HEADRACE_* variables, then the file.
    """
    named = {
        "data_dir": data_dir or None,
        "hot_dir": hot_dir,
        "hot_size": hot_size,
        "durability": durability,
        "host": host,
        "port": port,
        "http_port": http_port,
        "advertised_address": advertised_address,
        "shards": shards,
        "node_id": node_id,
        "etcd": etcd or None,
        "recover": "true" if recover else None,
    }
    flags = parse_pairs(others, flag="--set") | {k: v for k, v in named.items() if v is not None}
    settings = load_settings(flags, os.environ, config)
    if not settings.etcd:  # The shards that start here are the whole cluster.
        shard_ids = range(settings.node_id, settings.node_id + settings.shards)
        settings = replace(settings, recover_brokers=tuple(shard_ids))
    set_up_logging(settings)
    # kio imports hypothesis wherever that is installed, which would take a third of a start.
    sys.modules.setdefault("hypothesis", None)  # type: ignore[arg-type]
    gc.disable()  # Imports make many objects, and little garbage.
    from headrace_broker.app import broker  # Imported late, so that --help is fast.
    from headrace_broker.app.shards import check_count, supervise

    gc.freeze()
    gc.enable()
    check_count(settings)
    (supervise if settings.shards > 1 else broker.serve)(settings)
