"""What a profile holds, and the table that is made of it. Sleeps stand in for a model's work."""

import json
import os
import subprocess
import sys
import time
import tracemalloc
from dataclasses import make_dataclass
from itertools import islice, repeat

import numpy as np
import pytest

import headrace
from headrace.profiling import session, trace_file
from headrace.profiling.probes import size_of
from headrace.profiling.recorder import MAX_RECORDS
from headrace.profiling.records import COPY, FETCH, Gpu, RankProfile, Totals
from headrace.units import GIB, parse_rate
from tests.support.commands import eventually, fails, succeeds
from tests.support.profiles import report, rows_of, run_ranks
from tests.support.tables import ids_of, numbered, publish


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.json"


@pytest.fixture
def open_stream(broker, topic):
    publish(broker, topic, numbered(1000))
    return lambda **options: headrace.Stream(broker.address, topic, batch_size=100, **options)


def made_up(rank, host, totals, gpu=None):
    return RankProfile(rank, 4, host, 0, time.time_ns(), 0, 10**9, totals, [], "network", 1e9, gpu)


def test_the_table_follows_its_definitions_over_all_ranks(tmp_path):
    for rank in range(4):
        totals = {
            FETCH: Totals(10, (rank + 1) * 10**7, 2 * 10**8, 10**7),
            "all-reduce": Totals(5, 5 * 10**7, 0, 500),
        }
        trace_file.save(tmp_path, made_up(rank, f"host-{rank // 2}", totals))
    gradients, fetches = report(tmp_path)["transfers"]
    assert fetches == {
        "name": FETCH,
        "stall_ms": 2.5,
        "slack_ms": 20,
        "observed_ms": 22.5,
        "occurrences": 40,
        "total_stall_ms": 100,
        "size_bytes": 1e6,
        "required_bytes_per_s": 5e7,
        "ranks_per_host": 2,
        "link_bytes_per_s": 1e9,
    }
    assert (gradients["total_stall_ms"], gradients["required_bytes_per_s"]) == (200, None)
    assert "10.0% of" in succeeds("profile", tmp_path)
    assert "80.0% of" in succeeds("profile", tmp_path, "--link-rate", "1Gbit/s")


@pytest.mark.parametrize(
    ("stall_share", "peak_gib", "trainers"), [(0.02, 1, 1), (0.5, 1, 2), (0.66, 1, 3), (0.8, 7, 2)]
)
def test_as_many_trainers_fit_as_time_and_memory_allow(trace, stall_share, peak_gib, trainers):
    totals = {FETCH: Totals(1, int(stall_share * 1e9), 1, 1)}
    trace_file.save(trace, made_up(0, "h", totals, Gpu("some card", 16 * GIB, peak_gib * GIB)))
    fit = report(trace)["fit"]
    assert fit["trainers"] == trainers
    assert "some card" in fit["summary"]


def test_every_batch_is_a_fetch_and_the_trainers_work_is_slack(open_stream, trace):
    with headrace.profile(trace):
        for _ in open_stream():
            time.sleep(0.01)
    found = report(trace)
    [row] = found["transfers"]
    assert (row["name"], row["occurrences"], row["size_bytes"]) == (FETCH, 10, 1600)
    assert row["slack_ms"] >= 9  # The first has none.
    assert "CPU run" in found["fit"]["summary"]


def test_only_what_began_and_ended_inside_counts(open_stream, trace):
    batches = iter(open_stream())
    next(batches)
    with headrace.profile(trace):
        assert len(list(islice(batches, 4))) == 4
    list(batches)
    assert rows_of(trace)[FETCH]["occurrences"] == 3


@pytest.mark.usefixtures("torch")
def test_copies_to_the_device_are_recorded_and_batches_are_unchanged(open_stream, trace):
    with headrace.profile(trace):
        profiled = ids_of(open_stream(format="torch", device="cpu", shuffle=True))
    assert profiled == ids_of(open_stream(shuffle=True))
    row = rows_of(trace)[COPY]
    assert (row["occurrences"], row["size_bytes"]) == (10, 1600)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("watched", [False, True])
def test_a_dataloader_is_counted_once(torch, open_stream, trace, workers, watched):
    loader = torch.utils.data.DataLoader(open_stream(format="torch"), None, num_workers=workers)
    with headrace.profile(trace) as profile:
        list(profile.watch(loader) if watched else loader)
    found = report(trace)
    assert found["transfers"][0]["occurrences"] == 10
    assert "loader" in found["diagnosis"]["shares"]


def test_any_kind_of_batch_is_profiled_and_moved(torch, open_stream, trace):
    kind = make_dataclass("Batch", ["x"], frozen=True)
    with headrace.profile(trace):
        assert len(list(open_stream(format="torch", transform=lambda b: b["id"].to_sparse()))) == 10
        moved = open_stream(format="torch", device="meta", transform=lambda b: kind(b["id"]))
        assert all(batch.x.is_meta for batch in moved)


