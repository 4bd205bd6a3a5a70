"""What a reader of one partition saw, held against what its writers were told."""

from collections import Counter
from typing import NamedTuple


class Record(NamedTuple):
    offset: int
    key: bytes
    writer: str
    number: int
    """It rises with each record that the writer sends."""


def faults(read, *, committed, aborted, start_offset=0, compacted=False):
    """Yield each fault's kind, with the record that shows it."""
    committed, aborted = set(committed), set(aborted)
    copies, numbers, offset = Counter(), {}, -1
    for record in read:
        copies[record.writer, record.number] += 1
        if record in aborted:
            yield "aborted", record
        elif copies[record.writer, record.number] > 1:
            yield "duplicated", record
        elif record.offset <= offset or record.number < numbers.get(record.writer, 0):
            yield "reordered", record
        elif record not in committed:
            yield "never acknowledged", record
        numbers[record.writer], offset = record.number, record.offset

    owed = sorted(record for record in committed if record.offset >= start_offset)
    if compacted:
        owed = {record.key: record for record in owed}.values()
    yield from (("lost", record) for record in owed if not copies[record.writer, record.number])
