"""The users and the ACLs, as a broker's metadata store or a cluster's keeps them."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from headrace_broker.access.acls import Acl, Acls
from headrace_broker.access.scram import Keys

T_co = TypeVar("T_co", covariant=True)

_USER, _ACL = "user", "acl"


class Keeper(Protocol[T_co]):
    def facts(self, kind: str) -> dict[str, bytes]: ...

    def change_facts(self, kind: str, changes: Mapping[str, bytes | None]) -> T_co: ...


class Rules(NamedTuple):
    """A change gives new ones, so whoever remembers a decision can tell that it is stale."""

    users: Mapping[str, tuple[Keys, ...]]
    acls: Acls


def load_rules(keeper: Keeper[object]) -> Rules:
    decode = msgspec.json.decode
    users = {
        name: decode(keys, type=tuple[Keys, ...]) for name, keys in keeper.facts(_USER).items()
    }
    return Rules(users, Acls(decode(acl, type=Acl) for acl in keeper.facts(_ACL)))


def store_users(keeper: Keeper[T_co], users: Mapping[str, Collection[Keys]]) -> T_co:
    """A user with no keys is removed."""
    encode = msgspec.json.encode
    return keeper.change_facts(
        _USER, {name: encode(keys) if keys else None for name, keys in users.items()}
    )


def store_acls(keeper: Keeper[T_co], acls: Collection[Acl], *, present: bool) -> T_co:
    keys = (msgspec.json.encode(acl).decode() for acl in acls)
    return keeper.change_facts(_ACL, dict.fromkeys(keys, b"" if present else None))
