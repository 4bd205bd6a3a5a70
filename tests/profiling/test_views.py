"""The trace as a viewer reads it, and the report as a browser does."""

import json
import os
import shutil
import subprocess
from collections import defaultdict
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace.profiling import trace_file
from headrace.profiling.records import PipelineStage, RankProfile, Span, Transfer
from headrace.profiling.trace_events import events_of
from tests.support.commands import succeeds
from tests.support.tables import numbered, publish

TIMES = st.lists(st.integers(0, 50_000), min_size=4, max_size=4).map(sorted)
RECORDS = st.one_of(
    TIMES.map(lambda times: Transfer("all-reduce", *times, 1)),
    TIMES.map(lambda times: Span(PipelineStage.READ, *times[:2])),
)


@given(st.lists(RECORDS, max_size=30))
def test_slices_never_overlap_and_each_arrow_runs_from_a_start_to_its_wait(records):
    events = list(events_of(RankProfile(0, 1, "h", 10**18, 0, 0, 0, {}, records)))
    tracks, arrows = defaultdict(list), defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["tid"]].append((event["ts"], event["ts"] + event["dur"], event["name"]))
    for slices in tracks.values():
        assert all(a[1] <= b[0] for a, b in pairwise(sorted(slices)))
    for event in (event for event in events if event["ph"] in "sf"):
        [inside] = [n for start, end, n in tracks[event["tid"]] if start <= event["ts"] < end]
        arrows[event["id"], event["cat"], event["name"]].append((event["ph"], inside))
    transfers = sum(isinstance(record, Transfer) for record in records)
    assert list(arrows.values()) == [[("s", "start"), ("f", "wait")]] * transfers
    assert {event["tid"] for event in events if event["name"] == "thread_name"} == set(tracks)


def test_a_browser_shows_the_table_and_the_timeline_and_names_stay_text(broker, topic, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    trace, page = tmp_path / "trace.json", tmp_path / "report.html"
    publish(broker, topic, numbered(1000))
    with headrace.profile(trace):
        list(headrace.Stream(broker.address, topic, batch_size=100, transform=dict))
    assert (
        sum(
            (event["ph"], event["name"]) == ("f", "stream fetch")
            for event in json.loads(trace.read_text())["traceEvents"]
        )
        == 10
    )
    [rank] = trace_file.load([trace])
    rank.host = "<script>document.title = 'run'</script>"
    trace_file.save(trace, rank)
    succeeds("profile", trace, "--html", page)

    probe = """<script>document.body.textContent = JSON.stringify({
        title: document.title, text: document.body.innerText,
        cells: [...document.querySelectorAll("td")].map(cell => cell.textContent),
        bars: [...document.querySelectorAll("svg:last-of-type .stall")]
            .filter(bar => bar.getBoundingClientRect().width > 0).length,
        loaded: performance.getEntriesByType("resource").length,
    }).replaceAll("<", "\\\\u003c").replaceAll(">", "\\\\u003e")</script>"""
    page.write_text(page.read_text().replace("</body>", probe))
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'browser'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = [chromium, *flags, "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=90, check=True).stdout
    seen = json.loads(dom.partition("<body>")[2].partition("</body>")[0])
    assert (seen["title"], seen["loaded"], seen["bars"]) == ("Headrace profile", 0, 10)
    assert (seen["cells"][0], seen["cells"][4]) == ("stream fetch", "10")
    assert rank.host in seen["text"]
    assert "measured on CPU" in seen["text"]
