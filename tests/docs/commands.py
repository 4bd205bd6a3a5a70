"""The commands as they are installed."""

from functools import cache
from importlib.metadata import entry_points

import typer.main


@cache
def installed():
    """Return each command that does something, by its words: `("topic", "create")`."""

    def leaves(words, command):
        for name, below in getattr(command, "commands", {}).items():
            yield from leaves((*words, name), below)
        if not hasattr(command, "commands"):
            yield words, command

    return {
        words: command
        for entry in entry_points(group="headrace.commands")
        for words, command in leaves((entry.name,), typer.main.get_command(entry.load()))
    }
