"""Automatic sizes follow the tightest limit on this process's cgroup or on any ancestor."""

import pytest

from headrace import cgroups
from headrace.units import MIB
from headrace_broker.tiers.sizing import available_memory_bytes, choose_size
from headrace_flow import this_host

LIMIT = str(64 * MIB)
V1_UNLIMITED = "9223372036854771712"
SERVICE = "system.slice/headrace.service"
V2 = ["/ {} rw shared:9 - cgroup2 cgroup2 rw"]
V1 = [
    "ROOT {}/memory rw - cgroup cgroup rw,memory",
    "ROOT {}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct",
    "/ {}/unified rw - cgroup2 cgroup2 rw",
]
HOSTS = {
    "v2, on the service": (
        f"0::/{SERVICE}",
        V2,
        {
            f"{SERVICE}/memory.max": LIMIT,
            f"{SERVICE}/cpu.max": "50000 100000",
            "system.slice/memory.max": "max",
            "system.slice/cpu.max": "max 100000",
            "user.slice/memory.max": "1",
        },
    ),
    "v2, tighter on the slice": (
        f"0::/{SERVICE}",
        V2,
        {
            f"{SERVICE}/memory.max": str(128 * MIB),
            "system.slice/memory.high": LIMIT,
            "system.slice/cpu.max": "50000 100000",
        },
    ),
    "v2, in a container": ("0::/", V2, {"memory.max": LIMIT, "cpu.max": "50000 100000"}),
    "v1, on the slice": (
        f"4:memory:/{SERVICE}\n2:cpu,cpuacct:/{SERVICE}\n1:name=systemd:/other\n0::/",
        [line.replace("ROOT", "/") for line in V1],
        {
            f"memory/{SERVICE}/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/system.slice/memory.limit_in_bytes": LIMIT,
            "cpu,cpuacct/cpu.cfs_quota_us": "-1",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "cpu,cpuacct/system.slice/cpu.cfs_quota_us": "50000",
            "cpu,cpuacct/system.slice/cpu.cfs_period_us": "100000",
        },
    ),
    "v1, in a container that cannot see its pod": (
        "4:memory:/pod\\x2d1/app\n2:cpu,cpuacct:/pod\\x2d1/app",
        [line.replace("ROOT", "/pod\\134x2d1/app") for line in V1],
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": f"cache 1\nhierarchical_memory_limit {LIMIT}\nrss 1",
            "cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ),
}


@pytest.mark.parametrize("host", HOSTS)
def test_the_hot_tier_and_a_flows_host_are_sized_within_the_limit(host, tmp_path, monkeypatch):
    membership, mounts, files = HOSTS[host]
    mount_point = str(tmp_path / "sys fs").replace(" ", "\\040")
    mountinfo = "\n".join(f"36 27 0:32 {line.format(mount_point)}" for line in mounts)
    files = {f"sys fs/{name}": text for name, text in files.items()}
    for name, text in (files | {"cgroup": membership, "mountinfo": mountinfo}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    assert available_memory_bytes() == this_host(gpus=False).memory_bytes == 64 * MIB
    assert choose_size(tmp_path, None, dax=False) == 16 * MIB
    assert this_host(gpus=False).cpus == 0.5


def test_a_host_without_cgroups_has_no_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    assert (cgroups.cap_memory(2**40), cgroups.cap_cpus(64)) == (2**40, 64)
