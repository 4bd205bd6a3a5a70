"""Loads and stores the users and ACLs (together, the *rules*) as cluster records."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from headrace.connection.credentials import ITERATIONS, SALT_BYTES
from headrace_broker.access.acls import Acl, Acls
from headrace_broker.access.scram import ScramCredential

T_co = TypeVar("T_co", covariant=True)

_USER, _ACL = "user", "acl"


class RuleRecords(Protocol[T_co]):
    """A holder of cluster records: the running cluster, or a data folder's own metadata."""

    def cluster_records(self, kind: str) -> dict[str, bytes]: ...

    def change_cluster_records(self, kind: str, changes: Mapping[str, bytes | None]) -> T_co: ...


class Rules(NamedTuple):
    """An immutable snapshot of the users and ACLs.

    Every change makes a new object, so a cache of decisions can tell by identity that it is stale.
    """

    users: Mapping[str, tuple[ScramCredential, ...]]
    acls: Acls


def load_rules(store: RuleRecords[object]) -> Rules:
    decode = msgspec.json.decode
    users = {
        name: _without_replaced(decode(keys, type=tuple[ScramCredential, ...]))
        for name, keys in store.cluster_records(_USER).items()
    }
    return Rules(users, Acls(decode(acl, type=Acl) for acl in store.cluster_records(_ACL)))


def _without_replaced(stored: tuple[ScramCredential, ...]) -> tuple[ScramCredential, ...]:
    """Leave out a credential that is known to hold a replaced password.

    Data from earlier releases may have a user's old credential after the new one, where a request
    set only one mechanism. `headrace user` always sets both mechanisms, so a credential of its
    making that follows one from another tool is stale.
    """
    is_stale = [*map(_is_from_user_command, stored)] == [False, True]
    return stored[:1] if is_stale else stored


def _is_from_user_command(keys: ScramCredential) -> bool:
    # Kafka's own salts are letters and digits, and sometimes have the same length.
    return (keys.iterations, len(keys.salt)) == (ITERATIONS, SALT_BYTES) and not keys.salt.isalnum()


def store_users(store: RuleRecords[T_co], users: Mapping[str, Collection[ScramCredential]]) -> T_co:
    """Store each user's credentials. A user with none is removed."""
    encode = msgspec.json.encode
    return store.change_cluster_records(
        _USER, {name: encode(keys) if keys else None for name, keys in users.items()}
    )


def store_acls(store: RuleRecords[T_co], acls: Collection[Acl], *, present: bool) -> T_co:
    """Add ACLs if `present`, or else remove them."""
    keys = (msgspec.json.encode(acl).decode() for acl in acls)
    return store.change_cluster_records(_ACL, dict.fromkeys(keys, b"" if present else None))
