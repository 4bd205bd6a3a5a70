"""Every error that Headrace raises on purpose. A message is one line: the cause, then the fix."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice

_MAX_MISSPELT_CHARACTERS = 100
_MAX_CANDIDATES = 1000


class Error(Exception):
    """The base of all of Headrace's errors."""


class InvalidArgument(Error, ValueError):
    """An argument or a setting has a value that cannot be used."""


class BrokerUnavailable(Error, ConnectionError):
    """The broker cannot be reached, or stopped answering."""


class AccessDenied(Error):
    """The broker and the client do not accept each other, or the user lacks a right."""


class TopicNotFound(Error, LookupError):
    """The broker has no topic of that name."""


class TopicExists(Error):
    """The broker already has a topic of that name."""


class GroupNotFound(Error, LookupError):
    """The broker has no consumer group of that name."""


class GroupNotEmpty(Error):
    """A group cannot be changed while it has members."""


class CommitFailed(Error):
    """A consumer's offsets were not stored, so its records may be delivered again."""


class ColumnNotFound(Error, LookupError):
    """A table has no column of that name."""


class SnapshotUnavailable(Error, LookupError):
    """A snapshot does not exist, has expired, or its data is gone."""


class DeliveryFailed(Error):
    """The broker did not acknowledge some records."""


class DataError(Error, ValueError):
    """A file or a topic holds data that cannot be read as asked."""


class MissingExtra(Error, ImportError):
    """An optional dependency is not installed."""


def missing_extra(feature: str, *, package: str, extra: str) -> MissingExtra:
    return MissingExtra(
        f"{feature} needs {package}; install Headrace's `{extra}` extra, "
        f'as in pip install ".[{extra}]"'
    )


def topic_not_found(name: str, known: Iterable[str]) -> TopicNotFound:
    fix = did_you_mean(name, known) or "see `headrace topic list`, or create it"
    return TopicNotFound(f"there is no topic {name!r}; {fix}")


def no_leader(topic: str, partition: int) -> BrokerUnavailable:
    return BrokerUnavailable(
        f"partition {partition} of {topic!r} has no leader; see `headrace cluster status`"
    )


def one_line(error: Error) -> str:
    """Return an error's message, with the notes that were added on its way."""
    return "; ".join([str(error), *getattr(error, "__notes__", ())])


def did_you_mean(word: str, known: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    """Return a question that suggests the nearest known word, if one is near."""
    # The broker calls this on its event loop, and difflib's time is quadratic in a word's length.
    if len(word) > _MAX_MISSPELT_CHARACTERS:
        return None
    matches = get_close_matches(word, list(islice(known, _MAX_CANDIDATES)), n=1, cutoff=cutoff)
    return f"did you mean {matches[0]!r}?" if matches else None
