"""Checks of what a broker's process needs: compiled code, cores, and enough open files."""

import resource

from headrace.cgroups import usable_cores
from headrace_broker.app.compiled import hot_path
from headrace_broker.app.host_resources import raise_file_limit
from headrace_broker.net.connection_quotas import ConnectionQuotas
from headrace_broker.settings import Settings
from headrace_broker.tools.doctor.findings import Check, CheckResult

_HOT_PATH, _CORES, _FILES = Check("C module"), Check("cores"), Check("open files")
_CORES_PER_SHARD = 4
"""A busy broker keeps one core for its event loop, and about three for sends, decompression, the
disk and the network stack."""


def check_hot_path() -> CheckResult:
    found, fix = hot_path()
    return _HOT_PATH.warn(found, fix) if fix else _HOT_PATH.ok(found)


def check_cores(settings: Settings) -> CheckResult:
    """Say when shards would help. Too few is no warning, since a light load needs only one."""
    cores = usable_cores()
    found, suited = f"{cores:g} for {settings.shards} shard(s)", int(cores // _CORES_PER_SHARD)
    if settings.shards > max(cores, 1):
        return _CORES.warn(found, "give the broker more cores, or a new data folder fewer --shards")
    if settings.shards < suited:
        found += (
            "; each shard serves requests on one core, so if many partitions or small batches keep "
            f"that core busy, use --shards {suited}"
        )
    return _CORES.ok(found)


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
