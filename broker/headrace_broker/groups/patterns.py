"""The regular expressions by which consumers subscribe (KIP-848). They are RE2's, as in Kafka.

RE2 runs on the event loop. Its time is linear, but in the size of the compiled program as well as
of the name, and parsing a Unicode class such as `\\pL` takes a thousand times as long as a letter.
"""

from functools import lru_cache
from typing import Any

import re2

from headrace_broker.errors import ApiError, Code

_MAX_CHARACTERS = 8192
_MAX_UNICODE_CLASSES = 16
_MAX_INSTRUCTIONS = 8192
_MAX_MEMORY_BYTES = 1 << 20
"""Makes RE2 give up early on a program that is far too large."""


@lru_cache(maxsize=256)
def check_pattern(regex: str) -> None:
    """Refuse a pattern that is not valid, or that would hold up the event loop."""
    if len(regex) > _MAX_CHARACTERS:
        cause = f"has {len(regex):,} characters, and may have {_MAX_CHARACTERS:,}"
    elif regex.lower().count("\\p") > _MAX_UNICODE_CLASSES:
        cause = f"has over {_MAX_UNICODE_CLASSES} Unicode classes, and topic names are ASCII"
    elif _compile(regex, _MAX_MEMORY_BYTES).programsize > _MAX_INSTRUCTIONS:
        cause = f"compiles to over {_MAX_INSTRUCTIONS:,} instructions"
    else:
        return
    raise ApiError(Code.INVALID_REGULAR_EXPRESSION, f"the pattern {cause}; use a simpler one")


@lru_cache(maxsize=256)
def compile_pattern(regex: str) -> Any:
    """Compile a member's pattern without the limits, which `check_pattern` applied on arrival."""
    return _compile(regex, re2.Options().max_mem)


def _compile(regex: str, max_memory_bytes: int) -> Any:
    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, True, max_memory_bytes
    try:
        return re2.compile(regex, options)
    except re2.error as error:
        cause = f"{regex!r} is no RE2 pattern ({error.args[0].decode(errors='replace')})"
        raise ApiError(Code.INVALID_REGULAR_EXPRESSION, cause) from None
