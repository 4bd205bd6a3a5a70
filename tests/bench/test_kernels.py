"""What the kernels cost, beside their Python twins. `make bench-kernels` times them.

In any other run each is called once, for its answer.
"""

import pytest

from headrace.checksum import crc32c
from headrace.records import kernel, kernel_twin
from headrace.records.batch import HEADER_BYTES
from tests.support.records import batch_of

RECORDS = 150
BATCH = batch_of(*[bytes(100)] * RECORDS, timestamp=1)
CALLS = {
    "check_records": ((BATCH[HEADER_BYTES:], RECORDS), lambda found: found == (0, 0, RECORDS)),
    "is_plain_batch": ((BATCH, 1.0, crc32c), lambda found: found is True),
    "list_records": ((BATCH[HEADER_BYTES:],), lambda found: len(found) == RECORDS),
    "list_keys": ((BATCH[HEADER_BYTES:],), lambda found: len(found) == RECORDS),
    "least_timestamp_delta": ((BATCH[HEADER_BYTES:],), lambda found: found == 0),
    "locate_fields": ((BATCH[HEADER_BYTES:],), lambda found: len(found[0]) == RECORDS * 6 * 8),
    "select_batches": (
        (BATCH, 0, 0, RECORDS, len(BATCH), 2**32 - 1, crc32c),
        lambda found: found == (0, len(BATCH), RECORDS),
    ),
}


@pytest.mark.parametrize("module", [kernel, kernel_twin], ids=["in use", "twin"])
@pytest.mark.parametrize("name", kernel.__all__)
def test_a_batch_of_16_kib(benchmark, name, module):
    benchmark.group = name
    arguments, is_right = CALLS[name]
    assert is_right(benchmark(getattr(module, name), *arguments))
