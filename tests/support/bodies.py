"""Record values for the tests of the Avro and Protobuf decoders."""

import math

import pyarrow as pa

from headrace.decoding.writers import RETIRED


def decode(decoder, writer, bodies):
    """Decode bodies that are a slice of a larger array, and check that the batch is well formed."""
    padded = pa.array([b"\xff\xff", *bodies, b"\xff"], pa.large_binary())
    batch = decoder.decode(writer, padded.slice(1, len(bodies)))
    batch.validate(full=True)
    assert batch.schema.equals(decoder.schema, check_metadata=True)
    assert batch.num_rows == len(bodies)
    return batch


def retired(decoder):
    return [field.name for field in decoder.schema if RETIRED in (field.metadata or ())]


def live_rows(decoder, writer, bodies):
    batch = decode(decoder, writer, bodies).drop_columns(retired(decoder))
    return batch.to_pylist(maps_as_pydicts="strict")


def comparable(value):
    """Replace each NaN with something that equals itself."""
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def mutated(rng, body):
    at = rng.randrange(len(body) + 1)
    byte = bytes([rng.choice([0, 1, 2, 3, 0x7F, 0x80, 0xFF, rng.randrange(256)])])
    return rng.choice(
        [
            body[:at],
            body[:at] + byte + body[at:],
            body[:at] + body[at + 1 :],
            body[:at] + byte + body[at + 1 :],
            body[:at] + byte + body[at + 1 :],
            body[:at] + b"\xff" * rng.randrange(11) + byte + body[at + 1 :],
            body + body[at:],
        ]
    )


def some_integer(rng, bits, *, signed=True):
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    return rng.choice([0, 1, low, high, rng.randint(low, high), rng.randint(max(low, -200), 200)])


def some_float(rng):
    return rng.choice([0.0, -1.5, math.inf, math.nan, rng.uniform(-1e9, 1e9)])


def some_text(rng):
    return "".join(rng.choices("ab\0é日🙂", k=rng.choice([0, 1, 3, 70])))
