import shutil

import pytest

from tests.upgrade.release import Release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    yield Release(folder := tmp_path_factory.mktemp("release"))
    shutil.rmtree(folder)
