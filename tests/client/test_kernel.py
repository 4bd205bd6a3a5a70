"""The compiled kernel and its Python twin, held to the same answers."""

import importlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.checksum import crc32c
from headrace.records import kernel_twin
from headrace.records.batch import HEADER_BYTES, stamp
from tests.support.records import altered, batch_of

values = st.lists(st.binary(max_size=200), min_size=1, max_size=5)
edits = st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), max_size=3)


@pytest.fixture(scope="module")
def compiled():
    try:
        return importlib.import_module("headrace.records._kernel")
    except ImportError:
        pytest.skip("the C module was not built")


@pytest.fixture(params=["compiled", "twin"])
def kernel(request):
    return request.getfixturevalue("compiled") if request.param == "compiled" else kernel_twin


def log_of(*batches):
    offset, data = 0, bytearray()
    for contents in batches:
        batch = batch_of(*contents, timestamp=1)
        stamp(batch, base_offset=offset, leader_epoch=0)
        data += batch
        offset += len(contents)
    return data


def edited(data, changes):
    data = bytearray(data)
    for position, byte in changes:
        data[position % len(data)] = byte
    return memoryview(data)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize(
    "change",
    [
        {"base_offset": 1},
        {"magic": 1},
        {"attributes": 0x100},
        {"last_offset_delta": 0},
        {"record_count": 3, "last_offset_delta": 2},
        {"max_timestamp": 4},
        {"base_timestamp": 6, "max_timestamp": 6},
        {"producer_id": 0},
    ],
    ids=str,
)
def test_a_batch_with_anything_to_refuse_or_correct_is_not_plain(kernel, change):
    batch = batch_of(b"a", b"b", timestamp=5)
    assert kernel.is_plain_batch(batch, 5.0, crc32c)
    assert not kernel.is_plain_batch(memoryview(altered(batch, **change)), 5.0, crc32c)


def test_nor_is_a_table_or_a_damaged_batch(kernel):
    batch = batch_of(b"value", timestamp=5)
    for other in (batch_of(b"\xff" * 4, timestamp=5), edited(batch, [(-3, 0)]), batch[:-1]):
        assert not kernel.is_plain_batch(other, 5.0, crc32c)


def test_records_are_listed_and_arrow_values_counted(kernel):
    contents = [b"", b"\xff\xff\xff\xffarrow", b"x" * 300]
    records = batch_of(*contents)[HEADER_BYTES:]
    assert kernel.check_records(records, 3) == (0, 1, 3)
    assert [records[at : at + size] for _, _, at, size in kernel.list_records(records)] == contents
    assert outcome(kernel.check_records, records, 2) == "bytes follow record 1, the last"
    assert outcome(kernel.check_records, records, 4) == "record 3 is malformed"


def test_a_selection_stops_at_its_limits_and_at_damage(kernel):
    data = log_of([b"a"], [b"b"], [b"c"])
    size = len(data) // 3

    def select(start_offset, end_offset, max_bytes=10**6):
        limits = (start_offset, end_offset, max_bytes)
        return outcome(kernel.select_batches, memoryview(data), 0, *limits, 0, crc32c)

    assert select(1, 3) == (size, 3 * size, 3)
    assert select(0, 2) == (0, 2 * size, 2)
    assert select(0, 3, 0) == (0, size, 1)
    for position in (2 * size - 2, size + 15):  # In a value, and in the leader epoch.
        data[position] ^= 1
        assert select(0, 3) == (0, size, 1)
        assert select(1, 3) == "the batch at offset 1 is damaged"
        data[position] ^= 1


@given(values, edits, st.integers(-1, 1))
def test_the_twins_agree_on_records(compiled, contents, changes, miscount):
    records = edited(batch_of(*contents)[HEADER_BYTES:], changes)
    calls = {"check_records": [len(contents) + miscount], "list_records": [], "list_keys": []}
    for name, arguments in calls.items():
        first, second = (
            outcome(getattr(k, name), records, *arguments) for k in (compiled, kernel_twin)
        )
        assert first == second


@given(st.lists(values, min_size=1, max_size=4), edits, st.integers(0, 9), st.integers(0, 900))
def test_the_twins_agree_on_batches(compiled, batches, changes, start, max_bytes):
    arguments = (edited(log_of(*batches), changes), 0, start, 12, max_bytes, 100, crc32c)
    assert outcome(compiled.select_batches, *arguments) == outcome(
        kernel_twin.select_batches, *arguments
    )
