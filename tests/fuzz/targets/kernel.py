"""The C kernel, built with sanitizers at `KERNEL`, gives what its twin gives."""

import ctypes
import importlib.util
import os
from contextlib import contextmanager, suppress

from headrace.checksum import crc32c
from headrace.records import kernel_twin
from tests.fuzz.mutation import Liar
from tests.fuzz.records import some_values, write_batch, write_records

_compiled = importlib.util.module_from_spec(
    importlib.util.spec_from_file_location("_kernel", os.environ["KERNEL"])
)
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


@contextmanager
def _on_the_heap(data):
    """A `bytes` has a header before it and a zero after it, where a stray read would go unseen."""
    address = _libc.malloc(len(data))
    ctypes.memmove(address, data, len(data))
    yield memoryview((ctypes.c_char * len(data)).from_address(address))
    _libc.free(ctypes.c_void_p(address))


def _checksum(covered):
    return crc32c(bytes(covered))  # The sanitizer watches a copy, but not the checksum's own reads.


def _outcome(function, *arguments):
    try:
        return function(*arguments)
    except ValueError as error:
        return str(error)


def _compare(name, data, *arguments):
    with _on_the_heap(data) as exact:
        found = _outcome(getattr(_compiled, name), exact, *arguments)
    expected = _outcome(getattr(kernel_twin, name), memoryview(data), *arguments)
    assert found == expected, (name, data, arguments, found, expected)
    return "refused" if isinstance(found, str) else "accepted"


def _int64(liar, value):
    return int.from_bytes(liar.fixed(value, 8), signed=True)


def _records(liar):
    records = write_records(liar, values := some_values(liar.rng))
    for name in ("list_records", "list_keys", "locate_fields", "least_timestamp_delta"):
        _compare(name, records)
    return "records " + _compare("check_records", records, _int64(liar, len(values)))


def _batches(liar):
    rng, data = liar.rng, b""
    first = end = rng.choice([0, 1000, 2**32 - 2, 2**63 - 4])
    for _ in range(rng.randint(1, 4)):
        count, records = rng.randint(1, 3), rng.randbytes(rng.randrange(40))
        data += write_batch(liar, records, count, base_offset=end, leader_epoch=rng.randrange(3))
        end += count
    start, end = sorted(min(rng.randint(first, end + 1), 2**63 - 1) for _ in range(2))
    limits = (first, start, end, rng.randrange(400), 2)
    told = [_int64(liar, limit) for limit in limits]
    return "batches " + _compare("select_batches", liar.edited(data), *told, _checksum)


def _produced(liar):
    records, newest = write_records(liar, values := some_values(liar.rng)), 0
    with suppress(ValueError):
        newest = kernel_twin.check_records(memoryview(records), len(values))[0]
    batch = write_batch(liar, records, len(values), base_timestamp=0, max_timestamp=newest)
    max_time = liar.rng.choice([0.0, 1e19, 1e19])
    _compare("is_plain_batch", bytes(batch), max_time, _checksum)
    is_plain = kernel_twin.is_plain_batch(memoryview(batch), max_time, crc32c)
    return "a plain batch" if is_plain else "another batch"


def case(rng):
    return rng.choice([_records, _batches, _produced])(Liar(rng))
