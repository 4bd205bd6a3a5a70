import json
import os
import subprocess
import sys

from tests.support.commands import succeeds


def report(*arguments):
    return json.loads(succeeds("profile", *arguments, "--json"))


def rows_of(*arguments):
    return {row["name"]: row for row in report(*arguments)["transfers"]}


def run_ranks(ranks, script, *arguments, folder, env=None):
    """Run a script once per rank, with the variables that torchrun sets, and return the outputs."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    shared = {"WORLD_SIZE": str(ranks), "MEETING": (folder / "meeting").as_uri(), **(env or {})}
    (folder / "meeting").unlink(missing_ok=True)
    processes = [
        subprocess.Popen(
            command,
            env=os.environ | shared | {"RANK": str(rank), "OMP_NUM_THREADS": "1"},
            cwd=folder,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    try:
        outputs = [process.communicate(timeout=150)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert [process.returncode for process in processes] == [0] * ranks
    return outputs
