import shutil
from contextlib import ExitStack

import pytest

from headrace_bench.harness.cluster import HeadraceCluster
from tests.support.clusters import is_running, wait_until_whole

QUICK = {"hot_size": "16MiB", "lease_time": "2s", "replica_lag_time": "1s"}


def _open(stack, folder, hot_dir, size, settings):
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    settings = QUICK | {"hot_dir": hot_dir, "leader_balance_interval": "off"} | settings
    cluster = stack.enter_context(HeadraceCluster(folder, size, **settings))
    stack.callback(lambda: [broker.kill() for broker in cluster.brokers.values()])
    return cluster


def _require_no_bug(cluster):
    for broker in cluster.brokers.values():
        assert "Traceback" not in broker.log, broker.log


@pytest.fixture
def start_cluster(tmp_path, hot_dir):
    """Start a cluster of this test's own."""
    with ExitStack() as stack:

        def start(size=3, **settings):
            cluster = _open(stack, tmp_path / "cluster", hot_dir, size, settings)
            stack.callback(_require_no_bug, cluster)
            return cluster

        yield start


@pytest.fixture(scope="module")
def _module_cluster(tmp_path_factory, hot_root):
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("cluster")
        stack.callback(shutil.rmtree, hot_root / folder.name, ignore_errors=True)
        yield _open(stack, folder, hot_root / folder.name, 3, {})


@pytest.fixture
def cluster(_module_cluster):
    """Three brokers that a file's tests share. Those that the last test ended are started again."""
    for node_id, broker in _module_cluster.brokers.items():
        if not is_running(broker):
            _module_cluster.start(node_id)
    wait_until_whole(_module_cluster)
    yield _module_cluster
    _require_no_bug(_module_cluster)
