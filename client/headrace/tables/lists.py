"""List columns as flat values and lengths, whichever of Arrow's list types they have."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.tables.numbers import view_of


def is_variable_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def list_lengths(array: pa.Array) -> NDArray[np.int64]:
    """Return how many of `array.flatten()`'s values each row has. A null list has none."""
    return view_of(array.value_lengths(), null=0).astype(np.int64)


def count_tokens(documents: pa.Array, *, has_eos: bool) -> NDArray[np.int64]:
    """Return how many tokens each document takes when packed. An empty one takes no `eos`."""
    lengths = list_lengths(documents)
    return lengths + (lengths > 0) if has_eos else lengths
