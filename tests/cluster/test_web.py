"""The HTTP API, the metrics and the console, on a cluster."""

import pyarrow as pa
from playwright.sync_api import expect

from headrace_bench.harness.wire import WireConnection
from tests.support.access import ask
from tests.support.apis import commit
from tests.support.browser import photograph
from tests.support.clusters import coordinator_of, create_on
from tests.support.commands import eventually
from tests.support.http_api import call, get
from tests.support.tables import numbered, publish
from tests.web.test_console import row, visit
from tests.web.test_monitoring import scrape, value


def test_any_broker_answers_for_all_and_their_metrics_add_up(start_cluster, page):
    brokers = first, second = list(start_cluster(2).brokers.values())
    create_on(first, "t", [1, 0])
    create_on(first, "plain", [1, 0])
    publish(first, "t", numbered(5), numbered(5, 5))
    assert pa.ipc.open_stream(
        ask(first, "GET", "/api/v1/topics/t/table")[1]
    ).read_all() == numbered(10)
    assert call(first, "POST", "topics/plain/records", b"hello")["offset"] == 0
    assert get(first, "topics/plain/records")["records"][0]["value"] == "hello"
    with WireConnection(brokers[coordinator_of(first, "g")].address) as wire:
        eventually(lambda: not commit(wire, "g", "t", 1))
    assert get(first, "topics/t/partitions")["partitions"][0]["groups"] == {"g": 1}
    found = [family for each in brokers for family in scrape(each)]
    assert [value(found, name) for name in ("group_lag", "controller")] == [1, 1]
    assert value(found, "produce_seconds_count") >= 2  # A producer may batch, or retry.
    eventually(lambda: any(each["produced_bytes"] for each in get(first, "activity")["seconds"]))

    second.kill()
    visit(page, first, "brokers")
    expect(page.get_by_text("Broker 1 does not answer.")).to_be_visible()
    expect(row(page, "plain")).to_contain_text("1 of 2 in sync")
    photograph(page, "console-cluster")
    assert get(first, "cluster")["brokers"][1]["state"] == "down"
    assert value(scrape(first), "under_replicated_partitions") >= 2
