import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil
import pytest

import headrace
from tests.support.commands import eventually


@pytest.fixture
def leftovers(tmp_path, hot_dir, monkeypatch):
    """Keep brokers' files in this test's folders, and return a function that lists them."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    return lambda: [*scratch.iterdir(), *hot_dir.iterdir()]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_it_serves_with_its_settings_alone_and_leaves_nothing(leftovers, hot_dir, monkeypatch):
    monkeypatch.setenv("HEADRACE_DURABILITY", "neither")
    before = set(psutil.Process().children(recursive=True))
    settings = {"hot_dir": hot_dir, "num_partitions": 3, "allowed_hosts": ["a", "b"]}
    with headrace.TemporaryBroker(**settings) as broker:
        started = set(psutil.Process().children(recursive=True)) - before
        with headrace.Producer(broker.address) as producer:
            producer.send("clicks", b"one")
        with headrace.Admin(broker.address) as admin:
            topic = admin.describe_topic("clicks")
        assert (topic.records, len(topic.partitions)) == (1, 3)
        assert len(leftovers()) == 2
    broker.close()
    assert f"HTTP on {broker.http_address}\n" in broker.log
    assert (leftovers(), list(filter(is_alive, started))) == ([], [])


OWNER = """
import os, sys, headrace
broker = headrace.TemporaryBroker(hot_dir=sys.argv[1], shards=2)
if not os.fork():
    sys.exit()  # Which runs the exit handlers that it has inherited.
os.wait()
if not (worker := os.fork()):
    os.setsid()
    print(broker.address, os.getpid(), flush=True)
sys.stdin.read()
"""


def test_nothing_is_left_when_its_owner_is_killed_though_a_fork_lives_on(leftovers, hot_dir):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", OWNER, hot_dir]
    with subprocess.Popen(command, start_new_session=True, **pipes) as owner:
        address, worker_pid = owner.stdout.readline().split()
        worker = psutil.Process(int(worker_pid))
        with headrace.Admin(address) as admin:
            assert admin.list_topics() == []
        started = set(psutil.Process(owner.pid).children(recursive=True)) - {worker}
        assert len(started) >= 4  # The keeper, the supervisor and two shards.
        os.killpg(owner.pid, signal.SIGKILL)
        eventually(lambda: not any(map(is_alive, started)))
        assert (leftovers(), is_alive(worker)) == ([], True)
    eventually(lambda: not is_alive(worker))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"hot_sise": "8MiB"}, headrace.InvalidArgument, "^'hot_sise' is not a setting; did you"),
        ({"data_dir": "mine"}, headrace.InvalidArgument, "takes no data_dir"),
        ({"hot_dir": "absent"}, headrace.Error, "cannot use .*absent.*: No such file"),
    ],
)
def test_a_failed_start_says_why_in_one_line(leftovers, hot_dir, settings, error, message):
    with pytest.raises(error, match=message) as raised:
        headrace.TemporaryBroker(**{"hot_dir": hot_dir} | settings)
    assert "\n" not in str(raised.value)
    assert leftovers() == []


SUITE = """
import sys

def test_the_plugin_loads_next_to_nothing():
    assert "headrace.embedding.pytest_plugin" in sys.modules
    assert not {"headrace.embedding.temporary", "pyarrow", "confluent_kafka"} & set(sys.modules)

def test_that_fails(temporary_broker):
    assert temporary_broker.address is None
"""


def test_pytest_finds_the_fixture_and_shows_its_log_on_a_failure(leftovers, tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "headrace", "--assert=plain"]
    alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.run(command, cwd=tmp_path, env=alone, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in output
    assert "Headrace is ready" in output.partition("Captured broker log")[2]
    assert leftovers() == []
