import gc
import os
import shutil
import signal
import tempfile
import uuid
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

from headrace_bench.harness import kafka
from headrace_bench.harness.etcd import EtcdUnavailable
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.seaweed import Seaweed
from headrace_bench.harness.wire import WireConnection
from headrace_bench.leftovers import removing_openmp_files
from tests.support import forks
from tests.support.browser import open_page
from tests.support.tables import read_flights

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption("--no-forks", action="store_true", help="start each child process afresh")
    parser.addoption("--seeds", type=int, default=3, help="how many seeds each fault test runs")
    parser.addoption(
        "--rounds", type=int, default=3, help="how often the broker is killed under load"
    )
    parser.addoption("--faults", type=int, default=100, help="how many a cluster goes through")
    parser.addoption("--seed", type=int, default=0, help="which faults a cluster goes through")


def pytest_generate_tests(metafunc):
    if "fault_seed" in metafunc.fixturenames:
        metafunc.parametrize("fault_seed", range(metafunc.config.getoption("--seeds")))


def pytest_collection_modifyitems(items):
    """Files that ask for more time go first, so that no worker is left to end on one alone."""
    slow = {item.path for item in items if item.get_closest_marker("timeout")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    """Spare the garbage collector from walking every module and test, again and again."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Whichever test or fixture starts etcd is skipped without it."""
    try:
        return (yield)
    except EtcdUnavailable as error:
        pytest.skip(str(error))


pytest_runtest_setup = pytest_runtest_call


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = (
            "failed",
            f"skipped under --no-skips: {report.longrepr[2]}",
        )
    return report


@pytest.fixture
def tally(record_property):
    """Add to the counts that are printed at the end, which is where the docs' figures come from."""
    return lambda **counts: record_property("tally", counts)


def pytest_terminal_summary(terminalreporter):
    totals = defaultdict(Counter)
    for report in terminalreporter.stats.get("passed", ()):
        for name, counts in report.user_properties:
            if name == "tally":
                totals[report.nodeid.partition("[")[0]].update(counts)
    for test, counts in totals.items():
        terminalreporter.line(f"{test}: " + ", ".join(f"{n:,} {of}" for of, n in counts.items()))


@pytest.fixture(scope="session", autouse=True)
def _no_outside_settings():
    for name in [name for name in os.environ if name.startswith("HEADRACE_")]:
        del os.environ[name]
    # With this, each of a thousand child processes would compile the project anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Or each that imports NumPy starts threads, which spin for as long as the import takes.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # A shell's background job ignores Ctrl-C, and so would the children that tests send it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _forks(_no_outside_settings, pytestconfig):
    with ExitStack() as stack:
        if not pytestconfig.getoption("--no-forks"):
            stack.enter_context(forks.forking())
            stack.enter_context(patch.object(Headrace, "launch", forks.popen))
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_leftovers():
    with removing_openmp_files():
        yield


@pytest.fixture(scope="session")
def hot_root():
    """A folder of the test run's own, in shared memory where there is some."""
    shared = Path("/dev/shm")
    path = tempfile.mkdtemp(prefix="headrace-tests-", dir=shared if shared.is_dir() else None)
    yield Path(path)
    shutil.rmtree(path)


@pytest.fixture
def hot_dir(hot_root):
    with tempfile.TemporaryDirectory(dir=hot_root) as path:
        yield Path(path)


@pytest.fixture
def start(tmp_path, hot_dir):
    """Start a broker of this test's own. Calling it again uses the same folders."""
    with ExitStack() as stack:

        def start(folder="broker", **settings):
            settings = {"hot_dir": hot_dir, "hot_size": "8MiB"} | settings
            stack.callback(shutil.rmtree, tmp_path / folder, ignore_errors=True)
            broker = Headrace(tmp_path / folder, **settings)
            stack.callback(broker.kill)
            return broker

        yield start


@pytest.fixture(scope="session")
def broker(tmp_path_factory, hot_root):
    """The broker that tests share. It must end cleanly, with no bug in its log."""
    with Headrace(tmp_path_factory.mktemp("shared"), hot_dir=hot_root, hot_size="24MiB") as broker:
        yield broker
        assert broker.stop() == 0
        assert "Traceback" not in broker.log
    shutil.rmtree(broker.data_dir)


@pytest.fixture
def topic():
    return f"topic-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def wire(broker):
    with WireConnection(broker.address) as connection:
        yield connection


@pytest.fixture(scope="session")
def kafka_jars():
    try:
        return kafka.libraries()
    except kafka.KafkaUnavailable as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    with Seaweed(folder := tmp_path_factory.mktemp("seaweed")) as server:
        yield server
    shutil.rmtree(folder)


@pytest.fixture
def page():
    """A tab in Chromium. Any error of a script's, or request to another host, fails the test."""
    with open_page() as page:
        yield page


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed")


@pytest.fixture(scope="session")
def flights():
    return read_flights()
