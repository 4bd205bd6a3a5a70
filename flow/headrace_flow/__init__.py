"""Cached, reproducible training pipelines. They are used through `headrace flow`.

The names exported here are for writing a processor, and are the public API. Submodules are not.
"""

from headrace_flow.processors.attempt import Attempt
from headrace_flow.processors.interface import Host, Outcome, Processor, Status, Task, this_host

__all__ = ["Attempt", "Host", "Outcome", "Processor", "Status", "Task", "this_host"]
