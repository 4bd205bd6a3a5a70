"""`headrace backup` and `headrace restore`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.options import Broker, Json
from headrace.cli.output import print_json, printable
from headrace.connection.address import DEFAULT_ADDRESS
from headrace.errors import Error
from headrace.units import format_size
from headrace_broker.admin.backup.archive import BackupManifest
from headrace_broker.tiers.other_folders import layout_of
from headrace_broker.tools.backup.download import download
from headrace_broker.tools.backup.restore import restore_folder

backup_app = typer.Typer(add_completion=False)
restore_app = typer.Typer(add_completion=False)

File = Annotated[Path, typer.Argument(metavar="FILE", show_default=False)]


@backup_app.command()
def backup(file: File, broker: Broker = DEFAULT_ADDRESS, as_json: Json = False) -> None:
    """Save one moment of a running broker or cluster as a tar: records, offsets and metadata."""
    _report("Saved", download(broker, file), [file], as_json)


@restore_app.command()
def restore(
    file: File,
    data_dirs: Annotated[list[Path], typer.Argument(metavar="DATA_DIR...", show_default=False)],
    as_json: Json = False,
) -> None:
    """Make a new data folder from a backup, or one on each disk, for `headrace serve`."""
    data_dir = data_dirs[0]
    try:
        with file.open("rb") as stream:
            manifest = restore_folder(stream, layout_of(data_dirs), of=file)
    except OSError as error:
        raise Error(
            f"cannot restore {file} to {data_dir}: {error}; put that right, and run this again"
        ) from error
    _report("Restored", manifest, data_dirs, as_json)


def _report(verb: str, manifest: BackupManifest, paths: list[Path], as_json: bool) -> None:
    size_bytes = sum(manifest.files.values())
    if as_json:
        facts = {name: getattr(manifest, name) for name in ("cluster_id", "created_ms", "topics")}
        print_json({"path": str(paths[0].absolute()), **facts, "size_bytes": size_bytes})
    else:
        time = datetime.fromtimestamp(manifest.created_ms // 1000)
        topics = f"{manifest.topics:,} topic(s), counting internal ones"
        what = f"{topics}, {format_size(size_bytes)}, as of {time}"
        print(printable(f"{verb} {what}, to {', '.join(map(str, paths))}."))
