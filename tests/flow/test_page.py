"""What the flows page shows, in Chromium, and that the commands and the API say the same.

The tests share a store, a server with TLS, and a browser. Each has a project of its own.
"""

import re
from contextlib import closing
from uuid import uuid4

import pytest
from playwright.sync_api import expect

import headrace
from headrace_flow.store.collection import collect
from headrace_flow.store.index import now_ms
from tests.flow.server import MARKUP, box
from tests.flow.site import Site, serving
from tests.flow.workspace import finished, sh, statuses
from tests.support.browser import click_twice
from tests.support.commands import eventually
from tests.support.tables import numbered, publish

SEED = 1234567890123456789
TRAIN = (
    "echo {param.rate} > out/x; for n in 1 2 3; do "
    """echo '{"epoch": '$n', "loss": '$((6 / n * {param.rate}))', "tokens": 1234567}'; """
    "done > metrics.json"
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("flows")) as shared:
        yield shared


@pytest.fixture
def site(shared):
    return Site(*shared, project=f"project-{uuid4().hex[:6]}")


def test_a_reproduction_claims_only_what_it_has_compared(site):
    workspace, server, page = site.workspace, site.server, site.page
    broken, drift = workspace.folder / "broken", workspace.folder / "drift"
    site.write(a=workspace.gated(f"[ ! -e {broken} ] && cat {drift} > out/x"))
    drift.write_text("one")
    workspace.gate.touch()
    first = workspace.run()["id"]

    def says(id, result, text):
        site.open("run", id=id)
        page.reload()
        expect(page.locator(".verdict")).to_have_text(text)
        assert server.call("GET", f"runs/{id}")["verdict"] == {"result": result, "text": text}
        assert text in workspace.do("show", id)
        assert text in workspace.do("list", "--project", site.project)

    workspace.gate.unlink()
    again = server.call("POST", f"runs/{first}/reproduce")["id"]
    workspace.started(2)
    says(again, "pending", "0 of 1 step compared so far")
    workspace.do("cancel", again)
    says(again, "unknown", "only 0 of 1 step compared")
    expect(box(page, "a")).to_contain_text("cancelled")
    expect(page.locator("main")).not_to_contain_text("failed")
    assert workspace.ask("show", again)["counts"] == {"cancelled": 1}

    workspace.gate.touch()
    broken.touch()
    workspace.ask("resume", again, fails=True)
    says(again, "unknown", "only 0 of 1 step compared")
    broken.unlink()
    workspace.ask("resume", again)
    drift.write_text("two")
    differing = workspace.ask("reproduce", first, fails=True)["id"]
    compared = workspace.do("compare", first, differing)
    assert f"Run {differing} is a reproduction of {first}: 1 step differs." in compared
    assert re.search(rf"outputs +a\.x +\w+ +\w+ \(differs from run {first}\)", compared)
    assert "a.x" not in workspace.do("compare", first, again)
    site.open("compare", runs=f"{first},{again},{differing}")
    expect(page.locator(".verdict")).to_have_text(["no output differs", "1 step differs"])
    expect(site.row("a.x").get_by_role("cell").last).to_contain_text(f"differs from run {first}")
    site.photograph("flow-compare-reproductions")

    workspace.do("delete", first)
    says(again, "same", "no output differs")
    says(differing, "differs", "1 step differs")
    expect(page.locator("main")).to_contain_text(f"run {first} (deleted)")
    expect(page.get_by_label("Problems")).to_have_text("a differs in x")


