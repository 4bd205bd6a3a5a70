"""One of everything that a broker stores: how to write it, and how to tell that it is all there.

The same functions serve a single broker, shards and a cluster.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from copy import copy
from itertools import chain

import pytest

import headrace
from headrace.connection.bootstrap import Bootstrap
from headrace_bench.harness.wire import WireConnection
from headrace_broker.errors import Code
from tests.support.access import logged_in
from tests.support.apis import (
    Api,
    Transactor,
    commit,
    committed,
    create_topic,
    delete_records,
    error_codes,
)
from tests.support.commands import eventually, succeeds
from tests.support.records import batch_of, produce, values_in
from tests.upkeep.formats import trainer

PASSWORD = "a sample password"
ROOT, ADA = (headrace.Credentials(name, PASSWORD) for name in ("root", "ada"))
LOGIN = ["root", PASSWORD]
SETTINGS = {
    "auth": "sasl",
    "super_users": "root",
    "offset_retention": "36500d",
    "snapshot_expiry": "36500d",
    "retention_check_interval": "50ms",
}
_FOREVER = {"retention.ms": -1}
_ASK_ANOTHER = {
    Code.LEADER_NOT_AVAILABLE,
    Code.NOT_LEADER_OR_FOLLOWER,
    Code.NOT_COORDINATOR,
    Code.COORDINATOR_NOT_AVAILABLE,
    Code.COORDINATOR_LOAD_IN_PROGRESS,
}


class AnyBroker(ExitStack):
    """A connection that asks each broker in turn until one is the leader or coordinator."""

    read_partition, new_producer = WireConnection.read_partition, WireConnection.new_producer

    def __init__(self, address):
        super().__init__()
        self._first, self._wires = self.enter_context(logged_in(address, ROOT)), {}

    @property
    def wires(self):
        """Read the metadata each time, as a client would: a broker may be listed only later."""
        for each in self._first.metadata().brokers:
            if (address := f"{each.host}:{each.port}") not in self._wires:
                self._wires[address] = self.enter_context(logged_in(address, ROOT))
        return list(self._wires.values())

    def call(self, key, version, /, **fields):
        def ask():
            answers = (wire.call(key, version, **fields) for wire in self.wires)
            return next((a for a in answers if _ASK_ANOTHER.isdisjoint(error_codes(a))), None)

        return eventually(ask)


def add_users(data_dir):
    for user in ("root", "ada"):
        succeeds("user", "add", user, "--data-dir", data_dir, input=PASSWORD)
    succeeds("user", "grant", "ada", "read", "--topic", "plain", "--data-dir", data_dir)


def back_up(broker, path):
    login = {"HEADRACE_USER": "root", "HEADRACE_PASSWORD": PASSWORD}
    succeeds("backup", path, "--broker", broker.address, env=os.environ | login)


def train(function, address, *arguments):
    """Call one of `trainer`'s functions in a child process, whose client may be a release's."""
    call = json.dumps([function.__name__, address, LOGIN, *arguments])
    return json.loads(subprocess.check_output([sys.executable, trainer.__file__, call], timeout=60))


def fill(address):
    """Return the saved states of streams. `write_last` completes the contents."""
    with AnyBroker(address) as wire, headrace.Admin(address, credentials=ROOT) as admin:
        for key_type in (0, 1):  # This makes the coordinators' topics.
            wire.call(Api.FindCoordinator, 3, key="any", key_type=key_type)
        create_topic(wire, "plain", 2, _FOREVER | {"segment.bytes": 1024}, factor=-1)
        for number in range(6):
            produce(wire, "plain", batch_of(b"%d" % number * 400))
        delete_records(wire, "plain", 3)
        eventually(lambda: admin.describe_topic("plain").size_bytes < 6 * 400)
        commit(wire, "readers", "plain", 4, metadata="note")

        compacted = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": 0}
        create_topic(wire, "compacted", 1, compacted | {"segment.bytes": 1024}, factor=-1)
        for key, value in [(b"a", b"1"), (b"b", b"2"), (b"a", b"3"), (b"c", b"4")]:
            produce(wire, "compacted", batch_of(value * 600, keys=[key]))
        _await_compaction(wire)

        create_topic(wire, "transactions", 1, _FOREVER, factor=-1)
        transactor = Transactor(wire, "writer")
        transactor.write("transactions", b"aborted", commit=False)
        transactor.write("transactions", b"committed", commit=None)
        transactor.add_offsets("copiers")
        transactor.send_offset("copiers", "plain", 5)
        transactor.end(True)
    return train(trainer.fill, address)


def write_last(address):
    with AnyBroker(address) as wire:
        produce(wire, "plain", batch_of(b"only in the journal"), partition=1)
        produce(wire, "plain", batch_of(b"in the journal too"))


def _await_compaction(wire):
    """Each replica compacts in its own time."""

    def values():
        return [*chain(*(values_in(batch) for _, batch in wire.read_partition("compacted", 0)))]

    eventually(lambda: len(values()) == 3)


def _read(address, *topics):
    with headrace.Consumer(address, topics, follow=False, credentials=ROOT) as consumer:
        return sorted((r.topic, r.partition, r.offset, r.value[:20]) for r in consumer)


def check(address):
    """Check what every sample has."""
    with AnyBroker(address) as wire:
        _await_compaction(wire)
        found = [committed(wire, group, "plain") for group in ("readers", "copiers")]
        assert [(each.committed_offset, each.metadata) for each in found] == [(4, "note"), (5, "")]
        used, _ = next(wire.read_partition("transactions", 0))
        assert wire.new_producer()["producer_id"] > used.producer_id
    assert _read(address, "compacted", "plain", "transactions") == [
        *(("compacted", 0, offset, b"%d" % (offset + 1) * 20) for offset in (1, 2, 3)),
        *(("plain", 0, offset, b"%d" % offset * 20) for offset in (3, 4, 5)),
        ("plain", 0, 6, b"in the journal too"),
        ("plain", 1, 0, b"only in the journal"),
        ("transactions", 0, 2, b"committed"),
    ]

    root, ada = (headrace.Admin(address, credentials=each) for each in (ROOT, ADA))
    config = root.describe_topic("plain").config
    assert (config["retention.ms"], config["segment.bytes"]) == ("-1", "1024")
    assert root.describe_topic("compacted").config["cleanup.policy"] == "compact"
    assert ada.describe_topic("plain")
    with pytest.raises(headrace.AccessDenied):
        ada.describe_topic("table")
    with Bootstrap(address, ADA).web() as web, pytest.raises(headrace.AccessDenied, match="super_"):
        web.call("GET", "backup")

    assert [each.name for each in root.list_snapshots("table") if each.pinned] == ["first"]
    for snapshot, rows in {"first": [1, 2, 3], None: [1, 2, 3, 4]}.items():
        options = {"batch_size": 9, "snapshot": snapshot, "credentials": ROOT}
        with headrace.Stream(address, "table", **options) as stream:
            assert [batch["x"].tolist() for batch in stream] == [rows]


def check_streams(address, saved, *, has_links=True):
    """Check the unpinned snapshot, and the states that `fill` returned."""
    named = headrace.Admin(address, credentials=ROOT).list_snapshots("table")
    assert [(each.name, each.expired) for each in named if not each.pinned] == [("second", False)]
    resumed, expected = trainer.resume(address, LOGIN, saved), [each["rest"] for each in saved]
    if not has_links:
        resumed[1], expected[1] = sorted(chain(*resumed[1])), sorted(chain(*expected[1]))
    assert resumed == expected


class Writers:
    """An idempotent producer and an open transaction, which are to go on with another broker."""

    def __init__(self, address):
        with AnyBroker(address) as wire:
            create_topic(wire, "open", 2, factor=-1)
            self._transactor = Transactor(wire, "open", timeout_ms=900_000)
            self._transactor.write("open", b"first half", commit=None)
            self._producer = wire.new_producer()
            assert not self._send(wire, 0).error_code
            self._used_ids = {self._transactor.producer_id, self._producer["producer_id"]}
            self._take_new_ids(wire)

    def _send(self, wire, sequence):
        batch = batch_of(b"once", base_sequence=sequence, **self._producer)
        return produce(wire, "open", batch, partition=1)

    def _take_new_ids(self, wire):
        ids = {each.new_producer()["producer_id"] for each in wire.wires}
        assert len(ids) == len(wire.wires)
        assert ids.isdisjoint(self._used_ids)
        self._used_ids |= ids

    def finish(self, address, *, commits=True):
        """`commits` is False after a loss or a restore, which must abort the transaction."""
        with AnyBroker(address) as wire:
            transactor = copy(self._transactor)
            transactor.wire, transactor.sequences = wire, dict(transactor.sequences)
            refusal = transactor.send("open", b"second half") or transactor.end(True)
            assert bool(refusal) != commits
            Transactor(wire, "open").write("open", b"next")
        self.check(address, commits=commits)

    def check(self, address, *, commits=True):
        with AnyBroker(address) as wire:
            assert [self._send(wire, sequence).base_offset for sequence in (0, 1)] == [0, 1]
            self._take_new_ids(wire)
        expected = [b"first half", b"second half"] * commits + [b"next", b"once", b"once"]
        assert [value for *_, value in _read(address, "open")] == expected
