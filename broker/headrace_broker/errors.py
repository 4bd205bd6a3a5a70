"""The broker's exceptions, Kafka's error codes, and rate-limited warnings."""

import logging
import time
from collections.abc import Sequence
from enum import IntEnum

from headrace.errors import Error, shorten

_WARNINGS_PER_MINUTE = _HOSTS_PER_MINUTE = 30
_warned: dict[int, dict[str | None, set[str]]] = {}


class Code(IntEnum):
    """The Kafka error codes that this broker answers with."""

    NONE = 0
    OFFSET_OUT_OF_RANGE = 1
    CORRUPT_MESSAGE = 2
    UNKNOWN_TOPIC_OR_PARTITION = 3
    LEADER_NOT_AVAILABLE = 5
    NOT_LEADER_OR_FOLLOWER = 6
    REQUEST_TIMED_OUT = 7
    MESSAGE_TOO_LARGE = 10
    OFFSET_METADATA_TOO_LARGE = 12
    COORDINATOR_LOAD_IN_PROGRESS = 14
    COORDINATOR_NOT_AVAILABLE = 15
    NOT_COORDINATOR = 16
    INVALID_TOPIC = 17
    NOT_ENOUGH_REPLICAS = 19
    NOT_ENOUGH_REPLICAS_AFTER_APPEND = 20
    INVALID_REQUIRED_ACKS = 21
    ILLEGAL_GENERATION = 22
    INCONSISTENT_GROUP_PROTOCOL = 23
    INVALID_GROUP_ID = 24
    UNKNOWN_MEMBER_ID = 25
    INVALID_SESSION_TIMEOUT = 26
    REBALANCE_IN_PROGRESS = 27
    INVALID_COMMIT_OFFSET_SIZE = 28
    TOPIC_AUTHORIZATION_FAILED = 29
    GROUP_AUTHORIZATION_FAILED = 30
    CLUSTER_AUTHORIZATION_FAILED = 31
    INVALID_TIMESTAMP = 32
    UNSUPPORTED_SASL_MECHANISM = 33
    ILLEGAL_SASL_STATE = 34
    UNSUPPORTED_VERSION = 35
    TOPIC_ALREADY_EXISTS = 36
    INVALID_PARTITIONS = 37
    INVALID_REPLICATION_FACTOR = 38
    INVALID_REPLICA_ASSIGNMENT = 39
    INVALID_CONFIG = 40
    INVALID_REQUEST = 42
    POLICY_VIOLATION = 44
    OUT_OF_ORDER_SEQUENCE_NUMBER = 45
    INVALID_PRODUCER_EPOCH = 47
    INVALID_TXN_STATE = 48
    INVALID_PRODUCER_ID_MAPPING = 49
    INVALID_TRANSACTION_TIMEOUT = 50
    TRANSACTIONAL_ID_AUTHORIZATION_FAILED = 53
    SECURITY_DISABLED = 54
    OPERATION_NOT_ATTEMPTED = 55
    KAFKA_STORAGE_ERROR = 56
    SASL_AUTHENTICATION_FAILED = 58
    NON_EMPTY_GROUP = 68
    GROUP_ID_NOT_FOUND = 69
    FETCH_SESSION_ID_NOT_FOUND = 70
    INVALID_FETCH_SESSION_EPOCH = 71
    FENCED_LEADER_EPOCH = 74
    UNKNOWN_LEADER_EPOCH = 75
    UNSUPPORTED_COMPRESSION_TYPE = 76
    MEMBER_ID_REQUIRED = 79
    PREFERRED_LEADER_NOT_AVAILABLE = 80
    GROUP_MAX_SIZE_REACHED = 81
    FENCED_INSTANCE_ID = 82
    ELIGIBLE_LEADERS_NOT_AVAILABLE = 83
    ELECTION_NOT_NEEDED = 84
    NO_REASSIGNMENT_IN_PROGRESS = 85
    GROUP_SUBSCRIBED_TO_TOPIC = 86
    INVALID_RECORD = 87
    UNSTABLE_OFFSET_COMMIT = 88
    THROTTLING_QUOTA_EXCEEDED = 89
    PRODUCER_FENCED = 90
    RESOURCE_NOT_FOUND = 91
    DUPLICATE_RESOURCE = 92
    UNACCEPTABLE_CREDENTIAL = 93
    UNKNOWN_TOPIC_ID = 100
    TRANSACTIONAL_ID_NOT_FOUND = 105
    FENCED_MEMBER_EPOCH = 110
    UNRELEASED_INSTANCE_ID = 111
    UNSUPPORTED_ASSIGNOR = 112
    STALE_MEMBER_EPOCH = 113
    MISMATCHED_ENDPOINT_TYPE = 114
    INVALID_REGULAR_EXPRESSION = 128


class ApiError(Exception):
    """A failure of one part of a request, which the Kafka or HTTP handler puts in the response."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(shorten(message))
        self.code = code

    def __reduce__(self) -> tuple[type["ApiError"], tuple[Code, str]]:
        """Pickle as a plain `ApiError`, so that the error can come back from a worker process."""
        return ApiError, (self.code, str(self))


class InvalidRecords(ApiError):
    """A batch was rejected for the records at `indexes`. Its producer may resend the others."""

    def __init__(self, code: Code, message: str, indexes: Sequence[int]) -> None:
        super().__init__(code, message)
        self.indexes = indexes


class SnapshotGone(ApiError):
    """A snapshot does not exist, has expired, or has lost its data."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.OFFSET_OUT_OF_RANGE, message)


class StartupError(Error):
    """The broker cannot start, and has discarded nothing."""


class SyncFailed(Error):
    """A sync failed, so the page cache may differ from what is on disk. The broker must stop."""


def warn_seldom(message: str, *, by: str | None = None) -> None:
    """Log a warning that clients can trigger at will, with duplicates and floods suppressed.

    Each message is logged once a minute at most, and each source has a limit per minute. Pass the
    client's host as `by` if it can vary the text, so that it uses up only its own limit.
    """
    if (minute := int(time.monotonic() // 60)) not in _warned:
        _warned.clear()
    sources = _warned.setdefault(minute, {None: set()})
    if by not in sources and len(sources) > _HOSTS_PER_MINUTE:
        return
    said, message = sources.setdefault(by, set()), shorten(message)
    if message not in said and len(said) < _WARNINGS_PER_MINUTE:
        said.add(message)
        logging.getLogger(__name__).warning("%s", message)


def over_limit(setting: str, limit: int, code: Code = Code.POLICY_VIOLATION) -> ApiError:
    """Return the error for a limit, and log it, since many Kafka responses carry no message."""
    warn_seldom(message := f"the broker has reached its {setting} of {limit:,}")
    return ApiError(code, message)


def require_version(found: int, supported: int, *, of: object) -> None:
    """Raise `StartupError` if a stored format is newer than this release can read."""
    if found > supported:
        raise StartupError(
            f"{of} has format version {found}, and this Headrace reads up to {supported}; "
            "upgrade Headrace"
        )
