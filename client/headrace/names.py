"""Validates the names of topics (by Kafka's rules), snapshots and users."""

import re

from headrace.errors import InvalidArgument

MAX_TOPIC_NAME = 249
_LEGAL = re.compile(rf"(?!\.\.?$)[A-Za-z0-9._-]{{1,{MAX_TOPIC_NAME}}}")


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


def check_user_name(name: str) -> None:
    # HTTP's Basic scheme ends a name at its first colon, and `super_users` at a comma.
    legal = isinstance(name, str) and 0 < len(name) < 250 and name.isprintable()
    if not legal or name == "*" or name != name.strip() or {":", ","} & set(name):
        raise InvalidArgument(
            f"{name!r} is not a user name; use up to 249 printable characters, with no ':' or ','"
        )
