import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.commands import eventually, succeeds


def test_the_demo_beats_its_baseline_and_cleans_up(tmp_path):
    with ThreadPoolExecutor() as threads:
        demo = threads.submit(succeeds, "demo", env=os.environ | {"TMPDIR": str(tmp_path)})
        [run] = eventually(lambda: list(tmp_path.glob("*/data/run.json")))
        hot_folder = Path(json.loads(run.read_text())["hot_folder"])
        output = demo.result()
    assert "336,776 flights" in output
    hot, disk = map(float, re.findall(r"(?:hot tier|disk) +([\d.]+) MiB", output))
    assert 0 < hot < disk
    model, baseline, *from_events = map(float, re.findall(r"([\d.]+) minutes", output))
    assert from_events == [model, baseline]
    assert model < baseline / 1.5
    assert not list(tmp_path.iterdir())
    assert not hot_folder.exists()
