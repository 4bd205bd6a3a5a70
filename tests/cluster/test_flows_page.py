"""The flows page, with TLS, for a flow whose topic is on three brokers."""

import pytest
from playwright.sync_api import expect

from tests.flow.server import box, confirm
from tests.flow.site import Site, serving
from tests.flow.test_topics import COUNT
from tests.flow.workspace import sh
from tests.support.clusters import create_on, placement
from tests.support.commands import eventually
from tests.support.tables import numbered, publish


@pytest.fixture
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("flows")) as shared:
        yield Site(*shared, project="counting")


def test_a_model_leads_to_its_rows_and_is_reproduced_after_their_leader_is_killed(cluster, site):
    workspace, page = site.workspace, site.page
    asked, leader, _ = cluster.brokers.values()
    create_on(asked, "t", [1, 2, 0], [2, 0, 1])
    for partition in (0, 1):
        publish(asked, "t", numbered(10), partition=partition)
    count = {"run": ["python", "-c", COUNT, "{in.rows}", "{out.x}"], "out": ["x"]}
    workspace.write(
        {"project": site.project, "broker": asked.address},
        count=count | {"in": {"rows": "topic:t"}},
        model=sh("cat in/n | tee out/x", needs={"n": "count.x"}),
    )
    first = workspace.run()

    def model_of(id, *, rows, offsets):
        """Check the rows that a run's model saw, and return the snapshot that it leads to."""
        expect(page.get_by_role("heading", level=1)).to_have_text(f"counting / run {id}")
        expect(page.get_by_role("status")).to_have_text("succeeded")
        box(page, "model").click()
        expect(page.get_by_role("log")).to_have_text(str(rows))
        snapshot = workspace.ask("show", id)["topics"]["t"]["snapshot"]
        expect(page.locator(".sources li")).to_have_text(
            f"topic:t{rows} rows, snapshot {snapshot}, offsets {offsets}Read by count"
        )
        return snapshot

    publish(asked, "t", numbered(5), partition=0)
    site.open_runs()
    page.reload()
    confirm(page, "Start", "Start")
    newer = model_of(2, rows=25, offsets="0 to 2; 0 to 1")

    leader.kill()
    eventually(lambda: placement(asked, "t").leader_id in (0, 2))
    site.open("run", id=first["id"])
    confirm(page, "Reproduce", "Reproduce run")
    expect(page.locator(".verdict")).to_have_text("no output differs")
    older = model_of(3, rows=20, offsets="0 to 1; 0 to 1")
    assert older == first["topics"]["t"]["snapshot"]

    site.open("compare", runs="2,3")
    expect(site.row("topic:t").get_by_role("cell")).to_have_text(
        [f"25 rows, {newer}", f"20 rows, {older}"]
    )
