"""What topics, by Kafka's rule, and snapshots may be called."""

import re

from headrace.errors import InvalidArgument

_LEGAL = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")


def check_topic_name(name: str) -> None:
    if not (isinstance(name, str) and _LEGAL.fullmatch(name)):
        raise InvalidArgument(
            f"{name!r} is not a legal topic name; use up to 249 letters, digits, '.', '_' and '-'"
        )


def check_snapshot_name(name: str) -> None:
    if not (
        isinstance(name, str) and 0 < len(name) < 250 and name.isprintable() and name.strip(".")
    ):
        raise InvalidArgument(
            f"{name!r} is not a snapshot name; use up to 249 printable characters"
        )
