"""An error is one short line with the true cause, whatever the input."""

import json
import subprocess
import sys
from math import inf, nan

import numpy as np
import pytest

import headrace
from headrace_broker.settings import load_settings
from tests.support.access import ask
from tests.support.commands import fails
from tests.support.tables import numbered, publish, read_table

LONG_NAMES = {"word": "n!" * 500_000, "prose": 'it\'s "a" name\n' * 70_000}


@pytest.fixture
def admin(broker, topic):
    publish(broker, topic, numbered(3))
    with headrace.Admin(broker.address) as admin:
        yield admin


@pytest.mark.parametrize("name", LONG_NAMES.values(), ids=LONG_NAMES)
def test_an_error_abbreviates_a_long_name_and_keeps_its_cause(broker, topic, admin, name):
    for cause, call in [
        ("not a legal topic name", lambda: admin.describe_topic(name)),
        ("there is no topic", lambda: admin.reset_group("g", 0, topic=name[:500_000])),
        ("not a snapshot name", lambda: admin.create_snapshot(topic, name)),
        ("use a shorter name", lambda: admin.describe_group(name)),
        ("32,767 bytes at most", lambda: headrace.Consumer(broker.address, topic, group=name)),
        ("32,767 bytes at most", lambda: admin.create_topic("new", config={name: 1})),
        ("32,767 bytes at most", lambda: admin.alter_topic(topic, config={"segment.ms": name})),
        ("not a topic setting", lambda: admin.alter_topic(topic, config={name[:30_000]: 1})),
        ("its columns are id", lambda: read_table(broker, topic, columns=[name])),
        ("not a user name", lambda: headrace.Credentials(name, "password")),
        ("not a whole number", lambda: load_settings({"port": name}, {}, None)),
    ]:
        with pytest.raises(headrace.Error) as raised:
            call()
        assert len(repr(raised.value)) < 300, cause
        assert cause in str(raised.value)


def test_commands_and_the_http_api_abbreviate_a_long_name(broker):
    name = LONG_NAMES["word"]
    line = fails("topic", "describe", name[:50_000], "--broker", broker.address)
    assert len(line) < 300
    assert "not a legal topic name" in line
    for body in ({"name": name}, {"name": "new", "config": {name: 1}}, {name: 1}):
        status, answer = ask(broker, "POST", "/api/v1/topics", json.dumps(body))
        assert (status // 100, len(answer) < 300) == (4, True)


def test_a_number_out_of_range_is_refused_by_name(broker, topic, admin):
    for cause, call in [
        ("1000000000 partitions; use fewer", lambda: admin.create_topic("new", partitions=10**9)),
        ("1000000000 partitions; use fewer", lambda: admin.alter_topic(topic, partitions=10**9)),
        ("20000 replicas", lambda: admin.create_topic("new", replication_factor=20_000)),
        ("partition is nan", lambda: admin.reset_group(topic, 0, topic=topic, partition=nan)),
        ("to is inf", lambda: admin.reset_group(topic, inf, topic=topic)),
        ("too large for a size", lambda: read_table(broker, topic, shuffle_memory=10**400)),
        ("not an address", lambda: headrace.Admin("localhost:" + "9" * 5000)),
    ]:
        with pytest.raises(headrace.InvalidArgument, match=cause):
            call()


def test_numpy_integers_and_endless_timeouts_are_taken(broker, topic, admin):
    [moved] = admin.reset_group(topic, np.int64(1), topic=topic, partition=np.int32(0))
    assert moved.offset == 1
    with headrace.Consumer(broker.address, topic) as consumer:
        assert consumer.poll(10**400).offset == 0


USES = """
import sys
from pathlib import Path
import headrace
from headrace.files.outputs import ninja
from headrace.gpu.devices import discover
from headrace_broker.settings import load_settings
from headrace_flow.processors.interface import this_host
from headrace_flow.store.backends import Location, backend_at

keys = {"object_access_key": "a", "object_secret_key": "b", "object_endpoint": "http://127.0.0.1:1"}
uses = [
    lambda: ninja(Path("unused"), None).__enter__(),
    lambda: discover({}),
    lambda: print(this_host(gpus=True).no_gpu_cause),
    lambda: load_settings({"object_store": "s3://bucket"} | keys, {}, None),
    lambda: backend_at(Location("s3://bucket", endpoint=keys["object_endpoint"])),
    lambda: __import__("headrace_flow.processors.dask"),
]
sys.path.insert(0, sys.argv[1])
for use in uses:
    try:
        use()
    except headrace.Error as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('libcudart.so: no such file')", "(OSError: libcudart.so: no such file)"),
        ("import its_dependency", "No module named 'its_dependency'"),
        ("raise ModuleNotFoundError(name=__name__)", "install Headrace's `"),
    ],
)
def test_an_optional_package_that_fails_to_import_says_why(tmp_path, source, cause):
    for module in ("mmap_ninja", "pynvml", "obstore", "distributed"):
        (tmp_path / f"{module}.py").write_text(source)
    result = subprocess.run([sys.executable, "-c", USES, tmp_path], capture_output=True, text=True)
    lines = result.stdout.splitlines()
    assert [cause in line for line in lines] == [True] * 6, result
    assert all(("pip install" in line) == ("install" in cause) for line in lines)