def test_runs_fit_a_laptop_and_neither_a_verdict_nor_a_label_is_cut(site):
    workspace, page = site.workspace, site.page
    params = {"minimum_area": 0, "learning_rate": 1, "steps": 50, "rate": 1}
    site.write(train=sh(TRAIN, param=params, minimize="loss"))
    first = workspace.run()["id"]
    changes = ["--set=train.minimum_area=100", "--set=train.steps=200"]
    second = workspace.run(*changes, "--grid=train.learning_rate=1000,2000,3000")["id"]
    workspace.do("reproduce", first)
    size, table, verdict = page.viewport_size, page.locator(".scroll"), page.locator(".verdict")
    site.open_runs()
    expect(verdict).to_have_text("no output differs")
    site.photograph("flow-list-verdict")
    for width in (390, 770, 1000, 1280):
        page.set_viewport_size({"width": width, "height": 860})
        for scrolled_px in (0, 60, 10_000):
            table.evaluate("(e, px) => e.scrollLeft = px", scrolled_px)
            expect(verdict).to_be_in_viewport(ratio=1)
    assert table.evaluate("e => e.scrollWidth <= e.clientWidth")

    site.open("compare", runs=f"{first},{second},{second + 1}")
    label = page.get_by_role("rowheader").get_by_text("train.learning_rate", exact=True)
    assert label.bounding_box()["height"] < 25
    page.set_viewport_size(size)


def test_a_comparison_names_any_point_of_a_sweep_that_did_not_reproduce(site):
    workspace = site.workspace
    script = TRAIN + "; [ {param.rate} != 2 ] || echo $$ > out/x"
    site.write(train=sh(script, grid={"rate": [1, 2, 3]}, minimize="loss"))
    first = workspace.run()["id"]
    again = workspace.ask("reproduce", first, fails=True)
    assert again["status"] == "succeeded"
    outputs = workspace.ask("compare", first, again["id"])["outputs"]
    assert {row["name"]: row["differs"] for row in outputs} == {
        "train[rate=1].x": False,
        "train[rate=2].x": True,
    }


def test_long_numbers_keep_their_digits_when_shown_and_when_edited(site):
    workspace, page = site.workspace, site.page
    script = """echo '{"tokens": 1234567, "drawn": {param.seed} }' > metrics.json"""
    site.write(a=sh(script, out=[], grid={"seed": [SEED, SEED + 1]}, param={"rate": 1.0}))
    report, name = workspace.run(), f"a[seed={SEED}]"
    assert report["steps"][name]["metrics"] == {"tokens": 1234567, "drawn": SEED}
    assert f"tokens = 1234567; drawn = {SEED}" in workspace.do("show", report["id"])
    site.open("run", id=report["id"], step=name)
    for term, text in {"seed": SEED, "rate": "1.0", "tokens": 1234567, "drawn": SEED}.items():
        expect(page.locator(f"dt:text-is('{term}') + dd")).to_have_text(str(text))
    expect(site.row(name).get_by_role("cell").nth(3)).to_have_text(str(SEED))

    page.get_by_role("button", name="Clone").click()
    seeds = page.get_by_role("textbox", name="a.seed")
    seeds.fill(seeds.input_value().replace("]", ", 7]"))
    seeds.press("Enter")
    expect(box(page, "a[seed=7]")).to_be_visible()
    assert statuses(site.server.ended(report["id"] + 1)) == {
        name: "cached",
        f"a[seed={SEED + 1}]": "cached",
        "a[seed=7]": "ran",
    }


def test_a_missing_log_says_why_it_is_missing(site):
    workspace = site.workspace
    site.write(ttl="1h", a=sh("echo soon gone", out=[]))
    expired = workspace.run()["id"]
    site.write(
        a=sh("echo made elsewhere", out=[]), quiet=sh("false"), b=sh("true", needs={"i": "quiet.x"})
    )
    maker, cached = (workspace.run(fails=True)["id"] for _ in range(2))
    with workspace.store() as store:
        collect(store.index, store.blobs, now_ms=now_ms() + 7_200_000)
    workspace.do("delete", maker)
    for id, step, reason in [
        (expired, "a", "Its log has expired."),
        (cached, "a", f"Its log was deleted with run {maker}."),
        (cached, "quiet", "It has printed nothing."),
        (cached, "b", "It did not run."),
    ]:
        site.open("run", id=id, step=step)
        expect(site.page.locator(".panel .empty")).to_have_text(reason)
        assert site.server.call("GET", f"runs/{id}/log?step={step}")["absent"] == reason
    assert workspace.said("logs", expired, "a") == "Its log has expired.\n"


