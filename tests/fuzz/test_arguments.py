"""Whatever the arguments of an HTTP or feed request, it is answered or refused by name."""

import json
import random
import re
from collections import Counter
from http.client import IncompleteRead
from pathlib import Path

import msgpack
import pytest

from headrace.connection.feed import LENGTH_BYTES, MAX_REQUEST_BYTES
from headrace.units import KIB, MIB
from headrace_bench.harness.wire import WireConnection
from tests.fuzz.arguments import JSON_ROWS, TABLE, some_request
from tests.fuzz.streams import stream_of
from tests.support.access import ask

pytestmark = pytest.mark.timeout(0)  # Each request has its own limit.


def fill(broker):
    """Write the topics that requests read, and return a snapshot of each."""
    records = {"tables": [stream_of(TABLE)], "rows": [json.dumps(r).encode() for r in JSON_ROWS]}
    snapshots = {}
    with WireConnection(broker.address) as wire:
        for name, values in records.items():
            wire.create_topic(name, 1)
            path, lines = f"/api/v1/topics/{name}/records", {"Content-Type": "application/jsonl"}
            body, headers = b"\n".join(values), lines if name == "rows" else {}
            assert ask(broker, "POST", path, body, headers)[0] == 200
            opening = msgpack.packb({"token": "f" * 32, "topic": name})
            _, opened = ask(broker, "POST", "/api/v1/feed/open", opening)
            snapshots[name] = msgpack.unpackb(opened, strict_map_key=False)["snapshot"]
    return snapshots


def status_of(broker, request):
    try:
        status, answer = ask(broker, *request)
    except IncompleteRead:
        assert "/table?" in request.path  # A download that fails midway is cut off.
        return 422
    if status >= 400:
        assert status != 500
        assert json.loads(answer)["error"]
    elif request.path.startswith("/api/v1/feed/read"):
        size_bytes = int.from_bytes(answer[:LENGTH_BYTES], "little")
        return msgpack.unpackb(answer[LENGTH_BYTES:][:size_bytes])["status"]
    return status


@pytest.mark.parametrize("shards", [1, 2])
def test_no_arguments_stop_the_broker_or_raise_in_it(start, shards, request, tally):
    broker = start(shards=shards, hot_size="16MiB")
    snapshots, outcomes = fill(broker), Counter()
    cases = 100 * request.config.getoption("--seeds")
    for seed in range((shards - 1) * cases, shards * cases):
        asked = some_request(random.Random(seed), snapshots)
        if len(asked.body) > MAX_REQUEST_BYTES:
            continue
        try:
            outcomes["answered" if status_of(broker, asked) < 400 else "refused"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {str(asked)[:500]}\n{broker.log[-3000:]}")
            raise
    tally(**outcomes)
    assert min(outcomes["answered"], outcomes["refused"]) > cases // 5
    status = Path(f"/proc/{broker.process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * KIB < 768 * MIB
    assert "will be started again" not in broker.log
    assert broker.stop() == 0
    assert "Traceback" not in broker.log
