"""Says how much of the broker's hot path this install has compiled. `setup.py` builds it."""

from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from typing import NamedTuple

_C_MODULES = ("headrace.records._kernel", "headrace_broker.tiers._file_io")
_BY_MYPYC = "headrace_broker.kafka.apis.produce"
"""One of the modules that mypyc compiles, which an install has all or none of."""


class HotPath(NamedTuple):
    found: str
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.found}; {self.fix}" if self.fix else self.found


def hot_path() -> HotPath:
    try:
        for name in _C_MODULES:
            import_module(name)
    except ImportError as error:
        return HotPath(
            f"plain Python, many times slower ({error})",
            "install a C compiler and Python's headers, and reinstall Headrace",
        )
    if not str(import_module(_BY_MYPYC).__file__).endswith(tuple(EXTENSION_SUFFIXES)):
        return HotPath(
            "C modules and plain Python, which is slower than when compiled",
            "install Headrace without pip's -e, and with -v to see any compiler's errors",
        )
    return HotPath("compiled")
