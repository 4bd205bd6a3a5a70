"""The audit must see what it looks for: in made-up histories, and in brokers with planted bugs."""

import time

import pytest

from headrace.records.batch import build_batch, stamp
from tests.faults.cluster import faults
from tests.faults.cluster.audit import history_faults, replica_faults
from tests.faults.cluster.load import under_load
from tests.faults.cluster.networks import namespaces
from tests.faults.rounds.audit import Record

A, B, ABORTED = (Record(n, b"k", "w", n) for n in range(3))
OTHER = Record(1, b"k", "someone", 0)


@pytest.mark.parametrize(
    ("readers", "kinds"),
    [
        ({}, set()),
        ({"in_any_order": [[B, A, B]]}, set()),
        ({"in_any_order": [[B]]}, {"lost"}),
        ({"in_any_order": [[A, B, ABORTED]]}, {"aborted"}),
        ({"in_any_order": [[A, B, B._replace(offset=3)]]}, {"duplicated"}),
        ({"in_order": [[A, B, ABORTED]]}, {"aborted"}),
        ({"uncommitted": [[A, B]]}, {"lost"}),
        ({"uncommitted": [[A, OTHER, ABORTED]]}, {"two values", "never acknowledged", "lost"}),
    ],
)
def test_each_kind_of_reader_is_held_to_its_promise(readers, kinds):
    usual = {"in_order": [[A, B]], "in_any_order": [[A, B]], "uncommitted": [[A, B, ABORTED]]}
    for told in ([A, B], [A._replace(offset=None), B]):
        found = history_faults(
            committed=told, aborted=[ABORTED], compacted=False, **usual | readers
        )
        assert {kind for kind, _ in found} == kinds


def log_of(**values):
    """Each name is a letter and an offset."""
    stored = b""
    for name, value in values.items():
        batch = memoryview(bytearray(build_batch([value], keys=[b"k"], timestamp=1)))
        stamp(batch, base_offset=int(name[1:]), leader_epoch=0)
        stored += batch
    return stored


@pytest.mark.parametrize(
    ("other", "compacted", "differs"),
    [
        ({"o0": b"a", "o1": b"b"}, False, False),
        ({"o1": b"b"}, False, True),
        ({"o1": b"b"}, True, False),
        ({"o1": b"c"}, True, True),
        ({"o0": b"a"}, True, True),
    ],
)
def test_only_compaction_may_make_replicas_differ(other, compacted, differs):
    copies = [log_of(o0=b"a", o1=b"b"), log_of(**other)]
    assert bool(list(replica_faults(copies, compacted=compacted))) == differs


_ANSWERS_EARLY = """
from headrace_broker.kafka.apis import produce
produce._waits = lambda *arguments: []
"""
_FORGETS_PRODUCERS = """
from headrace_broker.log import partition
note = partition.note_producer
partition.note_producer = lambda header, *rest: header.attributes & 16 and note(header, *rest)
"""


@pytest.mark.namespaces
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("planted", "cut_off", "kinds"),
    [(_ANSWERS_EARLY, (1, 2), {"lost", "two values"}), (_FORGETS_PRODUCERS, (2,), {"duplicated"})],
    ids=["a leader answers before its followers have the batch", "a follower forgets producers"],
)
def test_a_planted_bug_is_found(tmp_path, hot_dir, planted, cut_off, kinds):
    options = {"planted": planted, "replica_lag_time": "10s", "transactional_ids": ()}
    with under_load(namespaces, tmp_path / "site", hot_dir, **options) as load:
        load.require_whole()
        with faults.cut_between(load.site, 0, cut_off):
            time.sleep(1)
            load.site.kill(0)
        load.site.start(0)
        load.require_progress()
        assert {kind for kind, _ in load.audit()} >= kinds
