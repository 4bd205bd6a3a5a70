"""Records and batches, as a `Liar` writes them."""

from headrace.records.batch import HEADER_BYTES, LENGTH_EXCLUDES, read_header
from tests.support.records import altered, batch_of

_EMPTY = batch_of(timestamp=1_700_000_000_000)
_WIDTHS = {
    "base_offset": 8,
    "length": 4,
    "leader_epoch": 4,
    "magic": 1,
    "attributes": 2,
    "last_offset_delta": 4,
    "base_timestamp": 8,
    "max_timestamp": 8,
    "producer_id": 8,
    "base_sequence": 4,
    "record_count": 4,
}


def some_values(rng):
    choices = [None, b"", b"\xff" * 3, b"\xff" * 4, rng.randbytes(20), bytes(200)]
    return rng.choices(choices, k=rng.randint(1, 5))


def write_records(liar, values):
    rng, records = liar.rng, b""

    def field(data):
        return liar.signed(-1) if data is None else liar.signed(len(data)) + data

    for index, value in enumerate(values):
        names = rng.choices([b"", b"headrace.statistics"], k=rng.randrange(3))
        record = b"\0" + liar.signed(rng.randint(-999, 999)) + liar.signed(index)
        record += field(rng.choice([None, b"", b"key"])) + field(value) + liar.signed(len(names))
        record += b"".join(field(name) + field(rng.choice([None, bytes(16)])) for name in names)
        records += field(record)
    return liar.edited(records)


def write_batch(liar, records, count, **fields):
    """Its checksum holds, so that what is wrong lies behind that check."""
    fields = {
        "length": HEADER_BYTES - LENGTH_EXCLUDES + len(records),
        "last_offset_delta": count - 1,
        "record_count": count,
    } | fields
    fields = read_header(_EMPTY)._asdict() | fields
    told = {
        name: int.from_bytes(liar.fixed(fields[name], width), signed=True)
        for name, width in _WIDTHS.items()
    }
    return altered(_EMPTY, records=records, **told)
