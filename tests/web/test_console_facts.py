"""The console's figures and dialogs, and the commands that must agree with them.

Tests that take `anywhere` run on one broker with TLS and passwords, and on a cluster.
"""

import json
import os
import re
import shutil
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import confluent_kafka
import pyarrow as pa
import pyarrow.parquet
import pytest
from playwright.sync_api import expect

import headrace
from headrace.connection import feed
from headrace.connection.bootstrap import Bootstrap
from headrace.connection.librdkafka import base_config
from headrace.connection.registry import Registry
from headrace_bench.harness.certificate import self_signed
from headrace_bench.harness.cluster import HeadraceCluster
from headrace_bench.harness.headrace import Headrace
from tests.support.access import GUARDED, ROOT, add_root
from tests.support.browser import check_on_a_phone, click_twice, photograph
from tests.support.clusters import paused, wait_until_whole
from tests.support.commands import eventually, succeeds
from tests.support.console import MARKUP, click, follow, row, sign_in, tile, visit
from tests.support.issuer import issuing
from tests.support.tables import numbered

SETTINGS = {"hot_size": "16MiB", "retention_check_interval": "200ms"}


@dataclass
class Site:
    """A broker, and how to reach it."""

    broker: Headrace
    credentials: headrace.Credentials | None = None

    def client(self, kind, *arguments, **options):
        return kind(self.broker.address, *arguments, credentials=self.credentials, **options)

    @property
    def target(self):
        return self.client(Bootstrap)

    @property
    def kafka_config(self):
        return base_config(self.target)

    def send(self, topic, value):
        with self.client(headrace.Producer) as producer:
            producer.send(topic, value)

    def publish(self, topic, table):
        with self.client(headrace.Producer) as producer:
            producer.send_table(topic, table)

    def visit(self, page, place=""):
        visit(page, self.broker, place, scheme="https" if self.credentials else "http")
        if self.credentials and not page.context.cookies():
            sign_in(page, self.credentials)
            expect(page.locator("#account")).to_be_visible()


@pytest.fixture(scope="module")
def issuer():
    with issuing() as issuer:
        yield issuer


@pytest.fixture(scope="module")
def tls(tmp_path_factory, hot_root, issuer):
    add_root(folder := tmp_path_factory.mktemp("tls"))
    pem = self_signed(folder / "broker.pem")
    settings = GUARDED | issuer.settings | {"auth": "sasl,oauth", "tls_cert": pem}
    with Headrace(folder, hot_dir=hot_root, **SETTINGS, **settings) as broker:
        yield Site(broker, replace(ROOT, ca_file=pem))
    assert "Traceback" not in broker.log
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, hot_root):
    folder = tmp_path_factory.mktemp("cluster")
    with HeadraceCluster(folder, 2, hot_dir=hot_root / folder.name, **SETTINGS) as cluster:
        wait_until_whole(cluster)
        yield Site(cluster.brokers[1])
    assert not any("Traceback" in each.log for each in cluster.brokers.values())
    shutil.rmtree(folder)
    shutil.rmtree(hot_root / folder.name, ignore_errors=True)


@pytest.fixture(params=["tls", "cluster"])
def anywhere(request):
    return request.getfixturevalue(request.param)


def fill(site, topic):
    """Put 250 records in each of four partitions."""
    site.client(headrace.Admin).create_topic(topic, partitions=4)
    with site.client(headrace.Producer) as producer:
        for number in range(1000):
            producer.send(topic, b"x", partition=number % 4)


