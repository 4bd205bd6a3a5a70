import uuid

import pytest

from headrace_bench.harness.seaweed import ACCESS_KEY, BUCKET, SECRET_KEY
from tests.flow.workspace import Workspace


@pytest.fixture
def workspace(tmp_path):
    with Workspace(tmp_path) as workspace:
        yield workspace
        workspace.gate.touch()


@pytest.fixture
def s3(seaweed, monkeypatch):
    """The arguments that migrate a store to a prefix of its own."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    return [f"s3://{BUCKET}/{uuid.uuid4().hex}", "--endpoint", seaweed.address]
