import pytest

from headrace.units import MIB
from tests.support.storage import running_storage


@pytest.fixture
async def storage(tmp_path, hot_dir):
    async with running_storage(tmp_path, hot_dir, 8 * MIB) as storage:
        yield storage
