"""What a broker takes from its host."""

import re
from pathlib import Path

import psutil


def private_mib(broker):
    """Its own memory, without the hot tier and mapped files."""
    status = Path(f"/proc/{broker.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1024


def descriptors(broker):
    return psutil.Process(broker.process.pid).num_fds()
