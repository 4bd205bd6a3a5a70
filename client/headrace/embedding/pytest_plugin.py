"""The `temporary_broker` fixture. Every pytest run imports this, so it must load nothing more."""

from collections.abc import Iterator

import pytest

import headrace


@pytest.fixture
def temporary_broker(request: pytest.FixtureRequest) -> "Iterator[headrace.TemporaryBroker]":
    """A Headrace broker of this test's own. An indirect parameter is a dict of its settings."""
    with headrace.TemporaryBroker(**getattr(request, "param", {})) as broker:
        yield broker


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: "pytest.CallInfo[None]") -> None:
    broker = (getattr(item, "funcargs", None) or {}).get("temporary_broker")
    if call.excinfo and broker and isinstance(broker, headrace.TemporaryBroker):
        item.add_report_section(call.when, "broker log", broker.log)
