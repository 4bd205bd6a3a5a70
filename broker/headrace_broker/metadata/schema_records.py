"""The schema registry's cluster records, and the rule that keeps its ids unique.

The values are JSON. Each key is under `state/facts/`:

schema/GUID                     `Schema`, which never changes, since its GUID is a hash of it
schema-version/SUBJECT/VERSION  `SubjectVersion`: the id and the GUID of a subject's version
schema-retired/ID               the GUID that an id stood for, once a version that had it is gone
schema-config/SUBJECT           `Config`; the empty subject has the whole registry's
schema-counter/next-id          the next free id, which every change to the registry writes again

`schemas/` reads and changes them. They are defined here because backups, recoveries and folders
that move between clusters carry them too (`schema_merge.py`).
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Self
from uuid import UUID

import msgspec

SCHEMA, VERSION, RETIRED = "schema", "schema-version", "schema-retired"
CONFIG, COUNTER = "schema-config", "schema-counter"
KINDS = (COUNTER, CONFIG, RETIRED, SCHEMA, VERSION)
"""Every kind, in an order in which no record is written before one that it needs."""
NEXT_ID = (COUNTER, "next-id")
GLOBAL = ""
"""The subject under which the whole registry's `Config` is stored."""
MAX_ID = 2**31 - 1
"""A record's framing holds the id as a signed 32-bit integer."""

_ID_GAP = 100_000
_ID_EPOCH_S = 1_735_689_600
"""The start of 2025. The seconds since then fit in an id until 2093."""

SchemaType = Literal["AVRO", "PROTOBUF", "JSON"]
RecordKey = tuple[str, str]
"""The kind and the key of a cluster record."""
Records = Mapping[RecordKey, bytes]
Changes = dict[RecordKey, bytes | None]
"""New values of cluster records. None deletes one."""


class VersionKey(NamedTuple):
    """The name of one version of a subject."""

    subject: str
    version: int

    @classmethod
    def parse(cls, text: str) -> Self:
        subject, _, version = text.rpartition("/")
        return cls(subject, int(version))

    @property
    def record_key(self) -> RecordKey:
        return VERSION, f"{self.subject}/{self.version}"


class Reference(msgspec.Struct, frozen=True):
    """A schema's use of another, which it knows by `name`."""

    name: str
    subject: str
    version: int
    guid: UUID
    """The schema that is meant, even if a recovery has given its version another number."""


class Schema(msgspec.Struct, frozen=True, omit_defaults=True):
    """A schema's contents, which any number of subjects may share."""

    type: SchemaType
    text: str
    references: tuple[Reference, ...] = ()
    descriptor: str = ""
    """For Protobuf, the same file as a `FileDescriptorProto`, in base64."""


class SubjectVersion(msgspec.Struct, frozen=True, omit_defaults=True):
    """One version of a subject."""

    id: int
    guid: UUID
    is_deleted: bool = False
    """Whether the version is soft-deleted: left out of listings, while its id still resolves."""
    imported_guid: UUID | None = None
    """The GUID that another registry gave the schema, which records may have in their headers."""
    holders: tuple[str, ...] = ()
    """Users who have no right on the subject, and registered this import (`schemas/rights.py`)."""


class Config(msgspec.Struct, frozen=True, omit_defaults=True):
    """The settings of a subject, or of the whole registry. None leaves a setting to the default."""

    compatibility: str | None = None
    policy: str | None = None
    normalize: bool | None = None
    mode: str | None = None


def next_id_in(records: Records) -> int:
    return int(records.get(NEXT_ID, 1))


def next_id_after_loss(next_id: int, *, now_ms: int) -> int:
    """Return where ids go on after a restore or a recovery, past any that were forgotten.

    The gap covers the ids that were handed out after `next_id` was saved. The clock covers one
    backup that is restored twice, and a gap that was too small.
    """
    return max(next_id + _ID_GAP, now_ms // 1000 - _ID_EPOCH_S)
