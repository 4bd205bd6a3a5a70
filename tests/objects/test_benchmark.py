"""That the loader benchmark's figure for the object tier is one of the object tier."""

import pytest

import headrace


@pytest.mark.usefixtures("torch")
def test_it_reads_every_sample_from_where_it_says(seaweed, tmp_path, monkeypatch):
    from headrace_bench.loader import cold

    def untimed(loader, place, case, seconds):
        samples = sum(len(batch["label"]) for batch in loader(place, case).epoch(0))
        topic = headrace.Admin(place.address).describe_topic(place.topic)
        return samples, topic.hot_bytes, bool(topic.disk_bytes), bool(topic.object_bytes)

    monkeypatch.setattr(cold, "run_trial", untimed)
    trials = cold.measure_cold(seaweed, tmp_path, scale=1 / 256, seconds=0, repeats=1)
    assert {str(case): found for case, found in trials} == {
        "32px, shuffled, from SeaweedFS on loopback": (512, 0, False, True),
        "32px, in order, from SeaweedFS on loopback": (512, 0, False, True),
        "32px, shuffled, from segment files": (512, 0, True, False),
        "32px, in order, from segment files": (512, 0, True, False),
    }
