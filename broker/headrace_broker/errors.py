"""The ways in which the broker fails on purpose."""

from enum import IntEnum

from headrace.errors import Error


class Code(IntEnum):
    """The Kafka error codes that this broker answers with."""

    NONE = 0
    OFFSET_OUT_OF_RANGE = 1
    CORRUPT_MESSAGE = 2
    UNKNOWN_TOPIC_OR_PARTITION = 3
    MESSAGE_TOO_LARGE = 10
    INVALID_TOPIC = 17
    INVALID_REQUIRED_ACKS = 21
    INVALID_TIMESTAMP = 32
    UNSUPPORTED_VERSION = 35
    TOPIC_ALREADY_EXISTS = 36
    INVALID_PARTITIONS = 37
    INVALID_REPLICATION_FACTOR = 38
    INVALID_REPLICA_ASSIGNMENT = 39
    INVALID_CONFIG = 40
    INVALID_REQUEST = 42
    OUT_OF_ORDER_SEQUENCE_NUMBER = 45
    INVALID_PRODUCER_EPOCH = 47
    INVALID_TXN_STATE = 48
    KAFKA_STORAGE_ERROR = 56
    FETCH_SESSION_ID_NOT_FOUND = 70
    FENCED_LEADER_EPOCH = 74
    UNKNOWN_LEADER_EPOCH = 75
    UNSUPPORTED_COMPRESSION_TYPE = 76
    INVALID_RECORD = 87
    UNKNOWN_TOPIC_ID = 100


class Refused(Exception):
    """One part of a request cannot be served. The door turns this into that part's answer."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class Gone(Refused):
    """A snapshot does not exist, has expired, or has lost its data."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.OFFSET_OUT_OF_RANGE, message)


class StartupError(Error):
    """The broker cannot start, and has discarded nothing."""


class SyncFailed(Error):
    """A sync failed, so the page cache no longer says what is on disk. The broker must stop."""


def require_version(found: int, supported: int, *, of: object) -> None:
    if found > supported:
        raise StartupError(
            f"{of} has format version {found}, and this Headrace reads up to {supported}; "
            "upgrade Headrace"
        )
