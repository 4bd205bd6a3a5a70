"""That every loader is given, and gives back, the same data."""

import json
import time

import numpy as np
import pytest

import headrace
from headrace_bench.loader.case import DatasetLocation, LoaderCase
from tests.support.commands import succeeds
from tests.support.tables import numbered, publish


@pytest.fixture
def contest(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")
    return pytest.importorskip(
        "headrace_bench.loader.contest", reason="the bench extra is not installed"
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["32px", "jpeg"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_every_loader_yields_every_sample_once(contest, broker, topic, tmp_path, name, shuffle):
    columns = contest.data.make(name, scale=1 / 64, folder=None)
    case = LoaderCase(name, batch_size=8, shuffle=shuffle)

    def samples(batches):
        pairs = (zip(batch["image"], batch["label"], strict=True) for batch in batches)
        return [
            (np.asarray(image).tobytes(), int(label)) for pair in pairs for image, label in pair
        ]

    expected = samples([case.finish(columns)])
    for number, (label, loader) in enumerate(contest.LOADERS.items()):
        place = DatasetLocation(tmp_path / str(number), broker.address, f"{topic}-{number}")
        place.folder.mkdir()
        loader.store(columns, place)
        found = samples((opened := loader(place, case)).epoch(0))
        if hasattr(opened, "close"):
            opened.close()
        assert sorted(found) == sorted(expected), label
        assert not shuffle or found != expected, label


def test_the_proxy_delays_by_at_least_its_round_trip(broker, topic):
    from headrace_bench.loader.proxy import delaying_proxy

    publish(broker, topic, numbered(10))
    with delaying_proxy([broker.port, broker.http_port], 50) as address:
        started = time.monotonic()
        [batch] = headrace.Stream(address, topic, batch_size=10, transport="network")
        assert time.monotonic() - started > 4 * 0.05  # Discovery, opening, the manifest, the read.
    assert batch["id"].tolist() == list(range(10))


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("contest")
@pytest.mark.contest
def test_the_quick_run_reports_every_loader_and_draws_a_plot(tmp_path):
    results = json.loads(
        succeeds("bench", "loader", "--quick", "--json", cwd=tmp_path, timeout=600)
    )
    assert (len(results["rows"]), len(results["events"]["formats"])) == (6, 3)
    for row in results["rows"]:
        assert len(row["loaders"]) >= 9
        assert all(figures["samples_per_s"] > 0 for figures in row["loaders"].values())
    assert len(results["comparisons"]) > 20
    assert all(each["ours"] > 0 for each in results["comparisons"] if each["unit"] != "MB")
    assert (tmp_path / "headrace-loader.png").read_bytes().startswith(b"\x89PNG")
    assert not list(tmp_path.glob("headrace-bench-*"))
