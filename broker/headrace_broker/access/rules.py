"""The users and the ACLs, as a broker's metadata store or a cluster's keeps them."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from headrace.connection.credentials import ITERATIONS, SALT_BYTES
from headrace_broker.access.acls import Acl, Acls
from headrace_broker.access.scram import ScramCredential

T_co = TypeVar("T_co", covariant=True)

_USER, _ACL = "user", "acl"


class RuleRecords(Protocol[T_co]):
    def cluster_records(self, kind: str) -> dict[str, bytes]: ...

    def change_cluster_records(self, kind: str, changes: Mapping[str, bytes | None]) -> T_co: ...


class Rules(NamedTuple):
    """A change gives new ones, so whoever remembers a decision can tell that it is stale."""

    users: Mapping[str, tuple[ScramCredential, ...]]
    acls: Acls


def load_rules(keeper: RuleRecords[object]) -> Rules:
    decode = msgspec.json.decode
    users = {
        name: _without_replaced(decode(keys, type=tuple[ScramCredential, ...]))
        for name, keys in keeper.cluster_records(_USER).items()
    }
    return Rules(users, Acls(decode(acl, type=Acl) for acl in keeper.cluster_records(_ACL)))


def _without_replaced(stored: tuple[ScramCredential, ...]) -> tuple[ScramCredential, ...]:
    """Leave out a credential that is known to hold a replaced password.

    Earlier releases kept a user's other credential, behind the new one, when a request set only
    one. `headrace user` always sets both, so one of its credentials behind another tool's is stale.
    """
    is_stale = [*map(_is_from_user_command, stored)] == [False, True]
    return stored[:1] if is_stale else stored


def _is_from_user_command(keys: ScramCredential) -> bool:
    # Kafka's own salts are letters and digits, and sometimes have the same length.
    return (keys.iterations, len(keys.salt)) == (ITERATIONS, SALT_BYTES) and not keys.salt.isalnum()


def store_users(
    keeper: RuleRecords[T_co], users: Mapping[str, Collection[ScramCredential]]
) -> T_co:
    """A user with no keys is removed."""
    encode = msgspec.json.encode
    return keeper.change_cluster_records(
        _USER, {name: encode(keys) if keys else None for name, keys in users.items()}
    )


def store_acls(keeper: RuleRecords[T_co], acls: Collection[Acl], *, present: bool) -> T_co:
    keys = (msgspec.json.encode(acl).decode() for acl in acls)
    return keeper.change_cluster_records(_ACL, dict.fromkeys(keys, b"" if present else None))
