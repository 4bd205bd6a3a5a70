"""Builds the C modules, and compiles the broker's hot Python modules with mypyc.

Everything here only adds speed. Whatever fails to build is left out, and its plain Python runs
instead. An editable install is never given mypyc's output, which would hide later edits.
"""

import os
import sys
import sysconfig
from pathlib import Path

from mypyc.build import mypycify
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

C_MODULES = {
    "headrace.decoding._scan": "client/headrace/decoding/_scan.c",
    "headrace.records._kernel": "client/headrace/records/_kernel.c",
    "headrace.stream._gather": "client/headrace/stream/_gather.c",
    "headrace_broker.tiers._file_io": "broker/headrace_broker/tiers/_file_io.c",
}
HOT_MODULES = {
    "client/headrace/records": ["varint"],
    "broker/headrace_broker": ["meters"],
    "broker/headrace_broker/kafka": [
        *("bounds", "connection", "fetch_parser", "fetch_session", "inbox", "outbox"),
        *("produce_parser", "replies", "apis/fetch", "apis/produce"),
    ],
    "broker/headrace_broker/log": ["index", "partition", "producers", "segment", "validation"],
    "broker/headrace_broker/tiers": [
        *("backlog", "channel", "pool", "slab", "slices", "throttle"),
    ],
}
"""By folder, the modules that run for every batch or partition of a request."""


class BuildWhatCompiles(build_ext):
    """A `build_ext` that adds mypyc's modules: all of them, or none."""

    def run(self) -> None:
        super().run()
        if self.editable_mode or self.inplace:
            return
        self.remove_compiled()
        if not all(Path(self.get_ext_fullpath(name)).exists() for name in C_MODULES):
            return  # There is no working compiler.
        try:
            self.distribution.ext_modules = hot_extensions()
            command = build_ext(self.distribution)
            command.ensure_finalized()
            command.run()
        except (SystemExit, BaseError, CCompilerError) as error:
            print(f"warning: Headrace's hot path stays plain Python: {error}", file=sys.stderr)
            self.remove_compiled()

    def remove_compiled(self) -> None:
        """Remove mypyc's modules from the build folder, where they would hide newer source."""
        for path in Path(self.build_lib).rglob(f"*{sysconfig.get_config_var('EXT_SUFFIX')}"):
            path.unlink()


def hot_extensions() -> list[Extension]:
    paths = [f"{folder}/{name}.py" for folder, names in HOT_MODULES.items() for name in names]
    # A build has none of the dependencies, so the strict settings in pyproject.toml do not apply.
    flags = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    flags += ["--no-site-packages", "--cache-dir=build/mypy"]
    level = os.environ.get("MYPYC_OPT_LEVEL", "2")
    return mypycify([*flags, *paths], opt_level=level, debug_level="0", group_name="headrace_hot")


setup(
    ext_modules=[
        Extension(name, [source], py_limited_api=True, optional=True)
        for name, source in C_MODULES.items()
    ],
    cmdclass={"build_ext": BuildWhatCompiles},
)
