"""The entry point of `headrace`: imports only the chosen subcommand, and prints one-line errors.

Subcommands are entry points in the group `headrace.commands`, so other packages can add their own.
"""

import errno
import io
import os
import signal
import sys
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import NoReturn

from headrace.errors import Error, InvalidArgument, did_you_mean, one_line

_GROUP = "headrace.commands"
# The summaries are kept here so that `headrace --help` need not import every command.
_SUMMARIES = {
    "serve": "Run a broker.",
    "doctor": "Check that this host suits a broker, and say what to fix.",
    "demo": "Publish real flight data, and train a model from it.",
    "load": "Write files to a topic, as tables.",
    "export": "Write a table topic to a file.",
    "produce": "Send lines as records.",
    "consume": "Print a topic's records.",
    "topic": "Create, list, describe, alter and delete topics.",
    "group": "List consumer groups, show their lag, and reset them.",
    "schema": "List, show, register and delete Avro, Protobuf and JSON schemas.",
    "top": "Watch a broker in the terminal.",
    "snapshot": "List, make, pin and drop named snapshots.",
    "cluster": "Show a cluster's brokers, and rebalance or retire them.",
    "user": "Add users, set their passwords, and grant them rights.",
    "quota": "Limit what a user or a client may take of each broker.",
    "verify": "Find damage in a stopped broker's data, and repair it if asked.",
    "backup": "Save a running broker's topics, offsets and users in one file.",
    "restore": "Make a data folder from a backup.",
    "profile": "Show where a trainer waited, and why.",
    "share": "Run several trainers on each GPU.",
    "flow": "Retrain on fresh data, with a cache, sweeps and lineage.",
    "bench": "Measure Headrace beside its peers.",
}


def main() -> None:
    commands = {entry.name: entry for entry in entry_points(group=_GROUP)}
    name, *arguments = sys.argv[1:] or ["--help"]
    if sys.stdout is None:  # The process was started with stdout closed.
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not encode every name.
    # Turn SIGTERM into an exception, so that a command cleans up as it does after Ctrl-C.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        if name in ("--help", "-h"):
            print(_help(list(commands)))
        elif name == "--version":
            print(f"headrace {version('headrace')}")
        elif name in commands:
            app = commands[name].load()
            try:
                app(arguments, prog_name=f"headrace {name}", help_option_names=["--help", "-h"])
            finally:
                _flush()
        else:
            fix = did_you_mean(name, commands) or "see `headrace --help`"
            raise InvalidArgument(f"{name!r} is not a command; {fix}")
    except Error as error:
        _fail(error)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _fail(Error(f"cannot write {error.filename or 'its output'}: {error.strerror}"))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _flush() -> None:
    """Flush stdout here, where a failure can be reported in one line, rather than at exit."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def _help(names: list[str]) -> str:
    ordered = [name for name in _SUMMARIES | dict.fromkeys(sorted(names)) if name in names]
    return "\n".join(
        [
            "Usage: headrace COMMAND [ARGUMENTS]...\n",
            "A message broker that is Kafka to producers and a dataset to trainers.\n",
            *(f"  {name:<10}{_SUMMARIES.get(name, '')}" for name in ordered),
            "\nEach command has its own --help. `headrace --version` prints the version.",
        ]
    )


def _fail(error: Error) -> NoReturn:
    from headrace.cli.output import printable  # Imported late: --help need not load rich.

    line = printable(one_line(error))  # The message may quote a file's bytes.
    print(f"headrace: {line}", file=sys.stderr)
    sys.exit(2 if isinstance(error, InvalidArgument) else 1)
