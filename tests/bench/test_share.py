import json
import math

import pytest

from tests.support.commands import succeeds


@pytest.mark.timeout(600)
@pytest.mark.contest
def test_the_quick_run_trains_real_models_and_labels_its_devices(torch, tmp_path):
    pytest.importorskip("matplotlib", reason="the bench extra is not installed")
    results = json.loads(succeeds("bench", "share", "--quick", "--json", cwd=tmp_path, timeout=600))
    devices = {"GPU"} if torch.cuda.is_available() else {"CPU", "simulated"}
    assert {(r["model"], r["device"], r["feed"], r["trainers"]) for r in results["rows"]} == {
        (model, device, feed, trainers)
        for model in ("clicks", "CNN")
        for device in devices
        for feed in ("Kafka consumer", "Stream")
        for trainers in (1, 2, 4)
    }
    for row in results["rows"]:
        assert len(row["slowdowns"]) == row["trainers"]
        assert 0 < row["stall_share"] < 1
        assert row["cost_per_million"] == pytest.approx(3 / 3600 / row["samples_per_s"] * 1e6)
        if row["device"] == "simulated":
            assert 0 < row["utilisation"] < 1.1
        else:
            assert row["loss"] < math.log(2 if row["model"] == "clicks" else 10)  # Beats guessing.
    assert (tmp_path / "headrace-share.png").read_bytes().startswith(b"\x89PNG")
    assert not list(tmp_path.glob("headrace-bench-*"))
