"""The last release's code, taken from Git, for child processes to run."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path
from unittest import mock

from headrace.records import _kernel

COMMIT = "40d85b8"


class Release:
    def __init__(self, folder):
        root = Path(__file__).parents[2]
        archive = ["git", "-C", root, "archive", COMMIT, "client", "broker", "pyproject.toml"]
        subprocess.run(["tar", "-xC", folder], input=subprocess.check_output(archive), check=True)
        self.paths = [str(folder / each) for each in ("client", "broker")]
        _copy_kernel(folder / "client/headrace/formats")
        _name_commands(folder)

    def in_children(self):
        """Return a context within which new brokers, commands and scripts are the release's."""
        # The working folder must not come first: an editable install keeps its entry points there.
        return mock.patch.dict(
            os.environ, PYTHONPATH=os.pathsep.join(self.paths), PYTHONSAFEPATH="1"
        )


def _copy_kernel(package):
    """If the C file has changed since, the release runs on the kernel's Python twin."""
    compiled = Path(_kernel.__file__)
    if compiled.with_name("_kernel.c").read_bytes() == (package / "_kernel.c").read_bytes():
        shutil.copy(compiled, package)


def _name_commands(folder):
    """The installed entry points name today's modules, so the release's must come before them."""
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    (info := folder / f"client/headrace-{project['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: headrace\nVersion: {project['version']}\n")
    commands = project["entry-points"]["headrace.commands"]
    lines = ["[headrace.commands]", *(f"{name} = {app}" for name, app in commands.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
