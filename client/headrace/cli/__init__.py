"""The `headrace` command's dispatcher, and the subcommands that the client package provides.

Start with `main.py`. Each subcommand is a module with a typer `app`, and the docstrings of its
commands are their `--help` text. `options.py` and `output.py` hold what the subcommands share.
"""
