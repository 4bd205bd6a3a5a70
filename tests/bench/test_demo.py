import os
import re
from pathlib import Path

from tests.support.commands import succeeds


def test_the_demo_beats_its_baseline_and_cleans_up(tmp_path):
    before = set(Path("/dev/shm").glob("headrace-*"))
    output = succeeds("demo", env=os.environ | {"TMPDIR": str(tmp_path)})
    assert "336,776 flights" in output
    hot, disk = map(float, re.findall(r"(?:hot tier|disk) +([\d.]+) MiB", output))
    assert 0 < hot < disk
    model, baseline = map(float, re.findall(r"([\d.]+) minutes", output))
    assert model < baseline / 1.5
    assert not list(tmp_path.iterdir())
    assert set(Path("/dev/shm").glob("headrace-*")) <= before
