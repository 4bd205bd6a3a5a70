"""Kafka's rule for topic names."""

import re

from headrace.errors import InvalidArgument

_LEGAL = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")


def check_topic_name(name: str) -> None:
    if not (isinstance(name, str) and _LEGAL.fullmatch(name)):
        raise InvalidArgument(
            f"{name!r} is not a legal topic name; use up to 249 letters, digits, '.', '_' and '-'"
        )
