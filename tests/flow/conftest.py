import pytest

from tests.flow.desk import Desk


@pytest.fixture
def desk(tmp_path):
    with Desk(tmp_path) as desk:
        yield desk
        desk.gate.touch()
