"""A back end on S3 that is throttled or refuses, and files that need large parts."""

import socket
from collections import Counter

import pytest
from msgspec.structs import replace

from headrace.units import GIB
from headrace_flow.errors import FlowStoreUnavailable
from headrace_flow.processors import attempt
from headrace_flow.processors.local import LocalProcessor
from headrace_flow.store import backends
from headrace_flow.store import s3 as s3_backend
from tests.flow.workspace import ran, sh
from tests.support.s3_proxy import ACCESS_DENIED, SLOW_DOWN, s3_proxy

STEPS = {
    "a": sh("echo small > out/x; seq 300000 > out/large", out=["x", "large"]),
    "b": sh("cat in/i > out/x; wc -l < in/l >> out/x", needs={"i": "a.x", "l": "a.large"}),
}


@pytest.fixture
def proxy(workspace, s3, seaweed):
    with s3_proxy(seaweed.address) as proxy:
        workspace.do("store", "migrate", s3[0], "--endpoint", proxy.endpoint)
        workspace.write(**STEPS)
        yield proxy


def refusing(times, kind_of):
    """Answer SlowDown to the first requests of each kind that `kind_of` names."""
    seen = Counter()

    def refusal_of(request):
        seen[kind := kind_of(request)] += 1
        return SLOW_DOWN if kind and seen[kind] <= times else None

    return refusal_of


def test_a_run_waits_out_slow_down(workspace, proxy):
    def kind_of(request):
        return "part" if "partNumber" in request.path else request.command.replace("POST", "")

    proxy.refusal_of = refusing(3, kind_of)  # That is all of obstore's usual attempts.
    report = workspace.run()
    assert (workspace.output(report, "b.x").split(), workspace.stored_files()) == (
        ["small", "300000"],
        [],
    )
    assert report["steps"]["a"]["attempts"] == report["steps"]["b"]["attempts"] == 1


def test_outputs_that_s3_refuses_stay_in_the_stores_folder_until_migrated(workspace, proxy, s3):
    proxy.refusal_of = lambda request: ACCESS_DENIED
    report = workspace.run()
    assert workspace.output(report, "b.x").split() == ["small", "300000"]
    assert "keeping the outputs in" in workspace.log(report, "a")
    proxy.refusal_of = lambda request: None
    assert workspace.ask("store", "migrate", s3[0], "--endpoint", proxy.endpoint)["files"] == 3
    assert (ran(workspace.run()), workspace.stored_files()) == ([], [])


def test_a_worker_without_the_stores_folder_keeps_outputs_until_s3_is_back(
    workspace, proxy, monkeypatch
):
    start, absent = LocalProcessor.start, backends.Location(str(workspace.folder / "absent"))
    monkeypatch.setattr(
        LocalProcessor,
        "start",
        lambda self, task, host: start(self, replace(task, fallback=absent), host),
    )
    monkeypatch.setattr(s3_backend, "PATIENCE_S", 0)
    monkeypatch.setattr(attempt, "_STORE_AGAIN_AFTER_S", 0)
    workspace.write(a=sh("echo small > out/x"))
    proxy.refusal_of = refusing(3, lambda request: request.command == "PUT")
    report = workspace.run()
    assert "keeping the outputs, and trying again" in workspace.log(report, "a")
    assert (workspace.output(report, "a.x"), report["steps"]["a"]["attempts"]) == ("small\n", 1)


def test_a_file_of_200_gib_is_cut_into_no_more_parts_than_s3_takes(workspace, proxy):
    with (path := workspace.folder / "sparse").open("wb") as file:
        file.truncate(200 * GIB)
    part_sizes = []

    def refuse_parts(request):
        if "partNumber" in request.path:
            part_sizes.append(request.size_bytes)
            return ACCESS_DENIED
        return None

    proxy.refusal_of = refuse_parts
    with workspace.store() as store, pytest.raises(FlowStoreUnavailable, match="403"):
        backends.upload(store.blobs.location, "0" * 64, path, writer="0")
    assert 200 * GIB / min(part_sizes) <= 10_000


def test_a_large_file_moves_from_one_bucket_to_another(workspace, s3):
    workspace.do("store", "migrate", *s3)
    workspace.write(a=sh("yes | head -c 30000000 > out/x"))
    report = workspace.run()
    assert workspace.ask("store", "migrate", f"{s3[0]}/new", *s3[1:])["files"] == 1
    assert len(workspace.output(report, "a.x")) == 30_000_000


def test_an_endpoint_that_never_answers_is_reported_and_not_waited_for(workspace, s3, monkeypatch):
    monkeypatch.setattr(s3_backend, "PATIENCE_S", 10**6)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(FlowStoreUnavailable, match="refused"):
            workspace.do("store", "migrate", s3[0], "--endpoint", endpoint)
