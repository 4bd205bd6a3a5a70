"""Converts the many exceptions that pyarrow raises on bad data into one `DataError`."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from headrace.errors import DataError, Error

_FAILURES = (
    pa.ArrowException,
    struct.error,
    ArithmeticError,
    LookupError,
    NotImplementedError,
    OSError,
    TypeError,
    ValueError,
)


@contextmanager
def as_data_error(failure: str, *, foreign: bool = False) -> Iterator[None]:
    """Re-raise an exception caused by bad data as a `DataError` that starts with `failure`.

    Set `foreign` when reading a schema. That runs the code of extension types, which may raise
    anything, so every `Exception` is converted. Headrace's own errors always pass through.
    """
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if not (foreign or isinstance(error, _FAILURES)):
            raise
        cause = str(error).partition("\n")[0]
        raise DataError(f"{failure}: {cause}") from None
