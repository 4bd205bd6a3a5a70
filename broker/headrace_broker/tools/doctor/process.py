"""Checks of what a broker's process needs: the C extension, and a high enough open file limit."""

import resource
from importlib import import_module

from headrace_broker.app.host_resources import raise_file_limit
from headrace_broker.net.connection_quotas import ConnectionQuotas
from headrace_broker.settings import Settings
from headrace_broker.tools.doctor.findings import Check, CheckResult

_KERNEL, _FILES = Check("C module"), Check("open files")


def check_kernel() -> CheckResult:
    try:
        import_module("headrace.records._kernel")
    except ImportError as error:
        return _KERNEL.warn(
            f"records would be checked in Python, many times slower ({error})",
            "install a C compiler and Python's headers, and reinstall Headrace",
        )
    return _KERNEL.ok("loaded")


def check_file_limit(settings: Settings) -> CheckResult:
    raise_file_limit()  # Raise this process's limit, as a broker would at start-up.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    connections = ConnectionQuotas(settings).max_connections
    found = f"a limit of {files:,} allows {connections:,} connections"
    if connections < settings.max_connections:
        return _FILES.warn(
            f"{found}, and max_connections is {settings.max_connections:,}",
            "raise it with `ulimit -n`, systemd's LimitNOFILE or Docker's --ulimit nofile",
        )
    return _FILES.ok(found)
