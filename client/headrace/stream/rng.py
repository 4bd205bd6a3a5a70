"""Per-batch random generators for a `transform`, whose threads cannot reproducibly share one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np

from headrace.errors import InvalidArgument
from headrace.stream.formats import import_torch
from headrace.stream.rows import seed_words

_TRANSFORM = 1
"""The spawn key that keeps these generators independent of the shuffle's."""
_step: ContextVar[tuple[Sequence[int], dict[str, Any]]] = ContextVar("step")


def transform_rng(format: Literal["numpy", "torch"] = "numpy") -> Any:
    """Return the generator of the batch that this thread's `transform` is working on.

    It is a `numpy.random.Generator` or a CPU `torch.Generator`, and depends on the stream's seed,
    the epoch, the rank and the step alone. Calls for one batch return the same generator.
    """
    if format not in ("numpy", "torch"):
        raise InvalidArgument(f"format is {format!r}; use numpy or torch")
    if (step := _step.get(None)) is None:
        raise InvalidArgument("there is no batch to draw for; call this in a stream's transform")
    seed, generators = step
    if format not in generators:
        entropy = np.random.SeedSequence(seed_words(seed), spawn_key=[_TRANSFORM])
        if format == "numpy":
            generators[format] = np.random.Generator(np.random.PCG64(entropy))
        else:
            number = int(entropy.generate_state(1, np.uint64)[0])
            generators[format] = import_torch().Generator().manual_seed(number)
    return generators[format]


@contextmanager
def seeded(seed: Sequence[int]) -> Iterator[None]:
    """Make `transform_rng` derive its generators from `seed` within the `with` block."""
    token = _step.set((seed, {}))
    try:
        yield
    finally:
        _step.reset(token)
