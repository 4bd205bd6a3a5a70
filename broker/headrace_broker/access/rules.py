"""The users and the ACLs, as the metadata store keeps them."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec

from headrace_broker.access.acls import Acl, Acls
from headrace_broker.access.scram import Keys
from headrace_broker.cluster.metadata import MetadataStore

_USER, _ACL = "user", "acl"


class Rules(NamedTuple):
    """A change gives new ones, so whoever remembers a decision can tell that it is stale."""

    users: Mapping[str, tuple[Keys, ...]]
    acls: Acls


def load_rules(metadata: MetadataStore) -> Rules:
    decode = msgspec.json.decode
    users = {
        name: decode(keys, type=tuple[Keys, ...]) for name, keys in metadata.facts(_USER).items()
    }
    return Rules(users, Acls(decode(acl, type=Acl) for acl in metadata.facts(_ACL)))


def store_users(metadata: MetadataStore, users: Mapping[str, Collection[Keys]]) -> None:
    """A user with no keys is removed."""
    encode = msgspec.json.encode
    metadata.change_facts(
        _USER, {name: encode(keys) if keys else None for name, keys in users.items()}
    )


def store_acls(metadata: MetadataStore, acls: Collection[Acl], *, present: bool) -> None:
    keys = (msgspec.json.encode(acl).decode() for acl in acls)
    metadata.change_facts(_ACL, dict.fromkeys(keys, b"" if present else None))
