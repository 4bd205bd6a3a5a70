"""Cached, reproducible training pipelines, which users run through `headrace flow`.

A *flow* is a TOML file that describes a graph of *steps*. A step is a command with declared code,
inputs and outputs, and its result is cached under a hash of what went into it. A *run* is one
execution of a flow.

- `definition/` parses a flow's file and expands it into a graph.
- `engine/` creates runs and schedules their steps. Read `engine/driver.py` first.
- `processors/` executes steps, locally or on Dask.
- `store/` keeps outputs, cached results and the records of runs.
- `cli/` and `web/` are the command line and the HTTP API.

The names exported here are for writing a processor, and are the public API. Submodules are not.
"""

from headrace_flow.processors.attempt import Attempt
from headrace_flow.processors.interface import Host, Outcome, Processor, Status, Task, this_host

__all__ = ["Attempt", "Host", "Outcome", "Processor", "Status", "Task", "this_host"]
