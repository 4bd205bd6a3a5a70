"""Text, bytes and a user's own function."""

import os
import pickle

import numpy as np
import pyarrow as pa
import pytest

import headrace
from tests.support.events import produce
from tests.support.tables import read_table


def parse(value):
    number = int(value)
    pixels, tokens = np.full((2, 3), number, np.uint8), np.arange(number % 3, dtype=np.int32)
    price = 1.5 if number == 50 else 1
    return {
        "n": np.int64(number),
        "price": price,
        "pixels": pixels,
        "tokens": tokens,
        "pid": os.getpid(),
    }


def test_text_and_bytes_are_one_column(broker, topic):
    produce(broker, topic, ["é", b"", None, b"\xff"])
    assert read_table(broker, topic, decode="bytes")["value"].to_pylist() == [
        "é".encode(),
        b"",
        b"\xff",
    ]
    with pytest.raises(headrace.DataError, match=r"offset 3 .*not UTF-8"):
        read_table(broker, topic, decode="text")
    options = {"decode": "text", "on_error": "skip", "filters": [("value", "!=", "")]}
    assert read_table(broker, topic, **options).to_pydict() == {"value": ["é"]}


@pytest.mark.parametrize(
    ("value", "format"),
    [
        (b'{"a": 1}', "json"),
        (b'\0\0\0\0\1{"a": 1}', "json"),
        (b"\x81\xa1a\x01", "msgpack"),
        (b"\0\0\0\0\1\x06ada\x54", "avro"),
        (b"\0\0\0\0\1\0\x0a\x03ada\x10\x80\x80\x80\x80\x80\x31", "protobuf"),
        (b"GET /", "text"),
        (b"\xff\xd8\xff", "bytes"),
    ],
)
def test_without_decode_the_error_names_the_format(broker, topic, value, format):
    produce(broker, topic, [None, value])
    with pytest.raises(headrace.DataError, match=f'offset 1 .* decode="{format}"'):
        read_table(broker, topic)


def test_a_function_runs_in_the_trainer_and_its_rows_are_typed_from_every_record(broker, topic):
    produce(broker, topic, map(str, range(100)))
    options = {"decode": parse, "metadata": ["offset"], "filters": [("n", ">=", 40)]}
    with headrace.Stream(broker.address, topic, batch_size=30, **options) as stream:
        first, state = next(iter(stream)), stream.state_dict()
        with pickle.loads(pickle.dumps(stream)) as copy:
            copy.load_state_dict(state)
            [rest] = copy
    assert (first["n"].tolist(), rest["_offset"].tolist()) == ([*range(40, 70)], [*range(70, 100)])
    assert (first["price"][10], set(first["pid"])) == (1.5, {os.getpid()})
    assert (first["pixels"].shape, first["pixels"].dtype) == ((30, 2, 3), np.uint8)
    assert (first["tokens"][1].tolist(), first["tokens"][1].dtype) == ([0, 1], np.int32)


def test_a_function_that_raises_names_the_record_or_has_it_skipped(broker, topic):
    produce(broker, topic, ["1", "two", "3"], key=str)
    with pytest.raises(headrace.DataError, match=r"offset 1 .*ValueError"):
        read_table(broker, topic, decode=parse)
    options = {"decode": parse, "on_error": "skip", "columns": ["n"], "metadata": ["key"]}
    assert read_table(broker, topic, **options).to_pydict() == {"n": [1, 3], "_key": [b"0", b"2"]}


def test_with_a_schema_a_function_runs_once_for_each_record(broker, topic):
    produce(broker, topic, map(str, range(10)))
    calls = []
    options = {"decode": lambda value: calls.append(value) or {"n": int(value)}}
    table = read_table(broker, topic, schema=pa.schema({"n": "int8"}), **options)
    assert (table["n"].to_pylist(), len(calls)) == ([*range(10)], 10)
