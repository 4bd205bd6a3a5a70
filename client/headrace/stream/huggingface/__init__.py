"""Making Hugging Face's Accelerate and `Trainer` read a stream as one share per rank.

Accelerate assumes that an iterable dataset yields all rows on every rank, and shares them out
itself. A stream is shared out already, so all but one rank's rows would be lost. Neither library
has a hook by which a dataset can say so. Once a program has both a stream and one of these
libraries, a few of their functions are therefore wrapped. For anything but a stream, each wrapper
calls the original.
"""

import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

_ADAPTERS = {"accelerate.accelerator": "accelerator", "transformers.trainer": "trainer"}


def adapt_imported() -> None:
    """Adapt the libraries that the program has imported. An adapter acts when it is imported."""
    for library, adapter in _ADAPTERS.items():
        if library in sys.modules:
            import_module(f"{__name__}.{adapter}")


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function with a wrapper, which is given the original as its first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, wrapped)
