"""Make a sample: `python -m tests.upkeep.formats.make NAME`.

Run it once, when a stored format's version rises. The older samples stay as they are.

    NUMBER           today's single broker after a power cut, and its backup
    shards-VERSION   the last release's two shards, with that version of `cluster.db`
    hot-VERSION      a hot tier's file with three records, as the Headrace on the path leaves it
"""

import gzip
import json
import shutil
import socket
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.wire import WireConnection
from tests.support.records import batch_of, produce
from tests.upgrade.release import Release
from tests.upkeep.formats import contents

_PAGE_BYTES = 4096


def start(scratch, **settings):
    # The store records a broker's rack and feed socket, whose defaults would name this host.
    nowhere = {"rack": "sample", "local_socket": "/nowhere/feed.sock"}
    hot = {"hot_dir": scratch / "hot", "hot_size": "16MiB"}
    return Headrace(scratch, **contents.SETTINGS | nowhere | hot | settings)


def make_single(scratch, sample):
    contents.add_users(data := scratch / "data")
    with start(scratch) as broker:
        saved = contents.fill(broker.address)
    with start(scratch) as broker:
        contents.write_last(broker.address)
        contents.back_up(broker, sample / "backup.tar")
        broker.kill()
    # As a power cut would leave it.
    [unsynced] = (p for p in data.glob("partitions/*/*.log") if b"only in" in p.read_bytes())
    shutil.rmtree(unsynced.parent)
    return saved


def make_shards(scratch, _):
    (code := scratch / "release").mkdir()
    with Release(code).in_children():
        contents.add_users(scratch / "data")
        with start(scratch, shards=2) as broker:
            saved = contents.fill(broker.address)
            contents.write_last(broker.address)
    return saved


def make_hot(scratch, sample):
    broker = Headrace(scratch, hot_dir=scratch / "hot", hot_size="16MiB")
    with broker, WireConnection(broker.address) as wire:
        wire.create_topic("t", 1)
        for value in (b"first", b"second", b"third"):
            produce(wire, "t", batch_of(value))
        broker.kill()
    [path] = (p for p in scratch.glob("hot/*/[0-9]*") if b"third" in p.read_bytes())
    (sample / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))


def anonymise(data):
    for path in data.rglob("run.json"):
        run = json.loads(path.read_text())
        run |= {"data_dir": "/nowhere/data", "hot_folder": "/nowhere/hot", "boot_id": "another"}
        run.pop("checksum", None)
        path.write_text(json.dumps(run))


def shrink(data):
    """Drop the zeros that a journal writes ahead, and merge SQLite's write-ahead log."""
    for path in data.rglob("*.journal"):
        written = path.read_bytes()
        path.write_bytes(written[: len(written.rstrip(b"\0")) + _PAGE_BYTES])
    with closing(sqlite3.connect(data / "cluster.db")) as db:
        db.execute("VACUUM")


def make(scratch, sample):
    saved = (make_single if sample.name.isdecimal() else make_shards)(scratch, sample)
    (sample / "states.json").write_text(json.dumps(saved))
    anonymise(data := scratch / "data")
    shrink(data)
    shutil.copytree(
        data, sample / "data", ignore=shutil.ignore_patterns("lock", "reserve", "backup")
    )
    for path in filter(Path.is_file, sample.rglob("*")):
        for private in (scratch.name, socket.gethostname()):
            assert private.encode() not in path.read_bytes(), f"{path} has {private}"


if __name__ == "__main__":
    (sample := Path(__file__).with_name(sys.argv[1])).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        (make_hot if sample.name.startswith("hot") else make)(Path(scratch), sample)
