"""`headrace snapshot`."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated

import typer

from headrace.address import DEFAULT_ADDRESS
from headrace.admin import Admin
from headrace.cli.options import Broker, Json, Topic
from headrace.cli.output import print_json, print_table
from headrace.reports import SnapshotInfo

app = typer.Typer(
    help="List, make, pin and drop a topic's named snapshots.",
    add_completion=False,
    no_args_is_help=True,
)

Name = Annotated[str, typer.Argument(metavar="NAME", show_default=False)]


@app.command("list")
def list_snapshots(topic: Topic, broker: Broker = DEFAULT_ADDRESS, as_json: Json = False) -> None:
    """List a topic's snapshots."""
    snapshots = Admin(broker).list_snapshots(topic)
    if as_json:
        print_json([asdict(snapshot) for snapshot in snapshots])
    else:
        print_table(
            ["snapshot", "state", "last used", "records"], map(_row, snapshots), text_columns=3
        )


@app.command()
def create(topic: Topic, name: Name, broker: Broker = DEFAULT_ADDRESS) -> None:
    """Name the topic as it is now, unless the name exists."""
    records = _row(Admin(broker).create_snapshot(topic, name))[-1]
    print(f"{name} has {records:,} record(s) or block(s) of rows.")


@app.command()
def pin(topic: Topic, name: Name, broker: Broker = DEFAULT_ADDRESS) -> None:
    """Keep a snapshot, and its data, until it is unpinned or dropped."""
    Admin(broker).pin_snapshot(topic, name)
    print(f"Pinned {name}.")


@app.command()
def unpin(topic: Topic, name: Name, broker: Broker = DEFAULT_ADDRESS) -> None:
    """Let a snapshot expire once it goes unused."""
    Admin(broker).pin_snapshot(topic, name, pinned=False)
    print(f"Unpinned {name}.")


@app.command()
def drop(topic: Topic, name: Name, broker: Broker = DEFAULT_ADDRESS) -> None:
    """Forget a snapshot, and let retention have its data."""
    Admin(broker).drop_snapshot(topic, name)
    print(f"Dropped {name}.")


def _row(snapshot: SnapshotInfo) -> tuple[str, str, str, int]:
    state = "pinned" if snapshot.pinned else "expired" if snapshot.expired else "live"
    used = datetime.fromtimestamp(snapshot.used_ms / 1000).strftime("%Y-%m-%d %H:%M")
    return snapshot.name, state, used, sum(snapshot.end_offsets) - sum(snapshot.start_offsets)
