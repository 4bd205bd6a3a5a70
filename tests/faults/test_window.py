"""How much a lost hot tier takes, when producers are faster than the disk."""

import shutil
from contextlib import suppress
from datetime import timedelta

import pytest

from headrace_bench.harness.wire import WireConnection
from tests.support.apis import create_topic
from tests.support.records import batch_of, list_offset, produce
from tests.support.slow_disk import slow_writes


@pytest.mark.parametrize("setting", ["300ms", "off"])
def test_the_loss_spans_no_more_than_max_unsynced(start, tmp_path, hot_dir, setting, tally):
    with slow_writes(tmp_path, bytes_per_s=5e6):
        broker = start(hot_size="32MiB", max_unsynced=setting)
    with WireConnection(broker.address) as wire:
        create_topic(wire, "t", config={"message.timestamp.type": "LogAppendTime"})
        batch, times = batch_of(bytes(100_000)), []
        while not times or times[-1] - times[0] < timedelta(seconds=4):
            times.append(produce(wire, "t", batch).log_append_time)
        wire.socket.settimeout(0.2)
        with suppress(TimeoutError):  # When it next waits, the most is at risk.
            while setting != "off":
                times.append(produce(wire, "t", batch).log_append_time)
    broker.kill()
    shutil.rmtree(hot_dir)
    with WireConnection(start().address) as wire:
        lost = times[list_offset(wire, "t", -1).offset :]
    # A batch is stamped before it waits its turn, so the next one's stamp says when it was taken.
    span = lost[-1] - lost[1]
    assert len(lost) > 2, "the disk kept up"
    assert (span <= timedelta(milliseconds=301)) == (setting != "off")
    tally(**{f"ms lost with {setting}": span // timedelta(milliseconds=1)})
