"""What happens to a segment's files or blocks at an awkward moment must not outlive that run."""

import random

from headrace_broker.tiers.journal import Journal
from tests.support.folders import LAYOUT, Writer, run


def test_a_partition_deleted_during_a_spill_leaves_no_flaw_in_the_journal(monkeypatch):
    writer = Writer(partitions=2)
    writer.write(b"deleted" * 10)
    storage = writer.logs.storage
    write = storage.disk.write

    def delete_and_append_before_the_write(*arguments):
        monkeypatch.undo()
        writer.partitions[0].segments[-1].channel.drop()
        writer.write(b"appended" * 10, partition=1)
        write(*arguments)

    monkeypatch.setattr(storage.disk, "write", delete_and_append_before_the_write)
    run(storage.migrator.spill_round())
    entries, flaws = Journal(storage.disk, LAYOUT.journal).replay()
    assert any(entry.parts for entry in entries)
    assert flaws == []


def test_a_journal_file_that_the_disk_refused_is_not_taken_for_damage():
    writer = Writer()
    disk = writer.logs.storage.disk
    disk.write(LAYOUT.journal / "000000000000.journal", 0, [b"HRJ"])
    for value in (b"first", b"second"):
        writer.write(value)
        run(writer.logs.storage.migrator.spill_round())
    assert len(writer.cut_power(random.Random(0), keep=1).serve().values) == 2


def test_an_index_lost_while_running_does_not_hide_an_open_transaction_from_the_next_start():
    writer = Writer()
    writer.write(b"open", producer=7)
    for value in (b"second", b"third"):
        writer.roll()
        writer.write(value)
    writer.spill()
    segment = writer.partitions[0].segments[1]
    writer.logs.storage.disk.remove(segment.channel.path.with_suffix(".index"))
    segment._index = None  # As after it has been idle.
    run(segment.index())
    writer.spill()
    served = writer.cut_power(random.Random(0), keep=1).serve()
    assert (len(served.values), served.committed) == (3, set())
