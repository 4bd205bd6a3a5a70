"""Batches that must be refused, with Kafka's code for each."""

from tests.support.records import altered, batch_of

_GOOD = batch_of(b"first", b"second")
_RECORDS = bytes(_GOOD[61:])

BAD_BATCHES = {
    "empty": (b"", 87),
    "flipped bit": (bytes(_GOOD[:-2]) + b"!\0", 2),
    "oversized": (batch_of(bytes(1_100_000)), 10),
    "cut short": (_GOOD[:-3], 87),
    "two batches": (bytes(_GOOD) * 2, 87),
    "base offset": (altered(_GOOD, base_offset=4), 87),
    "old format": (altered(_GOOD, magic=1), 87),
    "too many records claimed": (altered(_GOOD, record_count=3, last_offset_delta=2), 87),
    "too few records claimed": (altered(_GOOD, record_count=1, last_offset_delta=0), 87),
    "count and offsets disagree": (altered(_GOOD, last_offset_delta=5), 87),
    "no records": (altered(_GOOD, records=b"", record_count=0, last_offset_delta=-1), 87),
    "record too long": (altered(_GOOD, records=b"\x7e" + _RECORDS[1:]), 87),
    "control": (altered(_GOOD, attributes=0x20), 87),
    "no sequence": (altered(_GOOD, producer_id=3, producer_epoch=0), 87),
    "microseconds": (batch_of(b"a", timestamp=1_700_000_000_000_000), 32),
    "not really gzip": (altered(_GOOD, attributes=1), 87),
    "unknown codec": (altered(_GOOD, attributes=6), 87),
}