def test_files_of_one_name_are_separate_flows_and_each_starts_its_own(site):
    workspace, server, page = site.workspace, site.server, site.page
    for folder in ("cats", "dogs"):
        (file := workspace.folder / folder / "flow.toml").parent.mkdir()
        site.write(file, a=sh(f"echo {folder} > out/x"))
        last = workspace.ask("run", file)["id"]
    site.open("")
    expect(site.row("cats/flow.toml")).to_be_visible()
    site.photograph("flow-projects")
    click_twice(page.get_by_role("button", name="Start cats/flow.toml"))
    expect(page.locator("dialog")).to_have_count(1)
    expect(page.get_by_role("dialog")).to_contain_text(str(workspace.folder / "cats/flow.toml"))
    page.get_by_role("dialog").get_by_role("button", name="Start").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"cats/flow.toml / run {last + 1}")
    assert workspace.output(server.ended(last + 1), "a.x") == "cats\n"
    page.get_by_role("heading", level=1).get_by_role("link").click()
    expect(page.locator("tbody label")).to_have_text([f"Run {last + 1}", f"Run {last - 1}"])
    assert [run["id"] for run in workspace.ask("list", "--flow=dogs/flow.toml")] == [last]
    site.open("flow", flow="dogs/flow.toml", project=site.project, before=last)
    expect(page.locator(".empty")).to_have_text("There are no older runs.")

    by_name = {"project": site.project, "flow": "flow"}
    assert "2 flows are called 'flow'" in server.call("POST", "runs", by_name, 400)["error"]
    file.unlink()
    assert (
        server.ended(server.call("POST", "runs", by_name)["id"])["flow_label"] == "cats/flow.toml"
    )


def test_runs_are_listed_and_compared_by_what_differs(site):
    workspace, page = site.workspace, site.page
    site.write(train=sh(TRAIN, param={"rate": 1, "depth": 3, "note": "plain"}, minimize="loss"))
    one = workspace.run()["id"]
    two = workspace.run("--grid=train.rate=5,4", f"--set=train.note={MARKUP}")["id"]
    site.open_runs()
    headings = ["train.rate", "train.note", "train.loss", "train.tokens"]
    expect(page.get_by_role("columnheader")).to_have_text(
        ["Run", "Status", *headings, "Started", "Took"]
    )
    expect(site.row(f"Run {two}").locator(".value")).to_have_text(
        ["[5, 4]", MARKUP, "8", "1234567"]
    )
    assert "train.rate = 1; train.note = plain" in (
        listed := workspace.do("list", "--project", site.project)
    )
    assert "train.loss = 2; train.tokens = 1234567" in listed

    for id in (one, two):
        page.get_by_label(f"Compare run {id}").check()
    three = workspace.run()["id"]
    expect(page.get_by_label(f"Compare run {three}")).not_to_be_checked()
    expect(page.get_by_label(f"Compare run {one}")).to_be_checked()
    site.photograph("flow-list")
    page.get_by_role("button", name="Compare").click()
    expect(site.row("train.loss").get_by_role("cell")).to_have_text(["2", "8"])
    expect(site.row("train.note").get_by_role("cell")).to_have_text(["plain", MARKUP])
    expect(page.get_by_role("figure", name="loss")).to_contain_text(f"Run {one}: 2Run {two}: 8")
    expect(site.row("train.depth")).to_have_count(0)
    site.photograph("flow-compare")
    page.get_by_label("Show what is the same").check()
    expect(site.row("train.depth").get_by_role("cell")).to_have_text(["3", "3"])
    assert page.locator("main img").count() == 0

    text = workspace.do("compare", one, two)
    assert ["metrics", "train.loss", "2", "8"] in map(str.split, text.splitlines())
    assert ("train[rate=4]" in text, "train.depth" in text) == (True, False)
    assert "train.depth" in workspace.do("compare", one, two, "--all")
    assert workspace.ask("compare", one, two) == site.server.call(
        "GET", f"compare?runs={one},{two}"
    )
    with pytest.raises(headrace.InvalidArgument, match="from 2 to 50 different runs"):
        workspace.do("compare", one, one)


