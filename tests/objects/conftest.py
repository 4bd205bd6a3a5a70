import socket
import uuid

import pytest

from tests.objects.bucket_broker import BucketBroker


@pytest.fixture
def shelf(seaweed):
    return BucketBroker(seaweed, uuid.uuid4().hex)


@pytest.fixture
def start(start, shelf):
    """As the usual one, with an object tier. No broker may log a bug."""
    brokers = []

    def start_tiered(folder="broker", **settings):
        usual = shelf.settings | {"retention_check_interval": "20ms"}
        brokers.append(start(folder, **usual | settings))
        return brokers[-1]

    yield start_tiered
    for each in brokers:
        assert "Traceback" not in each.log, each.log


@pytest.fixture
def refusing():
    """An endpoint of the test's own, at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