def test_an_empty_console_signs_a_user_in_gives_a_first_command_and_signs_out(tls, issuer, page):
    challenges = []
    page.on("response", lambda each: challenges.append(each.headers.get("www-authenticate")))
    page.route("**/api/v1/topics?*", lambda route: route.fulfill(json=[]))
    visit(page, tls.broker, scheme="https")
    sign_in(page, replace(ROOT, password="wrong"))
    expect(page.locator("form").get_by_role("alert")).to_contain_text("password")
    photograph(page, "console-sign-in")
    sign_in(page, ROOT)
    expect(page.locator("#account b")).to_have_text("root")
    expect(page.locator("pre")).to_contain_text(f"HEADRACE_BROKER={tls.broker.address}")
    photograph(page, "console-empty")
    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["secure"], cookie["sameSite"]) == (True, True, "Strict")
    click(page, "Sign out")
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    assert not page.context.cookies()
    page.get_by_label("Or a token").fill(issuer.token(MARKUP))
    click(page, "Sign in")
    expect(page.locator("#account b")).to_have_text(MARKUP)
    assert not any(challenges)


def test_a_user_with_no_right_on_the_cluster_starts_at_the_topics(tls, page):
    variables = {"HEADRACE_USER": ROOT.user, "HEADRACE_PASSWORD": ROOT.password}
    variables |= {"HEADRACE_CA_FILE": str(tls.credentials.ca_file)}
    succeeds(
        "user",
        "add",
        "mia",
        "--broker",
        tls.broker.address,
        input="secret",
        env=os.environ | variables,
    )
    visit(page, tls.broker, scheme="https")
    sign_in(page, headrace.Credentials("mia", "secret"))
    expect(page.get_by_role("heading", level=1)).to_have_text("Topics")
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_dialog_closes_when_its_page_is_left(broker, wire, topic, page):
    wire.create_topic(topic, 1)
    visit(page, broker, "brokers")
    visit(page, broker, f"topics?name={topic}")
    click(page, "Delete topic")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_lag_counts_the_partitions_that_have_no_commit(anywhere, topic, page):
    fill(anywhere, topic)
    with anywhere.client(headrace.Consumer, topic, group=topic) as consumer:
        assert len(list(islice(consumer, 500))) == 500
    assert anywhere.client(headrace.Admin).describe_group(topic).lag == 500
    anywhere.visit(page, f"groups?name={topic}")
    expect(tile(page, "Lag")).to_have_text("500")
    expect(tile(page, "Partitions")).to_have_text("4")
    anywhere.visit(page, f"topics?name={topic}")
    expect(behind := page.get_by_text(re.compile(r"\d behind"))).to_have_count(4)
    assert sum(int(text.split()[0]) for text in behind.all_inner_texts()) == 500


