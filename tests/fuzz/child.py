"""A target's cases run in a child process, since what they find may end it.

A target is a module whose `case(rng)` makes one input, checks what comes of it, and names that
outcome. `python -m tests.fuzz.child TARGET FIRST END` runs the cases of some seeds again.
"""

import faulthandler
import importlib
import os
import random
import re
import resource
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

from headrace.units import GIB, KIB

MAX_RESIDENT_BYTES = GIB
_MAX_DATA_BYTES = 6 * GIB
"""Of address space, so that a runaway case fails before the machine does."""
_HANG_S = 60


def fuzz(target, cases, **environment):
    """Return how often each outcome came."""
    command = ["-m", "tests.fuzz.child", target]
    child = subprocess.run(
        [sys.executable, *command, "0", str(cases)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    outcomes = child.stdout.splitlines()
    again = f"python {' '.join(command)} {len(outcomes)} {len(outcomes) + 1}"
    assert child.returncode == 0, f"`{again}` gives {child.returncode}:\n{child.stderr[-5000:]}"
    return Counter(outcomes)


def _peak_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * KIB


def _main(target, first, end):
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    if "ASAN_OPTIONS" not in os.environ:  # Its shadow memory takes terabytes of address space.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_DATA_BYTES, _MAX_DATA_BYTES))
    case = importlib.import_module(f"tests.fuzz.targets.{target}").case
    for seed in range(int(first), int(end)):
        signal.alarm(_HANG_S)
        outcome = case(random.Random(seed))
        assert _peak_bytes() < MAX_RESIDENT_BYTES, "a huge allocation"
        print(outcome, flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
