"""The console, in Chromium."""

import pyarrow as pa
import pytest
from playwright.sync_api import expect

import headrace
from headrace.connection import feed
from headrace_bench.harness.wire import WireConnection
from tests.support.apis import commit, create_topic
from tests.support.browser import check_on_a_phone, photograph
from tests.support.console import MARKUP, follow, row, visit
from tests.support.tables import numbered, publish


def test_a_topic_is_created_changed_and_deleted_by_keyboard_alone(broker, topic, page):
    def press(name, role="button"):
        """Tab to it, as a person would."""
        expect(target := page.get_by_role(role, name=name, exact=True)).to_be_visible()
        for _ in range(80):
            if target.evaluate("node => node === document.activeElement"):
                return page.keyboard.press("Enter")
            page.keyboard.press("Tab")
        pytest.fail(f"Tab never reaches {name}")

    def enter(text):
        expect(page.get_by_role("dialog")).to_be_visible()
        page.keyboard.press("Control+A")
        for character in text:
            page.keyboard.press("Tab" if character == "\t" else character)
        page.keyboard.press("Enter")

    admin = headrace.Admin(broker.address)
    visit(page, broker)
    press("Topics", "link")
    press("Create topic")
    enter("a b")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(
        "not a legal topic name"
    )
    enter(f"{topic}\t3\t\tretention.ms=7200000\t\t")
    expect(page.get_by_role("heading", level=1)).to_have_text(topic)
    expect(page.get_by_role("row")).to_have_count(4)
    press("Add partitions")
    enter("5")
    expect(page.get_by_role("row")).to_have_count(6)

    press("Settings", "link")
    expect(row(page, "7200000")).to_contain_text("2 h")
    page.keyboard.type("/hot.pol")
    expect(page.get_by_role("row")).to_have_count(2)
    press("Change hot.policy")
    enter("never")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("must be cache or keep")
    enter("keep")
    expect(row(page, "hot.policy")).to_contain_text("this topic")
    assert admin.describe_topic(topic).config["hot.policy"] == "keep"

    press("Delete topic")
    enter("another")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("not this topic's name")
    enter(topic)
    expect(page.get_by_role("heading", level=1)).to_have_text("Topics")
    assert topic not in [each.name for each in admin.list_topics()]


def test_every_page_shows_what_is_going_on_and_users_text_stays_text(start, page, monkeypatch):
    monkeypatch.setattr(feed, "PROGRESS_EVERY_S", 0.1)
    monkeypatch.setenv("HEADRACE_JOB", MARKUP)
    broker = start()
    publish(
        broker, "rows", *[numbered(10_000).append_column(MARKUP, pa.array([MARKUP] * 10_000))] * 4
    )
    with headrace.Producer(broker.address) as producer:
        for number in range(30):
            producer.send(
                "clicks", f"{MARKUP} {number}", key=MARKUP, headers={MARKUP: MARKUP.encode()}
            )
    with WireConnection(broker.address) as wire:
        commit(wire, MARKUP, "rows", 1)
    headrace.Admin(broker.address).create_snapshot("rows", MARKUP)
    broker.wait_until_spilled()

    def look(name):
        assert page.locator("main img").count() == 0
        photograph(page, f"console-{name}")
        check_on_a_phone(page, f"console-{name}")

    with headrace.Stream(broker.address, "rows", batch_size=10) as stream:
        next(iter(stream))
        visit(page, broker, "topics?name=rows")
        bar = page.get_by_role("img", name=f"group {MARKUP} at 1, a trainer at")
        expect(bar.locator(".hot, .disk")).to_have_count(2)
        whole, mark = bar.bounding_box(), bar.locator(".mark").first.bounding_box()
        assert (mark["x"] - whole["x"]) / whole["width"] == pytest.approx(0.25, abs=0.01)
        look("partitions")
        follow(page, "Trainers")
        expect(row(page, MARKUP)).to_contain_text("local")
        look("trainers")
        follow(page, "Overview")
        expect(page.get_by_text("hot tier: emulated")).to_be_visible()
        expect(page.get_by_role("img", name="Throughput")).to_be_visible()
        look("overview")

    follow(page, "rows")
    follow(page, "Schema")
    expect(row(page, MARKUP)).to_contain_text("string")
    follow(page, "Records")
    page.locator("summary").first.click()
    expect(page.get_by_role("columnheader", name=MARKUP)).to_be_visible()
    look("table")
    visit(page, broker, "topics?name=clicks&tab=Records")
    expect(page.locator("summary").first).to_contain_text(f"{MARKUP} 5")
    page.get_by_role("button", name="Older").click()
    expect(page.locator("summary")).to_have_count(5)
    look("records")

    follow(page, "Groups")
    follow(page, MARKUP)
    expect(row(page, "rows").get_by_role("cell").nth(4)).to_have_text("3")
    look("group")
    follow(page, "Snapshots")
    page.get_by_role("button", name=f"Pin {MARKUP}").click()
    page.get_by_role("dialog").get_by_role("button", name="Pin").click()
    expect(row(page, MARKUP)).to_contain_text("pinned")
    look("snapshots")
    follow(page, "Brokers")
    expect(row(page, "emulated")).to_contain_text("up")
    look("brokers")
    broker.stop()
    expect(page.locator("#trouble")).to_contain_text("does not answer")


def test_on_a_phone_a_row_is_a_card_whose_cells_are_labelled(broker, wire, topic, page):
    create_topic(wire, name := topic + "x" * 100, 3)
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, broker, "topics")
    page.get_by_label("Search topics").fill(topic)
    expect(row(page, name).get_by_role("cell", name="Partitions 3")).to_be_in_viewport()
    check_on_a_phone(page, "console-topics")
    visit(page, broker, f"topics?name={name}&tab=Settings")
    expect(page.get_by_role("button", name="Change retention.ms")).to_be_visible()
    check_on_a_phone(page, "console-settings")


def test_five_thousand_partitions_are_a_page_at_a_time_and_the_theme_is_kept(start, page):
    broker = start()
    with WireConnection(broker.address) as wire:
        create_topic(wire, "wide", 5000)
    visit(page, broker, "topics")
    expect(row(page, "wide")).to_contain_text("5,000")
    follow(page, "wide")
    expect(page.get_by_role("row")).to_have_count(51)
    page.get_by_role("button", name="Next").click()
    expect(page.get_by_text("51 to 100 of 5,000")).to_be_visible()
    page.get_by_label("Go to partition").fill("4990")
    page.keyboard.press("Enter")
    expect(page.get_by_role("row")).to_have_count(11)

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_role("button", name="Light or dark").click()
    page.reload()
    expect(page.locator("body")).not_to_have_css("background-color", light)
