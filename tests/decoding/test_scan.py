"""The compiled scans and their Python twin, held to the same answers and the same errors."""

import random
import struct

import numpy as np
import pytest

from headrace.decoding import scan_twin
from headrace.decoding.assembly import offsets_of
from headrace.decoding.avro_schema import parse
from headrace.decoding.avro_values import Scanner
from headrace.decoding.proto_scalars import ENCODINGS, label_of
from tests.support import avro_schemas, proto_schemas
from tests.support.bodies import mutated

compiled = pytest.importorskip("headrace.decoding._scan", reason="the C module was not built")


def outcome(scan, *arguments):
    try:
        return [bytes(vector) for vector in scan(*arguments)]
    except ValueError as error:
        return str(error)


def joined(rng, bodies):
    """Return three bodies, of which one may be damaged, and their offsets."""
    bodies[1] = mutated(rng, bodies[1]) if rng.random() < 0.8 else bodies[1]
    # NumPy allocates exactly, so a sanitizer sees a read past the end.
    data = np.array(list(b"".join(bodies)), np.uint8)
    return data.data, offsets_of(np.array([len(each) for each in bodies]))


def test_both_scan_avro_alike(fault_seed):
    rng = random.Random(fault_seed)
    for _ in range(15):
        generator = avro_schemas.Generator(rng)
        schema = generator.record()
        table = Scanner(parse(avro_schemas.writer_schema(schema))).table
        bodies = [avro_schemas.encode(schema, generator.value(schema)) for _ in range(8)]
        for _ in range(15):
            data, offsets = joined(rng, rng.sample(bodies, 3))
            arguments = data, offsets.data, table
            assert outcome(compiled.scan_avro, *arguments) == outcome(
                scan_twin.scan_avro, *arguments
            )


def test_both_scan_protobuf_alike(fault_seed):
    rng = random.Random(fault_seed)
    for _ in range(15):
        generator = proto_schemas.Generator(rng)
        _, message = proto_schemas.writer_and_class(generator.file(), "1")
        table = b"".join(
            struct.pack("4q", each.number, ENCODINGS[each.type].wire_type, label_of(each), oneof)
            for each in sorted(message.DESCRIPTOR.fields, key=lambda field: field.number)
            for oneof in [0 if each.containing_oneof else -1]
            if rng.random() < 0.9
        )
        bodies = [generator.fill(message()).SerializeToString(deterministic=True) for _ in range(8)]
        for _ in range(15):
            data, offsets = joined(rng, rng.sample(bodies, 3))
            spans, rows = np.repeat(offsets, 2)[1:-1], np.array([0, 2, 2, 3])
            arguments = data, spans.data, rows.data, table, rng.random() < 0.1
            expected = outcome(scan_twin.scan_protobuf, *arguments)
            assert outcome(compiled.scan_protobuf, *arguments) == expected


@pytest.mark.parametrize("positions", [[0, 2], [-1, 0], [1, 0]])
def test_positions_outside_the_data_are_refused(positions):
    words, one_row = np.array(positions).data, np.array([0, 1]).data
    with pytest.raises(ValueError, match="positions are invalid"):
        compiled.scan_avro(b"\0", words, b"")
    with pytest.raises(ValueError, match="positions are invalid"):
        compiled.scan_protobuf(b"\0", words, one_row, b"", False)
    with pytest.raises(ValueError, match="positions are invalid"):
        compiled.scan_protobuf(b"\0", one_row, words, b"", False)
