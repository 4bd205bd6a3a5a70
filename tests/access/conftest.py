import pytest

from headrace_bench.harness.headrace import Headrace
from tests.support.access import GUARDED, ROOT, add_root, logged_in


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, hot_root):
    """A broker that asks for passwords. None of them may end up in its log or in its files."""
    add_root(folder := tmp_path_factory.mktemp("guarded"))
    with Headrace(
        folder, hot_dir=hot_root, hot_size="8MiB", log_level="debug", **GUARDED
    ) as broker:
        broker.credentials = ROOT
        yield broker
        assert broker.stop() == 0
    assert "Traceback" not in broker.log
    for path in filter(type(folder).is_file, folder.rglob("*")):
        assert not any(each in path.read_bytes() for each in (b"secret-", b"r00t", b"Basic ")), path


@pytest.fixture
def root(guarded):
    with logged_in(guarded.address, ROOT) as wire:
        yield wire
