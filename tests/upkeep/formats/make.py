"""Make the sample of the current format: `python -m tests.upkeep.formats.make NUMBER`.

Run it once, when a stored format's version rises. The older samples stay as they are.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import headrace
from headrace_bench.brokers.headrace import Headrace
from headrace_bench.wire import Connection
from tests.support.apis import Transactor, commit, create_topic, delete_records
from tests.support.commands import eventually, succeeds
from tests.support.records import batch_of, produce, stored_values

PASSWORD = "a sample password"
FOREVER = {"retention.ms": -1}


def fill(broker):
    address = broker.address
    with Connection(address) as wire, headrace.Producer(address) as producer:
        create_topic(wire, "plain", 2, FOREVER | {"segment.bytes": 1024})
        for number in range(6):
            produce(wire, "plain", batch_of(b"%d" % number * 400))
        delete_records(wire, "plain", 3)
        eventually(lambda: len(list(broker.data_dir.glob("partitions/*/*.log"))) == 2)
        commit(wire, "readers", "plain", 4, metadata="note")

        compacted = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": 0}
        create_topic(wire, "compacted", 1, compacted | {"segment.bytes": 1024})
        for key, value in [(b"a", b"1"), (b"b", b"2"), (b"a", b"3"), (b"c", b"4")]:
            produce(wire, "compacted", batch_of(value * 600, keys=[key]))
        eventually(lambda: len(stored_values(broker, "compacted")) == 3)

        create_topic(wire, "table", 1, FOREVER)
        producer.send_table("table", {"x": [1, 2, 3]})
        producer.flush()
        succeeds("snapshot", "create", "table", "first", "--broker", address)
        succeeds("snapshot", "pin", "table", "first", "--broker", address)
        producer.send_table("table", {"x": [4]})

        create_topic(wire, "transactions", 1, FOREVER)
        transactor = Transactor(wire, "writer")
        transactor.write("transactions", b"aborted", commit=False)
        transactor.write("transactions", b"committed", commit=None)
        transactor.add_offsets("copiers")
        transactor.send_offset("copiers", "plain", 5)
        transactor.end(True)


def make(scratch, sample):
    data = scratch / "data"
    for user in ("root", "ada"):
        succeeds("user", "add", user, "--data-dir", data, input=PASSWORD)
    succeeds("user", "grant", "ada", "read", "--topic", "plain", "--data-dir", data)
    settings = {"hot_dir": scratch / "hot", "hot_size": "8MiB", "retention_check_interval": "50ms"}
    with Headrace(scratch, **settings) as broker:
        fill(broker)
    with Headrace(scratch, **settings) as broker, Connection(broker.address) as wire:
        produce(wire, "plain", batch_of(b"only in the journal"), partition=1)
        produce(wire, "plain", batch_of(b"in the journal too"))
        succeeds("backup", sample / "backup.tar", "--broker", broker.address)
        broker.kill()
    # As a power cut would leave it, on a host of no name.
    [unsynced] = (p for p in data.glob("partitions/*/*.log") if b"only in" in p.read_bytes())
    shutil.rmtree(unsynced.parent)
    run = json.loads((data / "run.json").read_text())
    run |= {"data_dir": "/nowhere/data", "hot_folder": "/nowhere/hot", "boot_id": "another"}
    del run["checksum"]
    (data / "run.json").write_text(json.dumps(run))
    shutil.copytree(
        data, sample / "data", ignore=shutil.ignore_patterns("lock", "reserve", "backup")
    )


if __name__ == "__main__":
    (sample := Path(__file__).with_name(sys.argv[1])).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch), sample)
