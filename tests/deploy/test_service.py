"""The systemd unit: checked by systemd's own tool, and held to what a broker does under strace."""

import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import headrace
from headrace.embedding.serving import wait_until_ready
from headrace_bench.harness.process import ServerProcess
from headrace_broker.settings import load_settings
from tests.deploy.containers import ROOT
from tests.support.kubernetes import require

UNIT_TEXT = (ROOT / "deploy/systemd/headrace.service").read_text()
UNIT = dict(re.findall(r"^(\w+)=(.*)", UNIT_TEXT, re.MULTILINE))
CONFIG = ROOT / "deploy/systemd/headrace.toml"
STATE, RUNTIME = f"/var/lib/{UNIT['StateDirectory']}", f"/run/{UNIT['RuntimeDirectory']}"


def analyze(*arguments):
    require("systemd-analyze")
    command = ["systemd-analyze", "--no-pager", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def allowed_calls(group):
    listing = analyze("syscall-filter").stdout
    groups = dict(re.findall(r"^(@\S+)\n((?: .*\n)+)", listing, re.MULTILINE))

    def expand(name):
        members = re.findall(r"^ +([@\w-]+)$", groups[name], re.MULTILINE) if "@" in name else []
        return {name}.union(*map(expand, members))

    return expand(group)


def test_systemd_accepts_the_unit_without_a_remark(tmp_path):
    unit = tmp_path / "headrace.service"
    unit.write_text(UNIT_TEXT.replace("/opt/headrace/bin/headrace", sys.executable))
    result = analyze("verify", unit)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_its_settings_write_only_where_the_unit_allows():
    settings = load_settings({}, {}, CONFIG)
    assert (settings.data_dir, settings.local_socket.parent) == (Path(STATE), Path(RUNTIME))
    assert settings.hot_dir is None


@pytest.fixture
def trace(tmp_path, hot_dir):
    """What strace saw of the unit's command, through writes, a stream and a stop."""
    require("strace")
    config, seen = tmp_path / "headrace.toml", tmp_path / "trace"
    text = CONFIG.read_text().replace(STATE, "data").replace(RUNTIME, ".")
    config.write_text(f'{text}port = 0\nhttp_port = 0\nhot_dir = "{hot_dir}"\nhot_size = "8MiB"\n')
    _, *arguments = UNIT["ExecStart"].replace("/etc/headrace", str(tmp_path)).split()
    # The commonest calls of a start are left untraced, which halves its time.
    untraced = "trace=!read,newfstatat,fstat,lseek,close,openat,brk,futex"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", untraced, "-o", seen]
    with ExitStack() as stack:
        command = [*strace, sys.executable, "-m", "headrace", *arguments]
        tracer = stack.enter_context(ServerProcess(command, tmp_path / "log"))
        tracer.name = "Headrace under strace"
        address = str(wait_until_ready(tracer)[0])
        [broker] = psutil.Process(tracer.process.pid).children()
        stack.callback(broker.send_signal, signal.SIGTERM)
        with headrace.Producer(address) as producer:
            producer.send_table("rows", {"x": list(range(100_000))})
        with headrace.Stream(address, "rows", batch_size=1000, filters=[("x", "<", 7)]) as stream:
            assert (stream.transport, len(next(iter(stream))["x"])) == ("local", 7)
    assert tracer.process.returncode == 0
    return seen.read_text()


def test_a_broker_does_nothing_that_the_unit_forbids(trace):
    calls = set(re.findall(r"^\d+ +(\w+)\(", trace, re.MULTILINE))
    assert {"flock", "sendmsg"} < calls
    assert calls - allowed_calls(UNIT["SystemCallFilter"]) == set()
    families = set(re.findall(r"socket\((AF_\w+)", trace))
    assert {"AF_UNIX", "AF_INET"} <= families <= set(UNIT["RestrictAddressFamilies"].split())
    assert not re.findall(r"mmap\(.*PROT_WRITE\|PROT_EXEC.*|mprotect\(.*PROT_EXEC.*", trace)
