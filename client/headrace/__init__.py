"""Headrace's client: write with `Producer`, train from `Stream`, manage topics with `Admin`.

The names exported here are the public API. Submodules are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from headrace.errors import (
    BrokerUnavailable,
    ColumnNotFound,
    DataError,
    DeliveryFailed,
    Error,
    InvalidArgument,
    MissingExtra,
    SnapshotUnavailable,
    TopicExists,
    TopicNotFound,
)

if TYPE_CHECKING:
    from headrace.admin import Admin, PartitionInfo, SnapshotInfo, TopicInfo
    from headrace.gpu.caps import limit_gpu_memory
    from headrace.producer import Producer
    from headrace.profiling.session import Profile, profile
    from headrace.stream.stream import Stream

__all__ = [
    "Admin",
    "BrokerUnavailable",
    "ColumnNotFound",
    "DataError",
    "DeliveryFailed",
    "Error",
    "InvalidArgument",
    "MissingExtra",
    "PartitionInfo",
    "Producer",
    "Profile",
    "SnapshotInfo",
    "SnapshotUnavailable",
    "Stream",
    "TopicExists",
    "TopicInfo",
    "TopicNotFound",
    "limit_gpu_memory",
    "profile",
]

# Loaded on use: a broker needs none of these, and a trainer has no use for librdkafka.
_MODULES = {
    "Admin": "headrace.admin",
    "PartitionInfo": "headrace.admin",
    "Producer": "headrace.producer",
    "Profile": "headrace.profiling.session",
    "SnapshotInfo": "headrace.admin",
    "Stream": "headrace.stream.stream",
    "TopicInfo": "headrace.admin",
    "limit_gpu_memory": "headrace.gpu.caps",
    "profile": "headrace.profiling.session",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return __all__
