"""The per-record loops: the C extension if it was built and loads, otherwise its Python twin.

`kernel_twin.py` documents each function.
"""

import logging

__all__ = [
    "check_records",
    "is_plain_batch",
    "least_timestamp_delta",
    "list_keys",
    "list_records",
    "locate_fields",
    "select_batches",
]

try:
    from headrace.records._kernel import (
        check_records,
        is_plain_batch,
        least_timestamp_delta,
        list_keys,
        list_records,
        locate_fields,
        select_batches,
    )
except ImportError as error:
    from headrace.records.kernel_twin import (
        check_records,
        is_plain_batch,
        least_timestamp_delta,
        list_keys,
        list_records,
        locate_fields,
        select_batches,
    )

    logging.getLogger("headrace").warning(
        "Headrace's C module %s, so records are checked in Python, many times slower; "
        "install a C compiler and reinstall Headrace",
        "is missing" if isinstance(error, ModuleNotFoundError) else f"does not load ({error})",
    )
