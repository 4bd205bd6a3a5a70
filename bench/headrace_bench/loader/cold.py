"""`Stream` on data outside the hot tier: in object storage and, to compare, in segment files."""

from collections.abc import Iterator
from pathlib import Path

import headrace
from headrace.units import MIB
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.seaweed import Seaweed
from headrace_bench.loader import data
from headrace_bench.loader.case import DatasetLocation, LoaderCase
from headrace_bench.loader.ours import HeadraceStream
from headrace_bench.loader.trial import Trial, run_trial

_SCALE, _CACHE_BYTES = 4, 64 * MIB
"""At full scale, the dataset is six times the size of the broker's object cache."""
_OBJECTS, _FILES = "SeaweedFS on loopback", "segment files"
_NEVER_HOT = {"hot.policy": "drain", "segment.ms": "500"}
_TOPICS = {
    _OBJECTS: _NEVER_HOT | {"remote.storage.enable": "true", "local.retention.ms": "0"},
    _FILES: _NEVER_HOT,
}


def measure_cold(
    seaweed: Seaweed, folder: Path, *, scale: float, seconds: float, repeats: int
) -> Iterator[tuple[LoaderCase, Trial]]:
    """Yield `repeats` trials of each case, interleaving the cases."""
    topics = {source: f"cold-{number}" for number, source in enumerate(_TOPICS)}
    settings = {"object_cache": _CACHE_BYTES, "retention_check_interval": "250ms"}
    settings |= seaweed.settings("loader")
    with Headrace(folder / "broker", **settings) as broker:
        admin = headrace.Admin(broker.address)
        columns = data.make("32px", scale=_SCALE * scale, folder=None)
        for source, topic in topics.items():
            admin.create_topic(topic, config=_TOPICS[source])
            HeadraceStream.store(columns, DatasetLocation(folder, broker.address, topic))
        broker.wait_until_spilled()
        broker.wait_for(lambda: not admin.describe_topic(topics[_OBJECTS]).disk_bytes, "evict")
    with Headrace(folder / "broker", **settings) as broker:  # Restart, to empty the hot tier.
        cases = [
            LoaderCase(shuffle=each, source=source) for source in topics for each in (True, False)
        ]
        for case in cases * repeats:
            place = DatasetLocation(folder / "unused", broker.address, topics[case.source])
            yield case, run_trial(HeadraceStream, place, case, seconds)
