"""The registry's refusals, with the error codes that Confluent's clients act on."""

from enum import IntEnum

from headrace.errors import shorten


class RegistryCode(IntEnum):
    """An `error_code` of Confluent's REST API. Its first three digits are the HTTP status."""

    SUBJECT_NOT_FOUND = 40401
    VERSION_NOT_FOUND = 40402
    SCHEMA_NOT_FOUND = 40403
    SUBJECT_SOFT_DELETED = 40404
    SUBJECT_NOT_SOFT_DELETED = 40405
    VERSION_SOFT_DELETED = 40406
    VERSION_NOT_SOFT_DELETED = 40407
    COMPATIBILITY_NOT_CONFIGURED = 40408
    MODE_NOT_CONFIGURED = 40409
    INCOMPATIBLE_SCHEMA = 40901
    INVALID_SCHEMA = 42201
    INVALID_VERSION = 42202
    INVALID_COMPATIBILITY_LEVEL = 42203
    INVALID_MODE = 42204
    OPERATION_NOT_PERMITTED = 42205
    REFERENCE_EXISTS = 42206
    INVALID_SUBJECT = 42208
    SCHEMA_TOO_LARGE = 42209
    INVALID_RULE_SET = 42210


class RegistryError(Exception):
    """A request that the registry refuses. A lack of rights is an `ApiError` instead."""

    def __init__(self, code: RegistryCode, message: str) -> None:
        super().__init__(shorten(message))
        self.code = code

    @property
    def status(self) -> int:
        return self.code // 100