@pytest.mark.parametrize(("reset", "lag"), [("latest", 0), ("earliest", 1000)])
def test_a_member_that_has_not_committed_lags_from_where_it_began(
    anywhere, topic, page, reset, lag
):
    def lags():
        consumer.poll(0.05)
        found = [each for each in admin.list_groups() if each.name == topic]
        return [each.lag for group in found for each in group.offsets]

    fill(anywhere, topic)
    admin = anywhere.client(headrace.Admin)
    config = anywhere.kafka_config | {"group.id": topic}
    config |= {"auto.offset.reset": reset, "enable.auto.commit": False}
    with closing(confluent_kafka.Consumer(config)) as consumer:
        consumer.subscribe([topic])
        eventually(lambda: lags() == [lag // 4] * 4)
        anywhere.visit(page, "groups")
        expect(row(page, topic).get_by_role("cell").last).to_have_text(f"{lag:,}")


def test_rows_are_counted_and_a_deletion_says_how_many_will_go(anywhere, topic, page):
    admin, dialog = anywhere.client(headrace.Admin), page.get_by_role("dialog").last
    admin.create_topic(topic, partitions=2)
    with anywhere.client(headrace.Producer) as producer:
        for _ in range(5):
            producer.send_table(topic, numbered(20_000))
        producer.flush()
        assert admin.create_snapshot(topic, "v1").rows == 100_000
        producer.send_table(topic, numbered(7))
    assert admin.describe_topic(topic).rows == 100_007
    anywhere.visit(page, "topics")
    page.get_by_label("Search topics").fill(topic)
    expect(row(page, topic)).to_contain_text("100,007 rows")
    anywhere.visit(page, f"topics?name={topic}&tab=Snapshots")
    expect(tile(page, "Rows")).to_have_text("100,007")
    expect(row(page, "v1")).to_contain_text("100,000 rows")

    click(page, "Create snapshot")
    dialog.get_by_label("Name").fill("v1")
    click(dialog, "Create")
    expect(dialog.get_by_role("alert")).to_contain_text("has a snapshot 'v1' already")
    click(dialog, "Back")
    click(page, "Delete topic")
    expect(dialog).to_contain_text("deletes 100,007 rows")
    click(dialog, "Back")

    def save(value):
        click(page, "Change retention.ms")
        dialog.get_by_label("retention.ms").fill(value)
        click(dialog, "Save")

    follow(page, "Settings")
    save("30d")
    expect(row(page, "2592000000")).to_contain_text("30 d")
    save("7")
    expect(dialog).to_contain_text(re.compile(r"deletes 100,007 row.* stays until .* is 7 ms"))
    photograph(page, "console-deletion")
    assert admin.describe_topic(topic).config["retention.ms"] == "2592000000"
    click(dialog, "Save and delete")
    expect(row(page, "this topic")).to_contain_text("7 ms")

    follow(page, "Retention")
    page.get_by_label("Search holds").fill(topic)
    expect(row(page, topic).locator("b.warn")).to_contain_text("MiB")
    photograph(page, "console-retention")
    check_on_a_phone(page, "console-retention")
    click_twice(row(page, topic).get_by_role("button", name="Drop v1"))
    expect(page.locator("dialog")).to_have_count(1)
    expect(dialog).to_contain_text("MiB of its data is past retention")


def test_only_committed_records_are_counted_and_paging_crosses_the_gaps(anywhere, topic, page):
    def write(*values, end=confluent_kafka.Producer.commit_transaction):
        producer.begin_transaction()
        for value in values:
            producer.produce(topic, value)
        assert producer.flush(30) == 0
        return end and end(producer, 30)

    def values():
        return page.locator("summary > code")

    anywhere.client(headrace.Admin).create_topic(topic)
    producer = confluent_kafka.Producer(anywhere.kafka_config | {"transactional.id": topic})
    producer.init_transactions(30)
    for number in range(30):
        write(b"%d" % number)
        if number in (2, 29):
            write(*[b"aborted"] * 100, end=confluent_kafka.Producer.abort_transaction)
    anywhere.visit(page, f"topics?name={topic}&tab=Records")
    expect(tile(page, "Records")).to_have_text("30")
    expect(values()).to_have_text([str(number) for number in range(5, 30)])
    click(page, "Older")
    expect(values()).to_have_text(list("01234"))
    page.reload()
    expect(values()).to_have_text(list("01234"))
    for _ in range(2):
        click(page, "Newer")
        expect(values()).to_have_text([str(number) for number in range(5, 30)])
    expect(held_back := page.locator(".held-back")).to_have_count(0)
    write(b"later")
    write(b"open", end=None)
    anywhere.send(topic, b"plain")
    page.reload()
    expect(tile(page, "Records")).to_have_text("31")
    expect(held_back).to_contain_text("open transaction holds back the records from offset 264 on")
    expect(page.get_by_text("its next is 266.")).to_be_visible()
    photograph(page, "console-open-transaction")

    def as_the_last_release(route):
        answer = route.fetch().json()
        del answer["high_watermark"]
        route.fulfill(json=answer)

    page.route("**/records?*", as_the_last_release)
    page.reload()
    expect(page.get_by_text("its next is 264.")).to_be_visible()
    expect(held_back).to_have_count(0)
    producer.abort_transaction(30)


def test_a_tombstone_is_told_from_the_text_null(broker, topic, page):
    with headrace.Producer(broker.address) as producer:
        producer.send(topic, "null")
        producer.send(topic, None, key="k", headers={"why": None})
    visit(page, broker, f"topics?name={topic}&tab=Records&open=1")
    expect(page.locator("summary")).to_contain_text(["no keynull", "ktombstone"])
    expect(opened := page.locator("details[open]")).to_contain_text("This record has no value")
    expect(opened).not_to_contain_text("null")


def test_a_compacted_topic_shows_the_records_that_are_left(anywhere, topic, page):
    admin = anywhere.client(headrace.Admin)
    with anywhere.client(headrace.Producer) as producer:
        for number in range(2032):
            producer.send(topic, str(number), key=str(min(number, 36)))
    config = {"cleanup.policy": "compact", "segment.ms": "50ms", "min.cleanable.dirty.ratio": 0}
    assert "Compaction deletes" in admin.preview_deletion(topic, config).warning
    admin.alter_topic(topic, config=config)
    eventually(lambda: admin.describe_topic(topic).records == 37)
    anywhere.visit(page, f"topics?name={topic}&tab=Records")
    expect(tile(page, "Records")).to_have_text("37")
    expect(page.locator("summary")).to_have_count(25)
    click(page, "Older")
    expect(page.locator("summary")).to_have_count(12)


def test_a_record_is_found_by_time_and_opens_whole_at_its_own_address(anywhere, topic, page):
    first_ms, long = 1_700_000_000_000, f"{'x' * 100_000}{MARKUP}"
    producer = confluent_kafka.Producer(anywhere.kafka_config)
    anywhere.client(headrace.Admin).create_topic(topic, partitions=2, config={"retention.ms": -1})
    for number in range(120):
        value, time_ms = long if number // 2 == 10 else "short", first_ms + number // 2 * 1000
        producer.produce(topic, value, partition=number % 2, timestamp=time_ms)
    assert producer.flush(30) == 0
    for partition in (0, 1):
        anywhere.visit(page, f"topics?name={topic}&tab=Records&partition={partition}")
        expect(page.locator("summary").first).to_contain_text("03:43:55")
        page.get_by_label("Time", exact=True).fill("2023-11-15T03:43:30")
        click(page, "Show")
        expect(page.locator("summary").first).to_contain_text("2023-11-15 03:43:30 UTC+05:30")
        page.locator("summary").first.click()
        expect(page).to_have_url(re.compile(f"partition={partition}&offset=10&open=10$"))
    page.reload()
    expect(page.locator("details[open] pre")).to_have_text(long)


def test_every_column_and_nested_cell_opens_and_a_failed_download_says_why(anywhere, topic, page):
    columns = {f"c{number}": range(30) for number in range(44)}
    nested = [{"ids": list(range(row, 200)), "note": MARKUP} for row in range(30)]
    anywhere.publish(topic, table := pa.table(columns | {"nested": nested}))
    anywhere.visit(page, f"topics?name={topic}&tab=Records&open=0")
    expect(page.get_by_text("Showing columns 1 to 40 of 45")).to_be_visible()
    click(page, "Next columns")
    expect(page.get_by_role("columnheader", name="nested")).to_be_visible()
    click(page, "Next rows")
    expect(page.get_by_text("Showing rows 21 to 30 of 30")).to_be_visible()
    photograph(page, "console-wide-table")
    check_on_a_phone(page, "console-wide-table")
    page.get_by_title("Open this cell").first.click()
    assert json.loads(page.get_by_role("dialog").locator("pre").inner_text()) == nested[20]
    click(page, "Close")

    follow(page, "Schema")
    with page.expect_download() as download:
        follow(page, "parquet")
    assert pyarrow.parquet.read_table(download.value.path()).to_pylist() == table.to_pylist()
    follow(page, "csv")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("nested")
    expect(page.get_by_role("heading", level=1)).to_have_text(topic)


def test_a_frozen_broker_is_noticed_and_a_failed_save_promises_no_retry(anywhere, topic, page):
    anywhere.client(headrace.Admin).create_topic(topic)
    page.clock.install()
    anywhere.visit(page, f"topics?name={topic}")
    click(page, "Add partitions")
    with paused(anywhere.broker):
        click(page.get_by_role("dialog"), "Add")
        with page.expect_request(f"**/topics/{topic}?*"):
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        page.clock.fast_forward(5000)
        expect(page.locator("#trouble")).to_contain_text(
            "does not answer yet. What is shown is from"
        )
        page.clock.fast_forward(20_000)
        expect(page.get_by_role("dialog").get_by_role("alert")).to_have_text(
            "The server does not answer. The change may not have been made; check, and try again."
        )
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_local_trainer_shows_its_bytes_in_every_epoch(anywhere, topic, page, monkeypatch):
    def fed_bytes():
        with anywhere.target.web() as web:
            return web.get_json("topics", topic, summary="true")["fed_bytes"]

    monkeypatch.setattr(feed, "PROGRESS_EVERY_S", 0.05)
    anywhere.publish(topic, numbered(10_000))
    with anywhere.client(headrace.Stream, topic, batch_size=1000, transport="local") as stream:
        for _ in range(5):
            assert len(list(stream)) == 10
        eventually(lambda: fed_bytes() >= 5 * 160_000)
        anywhere.visit(page, "trainers")
        data = row(page, topic).get_by_role("cell").nth(7)
        eventually(lambda: list(stream) and re.search(r"[KMG]iB/s", data.inner_text()))


def test_a_following_trainer_shows_its_lag(anywhere, topic, page, monkeypatch):
    monkeypatch.setattr(feed, "PROGRESS_EVERY_S", 0.05)
    anywhere.publish(topic, numbered(1000))
    with anywhere.client(headrace.Stream, topic, batch_size=100, follow=True) as stream:
        next(batches := iter(stream))
        anywhere.visit(page, "trainers")
        expect(row(page, topic).get_by_role("cell").nth(9)).to_contain_text("900 rows, ")
        batches.close()


def test_schemas_and_quotas_have_pages_and_the_menu_fits_a_phone(anywhere, topic, page):
    anywhere.client(headrace.Admin).create_topic(topic)
    fields = [{"name": "id", "type": "long", "doc": MARKUP, "default": 2**63 - 1}]
    schema = json.dumps({"type": "record", "name": "Click", "fields": fields})
    path = "subjects", f"{topic}-value", "versions"
    Registry(anywhere.target).call(object, "POST", *path, body={"schema": schema})
    anywhere.visit(page, "schemas")
    page.get_by_label("Search subjects").fill(topic)
    expect(row(page, topic)).to_contain_text("AVRO")
    follow(page, f"{topic}-value")
    assert json.loads(page.locator("pre").inner_text())["fields"] == fields
    expect(page.locator("dl")).to_contain_text("BACKWARD")
    photograph(page, "console-subject")
    anywhere.visit(page, f"topics?name={topic}&tab=Schema")
    expect(page.get_by_role("heading", level=2)).to_have_text(f"{topic}-value, version 1")

    follow(page, "Quotas")
    click(page, "Set a quota")
    page.get_by_label("Client id").fill(MARKUP)
    page.get_by_label("Limit").fill("2MiB/s")
    click(page, "Set")
    expect(row(page, MARKUP)).to_contain_text("2 MiB/s")
    photograph(page, "console-quotas")
    check_on_a_phone(page, "console-quotas")
    click(row(page, MARKUP), "Remove producer_byte_rate")
    click(page, "Remove")
    expect(row(page, MARKUP)).to_have_count(0)

    anywhere.send(topic, b"hello")
    page.set_viewport_size({"width": 360, "height": 740})
    places = {"": ".chart", "topics": "table", f"topics?name={topic}&tab=Records": "summary"}
    for number, (place, content) in enumerate(places.items()):
        anywhere.visit(page, place)
        expect(page.locator(content).first).to_be_visible()
        photograph(page, f"console-phone-{number}")
        assert page.get_by_role("heading", level=1).bounding_box()["height"] < 40
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    boxes = [each.bounding_box() for each in page.locator(".side nav a").all()]
    assert len({box["height"] for box in boxes}) == 1
    assert len({box["y"] for box in boxes}) <= 3