def test_a_launcher_that_only_opens_a_stream_leaves_the_trace_alone(
    open_stream, broker, topic, tmp_path
):
    script = "import headrace, sys; headrace.Stream(*sys.argv[1:], batch_size=1)"
    run_ranks(1, script, broker.address, topic, folder=tmp_path, env={"HEADRACE_PROFILE": "t.json"})
    assert not (tmp_path / "t.json").exists()


def test_memory_is_bounded_and_the_totals_stay_whole(trace, monkeypatch):
    monkeypatch.setattr(session, "_SAVE_EVERY_S", 3600)  # On a slow host, a save would be counted.
    with headrace.profile(trace) as profile:
        batches = profile.watch(repeat(b"x"))
        tracemalloc.start()
        sizes = []
        for _ in range(3):
            assert sum(1 for _ in islice(batches, MAX_RECORDS)) == MAX_RECORDS
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[2] < 1.1 * sizes[0]
    [rank] = trace_file.load([trace])
    assert (len(rank.records), rank.totals[FETCH].occurrences) == (MAX_RECORDS, 3 * MAX_RECORDS)


def test_a_trace_is_written_when_training_fails(open_stream, trace):
    with pytest.raises(ZeroDivisionError), headrace.profile(trace):
        [1 / 0 for _ in open_stream()]
    assert rows_of(trace)[FETCH]["occurrences"] == 1


_PLAIN = "import headrace, sys; list(headrace.Stream(*sys.argv[1:], batch_size=100, snapshot='s'))"


@pytest.mark.parametrize("target", ["trace.json", "traces/"])
def test_the_variable_profiles_ranks_that_share_a_path(
    open_stream, broker, topic, tmp_path, target
):
    run_ranks(2, _PLAIN, broker.address, topic, folder=tmp_path, env={"HEADRACE_PROFILE": target})
    found = report(tmp_path / target)
    assert [rank["rank"] for rank in found["ranks"]] == [0, 1]
    assert found["transfers"][0]["occurrences"] == 10


def test_another_runs_ranks_are_not_merged_in(trace):
    old = made_up(1, "h", {FETCH: Totals(1, 1, 1, 1)})
    old.saved -= 86_400 * 10**9
    trace_file.save(trace, old)
    trace_file.save(trace, made_up(0, "h", old.totals))
    assert [rank.rank for rank in trace_file.load([trace])] == [0]


def test_a_killed_trainer_leaves_a_trace(open_stream, broker, topic, trace):
    script = f"import headrace.profiling.session as s; s._SAVE_EVERY_S = 0.05; {_PLAIN}; input()"
    command = [sys.executable, "-c", script, broker.address, topic]
    env = os.environ | {"HEADRACE_PROFILE": str(trace)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=env) as trainer:
        try:
            eventually(lambda: trace.exists() and trace.read_text().count('"wait"') == 11)
        finally:
            trainer.kill()
    assert rows_of(trace)[FETCH]["occurrences"] == 10


def test_what_is_no_trace_of_one_job_is_refused_with_the_cause(trace, tmp_path):
    assert "No such file" in fails("profile", trace)
    with headrace.profile(trace):
        pass
    assert "no transfer" in fails("profile", trace)
    assert "overwrite" in fails("profile", trace, "--html", trace)
    assert "is not a rate" in fails("profile", trace, "--link-rate", "10")
    whole, other = trace.read_text(), tmp_path / "other.json"
    for text, cause in [
        (whole, "both hold rank 0"),
        (whole[:-20], "not a whole Headrace trace"),
        (json.dumps({"traceEvents": []}), "not a whole Headrace trace"),
        (whole.replace('"version":1', '"version":2'), "version 2"),
    ]:
        other.write_text(text)
        assert cause in fails("profile", trace, other)
    with pytest.raises(headrace.InvalidArgument, match="cannot write a trace"):
        headrace.profile(trace / "under-a-file.json")


@pytest.mark.parametrize(
    ("text", "rate"),
    [("8Gbit/s", 1e9), ("8Gb/s", 1e9), ("8 Gbps", 1e9), ("8GB/s", 8e9), ("1KiB/s", 1024)],
)
def test_rates_tell_bits_from_bytes(text, rate):
    assert parse_rate(text) == rate


def test_a_batchs_size_counts_what_its_objects_hold():
    batch = {"x": np.zeros((10, 3), np.float32), "jpeg": np.array([b"12345"] * 10, object)}
    assert size_of(batch) == size_of((batch["x"], list(batch["jpeg"]), None)) == 170