def test_a_comparison_shows_the_points_that_failed_in_a_run_that_succeeded(site):
    workspace, page = site.workspace, site.page
    script = TRAIN + "; [ {param.rate} != {param.broken} ] || ! echo diverged"
    sweep = {"grid": {"rate": [1, 2]}, "minimize": "loss", "max_failures": 1}
    site.write(train=sh(script, param={"broken": 1}, **sweep))
    changes = [[], ["--set=train.broken=0"], ["--grid=train.rate=2,3"]]
    ids = [workspace.run(*each)["id"] for each in changes]
    reason = workspace.ask("show", ids[0])["steps"]["train[rate=1]"]["reason"]
    text = workspace.do("compare", *ids)
    lines = [re.split(" {2,}", line.strip()) for line in text.splitlines()]
    assert ["failures", "train[rate=1]", f"failed: {reason}", "ran", "-"] in lines
    assert ["best", "train", "train[rate=2]", "train[rate=1]", "train[rate=2]"] in lines
    assert workspace.ask("compare", *ids[1:])["failures"] == []

    site.open("compare", runs=",".join(map(str, ids)))
    cells = site.row("failed:").get_by_role("cell")
    expect(cells).to_have_text([f"failed: {reason}", "ran", "\N{EN DASH}"])
    site.photograph("flow-compare-failures")
    cells.first.get_by_role("link").click()
    expect(page.get_by_role("log")).to_have_text("diverged\n")


def test_a_sweep_is_ranked_by_a_metric_chosen_before_it_or_after(site):
    workspace, page = site.workspace, site.page
    site.write(train=sh(TRAIN, param={"rate": 1}))
    id = workspace.run()["id"] + 1
    site.open_runs()
    page.reload()
    page.get_by_role("button", name="Start").click()
    page.get_by_role("textbox", name="train.rate").fill("2, 3, 1")
    page.get_by_label("Sweep train.rate").check()
    page.get_by_label("Rank a sweep by").fill("train.loss")
    site.photograph("flow-start")
    page.get_by_role("dialog").get_by_role("button", name="Start").click()
    ranked = page.locator("tbody").get_by_role("link")
    expect(ranked).to_have_text([f"train[rate={n}]" for n in (1, 2, 3)])
    assert workspace.output(site.server.ended(id), "train.x") == "1\n"

    id = workspace.run("--grid=train.rate=2,3,1")["id"]
    site.open("run", id=id)
    page.get_by_label("Rank train by").select_option(label="the most loss")
    expect(ranked).to_have_text(most_first := [f"train[rate={n}]" for n in (3, 2, 1)])
    assert "--minimize train.METRIC" in workspace.do("show", id)
    assert (
        workspace.ask("show", id, "--maximize=train.loss")["rankings"]["train"]["steps"]
        == most_first
    )


