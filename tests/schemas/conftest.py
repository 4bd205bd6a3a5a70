import pytest

from tests.support.registry import Rest


@pytest.fixture
def rest(broker):
    return Rest(broker)


@pytest.fixture
def subject(topic):
    return f"{topic}-value"
