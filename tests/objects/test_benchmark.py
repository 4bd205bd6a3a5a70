"""That the loader benchmark's figure for the object tier is one of the object tier."""

import pytest

import headrace


@pytest.mark.usefixtures("torch", "seaweed")
def test_it_reads_every_sample_from_where_it_says(tmp_path, monkeypatch):
    from headrace_bench.loader import tiers

    def untimed(loader, place, case, seconds):
        samples = sum(len(batch["label"]) for batch in loader(place, case).epoch(0))
        topic = headrace.Admin(place.address).describe_topic(place.topic)
        assert (topic.hot_bytes, topic.disk_bytes, bool(topic.object_bytes)) == (0, 0, True)
        return samples

    monkeypatch.setattr(tiers, "first_epoch_rate", untimed)
    [found] = tiers.compare_objects(tmp_path, scale=1 / 512, turns=1)
    assert found.ours == 512
    assert found.theirs > 0
