"""What every reader saw and what every replica keeps, held against what the writers were told."""

from collections import defaultdict

from headrace.records.batch import read_pairs, read_records, split_batches
from tests.faults.rounds.audit import faults


def history_faults(*, committed, aborted, in_order, in_any_order, uncommitted, compacted):
    """Yield each fault's kind in one partition, with a record that shows it.

    `in_order` has what each `read_committed` reader saw, `in_any_order` what each group did, and
    `uncommitted` what each of the other readers did.
    """
    seen = {r[2:]: r.offset for read in (*in_order, *in_any_order, *uncommitted) for r in read}
    committed, aborted = _placed(committed, seen), _placed(aborted, seen)
    values = {}
    for records in (committed, aborted, *in_order, *in_any_order, *uncommitted):
        for record in records:
            if values.setdefault(record.offset, record) != record:
                yield "two values", record
    for read in (*in_order, *(sorted(set(each)) for each in in_any_order)):
        yield from faults(read, committed=committed, aborted=aborted, compacted=compacted)
    dropped = set(aborted)
    for read in uncommitted:
        kept = [record for record in read if record not in dropped]
        yield from faults(kept, committed=committed, aborted=(), compacted=compacted)
        if not compacted:
            yield from (("lost", record) for record in dropped.difference(read))


def _placed(records, seen):
    """librdkafka lets a batch's success stand for those before it, and never learns their offsets.

    Such a record is where readers saw it or, if none did, just after the one before it.
    """
    placed, last = [], {}
    for record in sorted(records, key=lambda each: each[2:]):
        if record.offset is None:
            record = record._replace(
                offset=seen.get(record[2:], last.get(record.writer, -1) + 1e-3)
            )
        last[record.writer] = record.offset
        placed.append(record)
    return placed


def replica_faults(copies, *, compacted):
    """Yield how the bytes of one partition's replicas differ.

    Each compacts in its own time. They must agree on every offset that they share, and on the end.
    """
    if not compacted:
        if len(set(copies)) > 1:
            yield "replicas differ", [len(each) for each in copies]
        return
    values, ends = defaultdict(set), set()
    for copy in copies:
        batches = list(split_batches(memoryview(copy)))
        ends.add(batches[-1][0].end_offset if batches else 0)
        for header, batch in batches:
            for record, pair in zip(
                read_records(header, batch), read_pairs(header, batch), strict=True
            ):
                values[record.offset].add((header.leader_epoch, header.producer_id, *pair))
    if len(ends) > 1:
        yield "replicas differ", ends
    yield from (("replicas differ", at) for at, found in values.items() if len(found) > 1)
