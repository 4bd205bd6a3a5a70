"""pyarrow's many errors over what a producer wrote, as one `DataError`."""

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
    """`foreign` is for reading a schema, where an extension type's own code may raise anything."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if not (foreign or isinstance(error, _FAILURES)):
            raise
        cause = str(error).partition("\n")[0]
        raise DataError(f"{failure}: {cause}") from None