def test_a_failure_is_linked_from_the_top_and_a_model_leads_to_its_data(site, broker, topic):
    workspace, page = site.workspace, site.page
    (workspace.folder / "rows.csv").write_text("1,2\n")
    publish(broker, topic, numbered(10))
    rates = [n / 100_000 for n in range(11, 19)]
    script = """echo '{"loss": {param.learning_rate} }' | tee out/x > metrics.json; """
    site.write(
        prepare=sh("cp in/d.csv out/x", needs={"d": "file:rows.csv", "t": f"topic:{topic}"}),
        train=sh(
            script + r"[ {param.learning_rate} != 0.00018 ] || ! printf '1\r\033[31mboom\n'",
            needs={"i": "prepare.x"},
            grid={"learning_rate": rates, "weights": ["/a/long/path/to/some/weights/small.bin"]},
            minimize="loss",
            max_failures=1,
        ),
        best=sh("cp in/m out/x", needs={"m": "best:train.x"}),
    )
    assert "]:\n  boom\n" in workspace.said("run", workspace.file, "--broker", broker.address)
    site.open("run", id=workspace.ask("list")[0]["id"])
    values = page.locator(".setting:has-text('learning_rate') b")
    expect(values).to_have_text(list(map(str, rates)))
    assert values.evaluate_all(
        "all => all.every(b => b.offsetLeft + b.scrollWidth <= b.offsetParent.clientWidth)"
    )
    expect(page.get_by_role("status")).to_have_text("succeeded")
    expect(problems := page.get_by_label("Problems")).to_be_in_viewport()
    problems.get_by_role("link", name="train[learning_rate=0.00018").click()
    expect(page.get_by_role("log")).to_have_text("boom\n")
    expect(page.get_by_role("log")).to_be_in_viewport()
    site.photograph("flow-failure")

    box(page, "best").click()
    expect(page.get_by_role("heading", name="best ran")).to_be_visible()
    snapshot = workspace.ask("show", workspace.ask("list")[0]["id"])["topics"][topic]["snapshot"]
    sources = ["file:rows.csv4 B", f"topic:{topic}10 rows, snapshot {snapshot}, offsets 0 to 1"]
    expect(data := page.locator(".sources li")).to_contain_text(sources)
    data.last.get_by_role("link", name="prepare").click()
    expect(page.get_by_role("heading", name="prepare ran")).to_be_visible()


def test_a_running_step_is_plotted_and_its_log_follows_until_it_is_scrolled(site):
    workspace, page = site.workspace, site.page
    update = """echo '{"step": %d, "loss": %s}' >> metrics.json; """
    feed = workspace.folder / "feed"
    feed.write_text("".join(f"line {n}\n" for n in range(20_000)) + "\r\x1b[32m10%\r90%\x1b[0m")
    wait = f"until [ -e {workspace.gate} ]; do sleep 0.02; done; "
    script = f"tail -s 0.02 -n +1 -f {feed} & " + update % (10, 9) + update % (20, 4.5) + wait
    site.write(a=sh(script + update % (30, 0.25) + "kill $!", out=[]))
    running = workspace.spawn_run()
    eventually(lambda: workspace.ask("list", "--project", site.project))
    site.open("run", id=workspace.ask("list")[0]["id"], step="a")
    log, chart = page.get_by_role("log"), page.get_by_role("figure", name="loss")

    def prints(text):
        with feed.open("a") as file:
            file.write(text)

    def shows_end(text):
        expect(log).to_have_text(re.compile(f"{text}\\n$"))
        eventually(lambda: log.evaluate("e => e.scrollHeight - e.scrollTop - e.clientHeight < 2"))

    shows_end(r"line 19999\n90%")
    expect(chart.locator(".across span")).to_have_text(["10", "step", "20"])
    prints("\r100%\n" + "more\n" * 50)
    shows_end(r"line 19999\n100%(\nmore){50}")
    site.photograph("flow-live")

    log.evaluate("e => e.scrollTop = 100")
    expect(follow := page.get_by_role("button", name="Follow")).to_be_visible()
    prints("last\n")
    eventually(lambda: workspace.log(workspace.ask("list")[0], "a").endswith("last\n"))
    workspace.gate.touch()
    expect(chart.locator("figcaption")).to_have_text("loss0.25")
    assert (log.evaluate("e => e.scrollTop"), "last" in log.inner_text()) == (100, False)
    page.get_by_role("button", name="Show earlier lines").click()
    expect(log).to_contain_text("line 11000")
    follow.click()
    shows_end("last")
    curves = site.server.call("GET", f"runs/{finished(running)['id']}/metrics?step=a")["curves"]
    assert curves["loss"]["points"] == [[10, 9], [20, 4.5], [30, 0.25]]


def test_a_new_tab_is_signed_in_until_the_user_signs_out(site):
    page = site.page
    with page.context.expect_page() as opened:
        page.evaluate("url => window.open(url, '_blank', 'noopener')", site.server.url)
    with closing(opened.value) as tab:
        expect(tab.get_by_role("heading", name="Projects")).to_be_visible()
        tab.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
    page.goto(site.server.link)
