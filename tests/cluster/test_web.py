"""The HTTP API, the metrics and the console, on a cluster."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
from playwright.sync_api import expect

import headrace
from headrace_bench.harness.certificate import self_signed
from headrace_bench.harness.wire import WireConnection
from tests.support.access import ask
from tests.support.apis import commit
from tests.support.browser import check_on_a_phone, open_browser, open_tab, photograph
from tests.support.clusters import coordinator_of, create_on
from tests.support.commands import eventually
from tests.support.console import row, visit
from tests.support.http_api import call, get
from tests.support.tables import numbered, publish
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
    check_on_a_phone(page, "console-cluster")
    assert get(first, "cluster")["brokers"][1]["state"] == "down"
    assert value(scrape(first), "under_replicated_partitions") >= 2


def test_a_trainer_with_long_steps_shows_a_steady_rate_with_tls(start_cluster, tmp_path):
    """Reports come every 2 s, so between the ends of two 5 s steps there is one with no rows."""

    def train():
        with headrace.Stream(first.address, "t", batch_size=1000, credentials=trust) as stream:
            for _ in stream:
                if done.wait(5):  # The step's work.
                    return

    def has_ended_two_steps():
        step, rate = map(int, row(page, "0 of 1").get_by_role("cell").all_inner_texts()[5:7])
        if step > 1:  # The first step has no rate until it has ended.
            rates.append(rate)
        return step > 2

    trust = headrace.Credentials(ca_file=self_signed(tmp_path / "broker.pem"))
    first, second = start_cluster(2, tls_cert=trust.ca_file).brokers.values()
    with headrace.Producer(first.address, credentials=trust) as producer:
        producer.send_table("t", numbered(100_000))
    rates, done = [], threading.Event()
    with (
        open_browser() as browser,
        open_tab(browser, ignore_https_errors=True) as page,
        ThreadPoolExecutor() as pool,
    ):
        training = pool.submit(train)
        try:
            visit(page, second, "trainers", scheme="https")
            expect(row(page, "0 of 1")).to_be_visible()
            eventually(has_ended_two_steps)
        finally:
            done.set()
            training.result()
    # The true rate is 200, less any wait for the first batch. One report alone gives 500 or 0.
    assert all(100 < rate < 250 for rate in rates), sorted(set(rates))
