"""Arrow streams of every layout, and edits that know where their numbers lie."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa

from tests.fuzz.mutation import near_or_far

ROWS = 6
_NUMBERS = [1, 2, None, 4, 5, 6]
_WORDS = ["a", "", None, "é" * 20, "more than twelve bytes", "z"]
_LISTS = [[1], [], [2, 3], [None], [4], [5, 6]]
_CHOICES = pa.array([0, 1, 0, 1, 1, 0], pa.int8())
COLUMNS = [
    pa.nulls(ROWS),
    pa.array(range(ROWS), pa.float32()),
    pa.array([True, False, None] * 2),
    pa.array([Decimal("1.5")] * ROWS),
    pa.array([datetime.date(2024, 1, 1)] * ROWS),
    pa.array([b"abc"] * ROWS, pa.binary(3)),
    *(pa.array(_NUMBERS, kind) for kind in (pa.int8(), pa.uint64(), pa.timestamp("s", "UTC"))),
    *(pa.array(_NUMBERS, kind) for kind in (pa.time64("us"), pa.duration("ms"))),
    *(pa.array(_WORDS, kind) for kind in (pa.string(), pa.large_binary(), pa.string_view())),
    *(pa.array(_LISTS, of(pa.int32())) for of in (pa.list_, pa.large_list, pa.list_view)),
    pa.array([[None] * 2] * ROWS),
    pa.array([[word] for word in _WORDS]),
    pa.array([[1, 2], None] * 3, pa.list_(pa.int16(), 2)),
    pa.array([{"n": 1, "word": "a", "at": datetime.datetime(2024, 1, 1)}] * ROWS),
    pa.array([[("key", 1)]] * ROWS, pa.map_(pa.string(), pa.int8())),
    pa.array(_WORDS).dictionary_encode(),
    pa.array(_NUMBERS).dictionary_encode(),
    pa.RunEndEncodedArray.from_arrays([2, ROWS], ["a", "b"]),
    pa.UnionArray.from_sparse(_CHOICES, [pa.array(_NUMBERS), pa.array(_WORDS)]),
    pa.UnionArray.from_dense(
        _CHOICES, pa.array([0, 0, 1, 1, 2, 2], pa.int32()), [pa.array(_NUMBERS), pa.array(_WORDS)]
    ),
    pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((ROWS, 2, 3), np.uint8)),
    pa.array([bytes(16)] * ROWS, pa.uuid()),
]


def stream_of(*batches, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as w:
        for batch in batches:
            w.write_batch(batch)
    return sink.getvalue().to_pybytes()


def some_stream(rng):
    columns = dict(zip("abc", rng.choices(COLUMNS, k=rng.randint(1, 3)), strict=False))
    if rng.random() < 0.7:
        columns["id"] = pa.array(range(ROWS))
    batch = pa.record_batch(columns, metadata=rng.choice([None, {"key": "value"}]))
    return stream_of(
        *[batch] * rng.choice([1, 1, 1, 2]), compression=rng.choice([None] * 4 + ["lz4", "zstd"])
    )


def spoiled(rng, stream):
    """Change words of its messages' headers and bodies, or the messages' order."""
    messages = [
        [bytearray(whole[: len(whole) - body_bytes]), bytearray(whole[len(whole) - body_bytes :])]
        for message in pa.ipc.MessageReader.open_stream(stream)
        for whole, body_bytes in [(message.serialize().to_pybytes(), len(message.body or b""))]
    ]
    for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 3])):
        if rng.random() < 0.05:
            at = rng.randrange(len(messages))
            messages[at : at + rng.randrange(2)] = [rng.choice(messages)]
        elif rng.random() < 0.15:
            _change_everywhere(rng, [header for header, _ in messages[1:]], ROWS)
        elif part := rng.choice(rng.choice(messages)):
            _change_a_word(rng, part)
    return b"".join(part for message in messages for part in message)


def _word(value, width):
    return (value % 256**width).to_bytes(width, "little")


def _change_a_word(rng, part):
    width = rng.choice([1, 2, 4, 4, 8])
    at = rng.randrange(0, len(part), width)
    old = int.from_bytes(part[at : at + width], "little")
    part[at : at + width] = _word(rng.choice([near_or_far(rng, old), rng.randrange(32)]), width)


def _change_everywhere(rng, headers, old):
    """A lie that is told everywhere passes the checks that one count agrees with another."""
    new = near_or_far(rng, old)
    for header in headers:
        header[:] = header.replace(_word(old, 8), _word(new, 8))
