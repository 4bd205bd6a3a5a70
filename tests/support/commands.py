import sys
import time

from tests.support import forks


def headrace_command(*arguments, **options):
    command = [sys.executable, "-m", "headrace", *map(str, arguments)]
    return forks.run(command, **{"timeout": 120} | options)


def succeeds(*arguments, **options):
    result = headrace_command(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def fails(*arguments, **options):
    """Return the command's message, having checked that it is one line and nothing else."""
    result = headrace_command(*arguments, **options)
    assert result.returncode > 0
    assert result.stdout == ""
    [line] = result.stderr.splitlines()
    assert line.startswith("headrace: ")
    return line


def eventually(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result
