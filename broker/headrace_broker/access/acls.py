"""Access control lists, with Kafka's numeric codes and rules.

An operation is denied unless an ACL allows it, and a DENY overrides any ALLOW.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from headrace_broker.errors import ApiError, Code

ANY = 1
"""The code that matches every value of a numeric field, in a `Filter`."""
CLUSTER_NAME = "kafka-cluster"
_WILDCARD = "*"
_EVERYONE = "User:*"
_MAX_NAME = 1000


class Resource(IntEnum):
    TOPIC = 2
    GROUP = 3
    CLUSTER = 4
    TRANSACTIONAL_ID = 5
    DELEGATION_TOKEN = 6
    USER = 7


class Op(IntEnum):
    ALL = 2
    READ = 3
    WRITE = 4
    CREATE = 5
    DELETE = 6
    ALTER = 7
    DESCRIBE = 8
    CLUSTER_ACTION = 9
    DESCRIBE_CONFIGS = 10
    ALTER_CONFIGS = 11
    IDEMPOTENT_WRITE = 12
    CREATE_TOKENS = 13
    DESCRIBE_TOKENS = 14
    TWO_PHASE_COMMIT = 15


MATCH, LITERAL, PREFIXED = 2, 3, 4
DENY, ALLOW = 2, 3
_IMPLIED_BY = {
    Op.DESCRIBE: (Op.READ, Op.WRITE, Op.DELETE, Op.ALTER),
    Op.DESCRIBE_CONFIGS: (Op.ALTER_CONFIGS,),
}


class Acl(NamedTuple):
    """One ACL: a resource pattern and an access control entry, like Kafka's AclBinding."""

    resource: int
    name: str
    pattern: int
    principal: str
    host: str
    operation: int
    permission: int

    def covers(self, name: str) -> bool:
        """Say whether this ACL's pattern matches a resource name."""
        if self.pattern == PREFIXED:
            return name.startswith(self.name)
        return self.name in (name, _WILDCARD)

    def decides(self, operation: Op) -> bool:
        """Say whether this ACL applies to an operation, directly or as an implied permission."""
        implied = self.permission == ALLOW and self.operation in _IMPLIED_BY.get(operation, ())
        return implied or self.operation in (operation, Op.ALL)

    def check(self) -> None:
        """Raise `ApiError` unless the ACL is valid."""
        faults = {
            "a known resource type": self.resource in tuple(Resource),
            "a literal or prefixed pattern": self.pattern in (LITERAL, PREFIXED),
            "a known operation": self.operation in tuple(Op),
            "to allow or to deny": self.permission in (ALLOW, DENY),
            "a resource name": 0 < len(self.name) <= _MAX_NAME,
            f"{CLUSTER_NAME!r} as the cluster's name": self.resource != Resource.CLUSTER
            or self.name == CLUSTER_NAME,
            "a principal such as User:ada": ":" in self.principal[:_MAX_NAME],
            "a shorter principal and host": len(self.principal + self.host) <= _MAX_NAME,
        }
        for needed in (each for each, holds in faults.items() if not holds):
            raise ApiError(Code.INVALID_REQUEST, f"an ACL needs {needed}")


class Filter(NamedTuple):
    """A filter over ACLs, like Kafka's AclBindingFilter. None or `ANY` matches every value."""

    resource: int
    name: str | None
    pattern: int
    principal: str | None
    host: str | None
    operation: int
    permission: int

    def matches(self, acl: Acl) -> bool:
        if self.pattern == MATCH:
            covers = self.name is None or acl.covers(self.name)
            return covers and self._replace(name=None, pattern=ANY).matches(acl)
        return all(wanted in (None, ANY, had) for wanted, had in zip(self, acl, strict=True))


class Acls:
    """An immutable set of ACLs, indexed by principal."""

    def __init__(self, acls: Iterable[Acl]) -> None:
        self.all = frozenset(acls)
        self._by_principal: defaultdict[str, list[Acl]] = defaultdict(list)
        for acl in self.all:
            self._by_principal[acl.principal].append(acl)

    def allow(self, user: str, host: str, operation: Op, resource: Resource, name: str) -> bool:
        acls = self._deciding(user, host, operation, resource)
        return {acl.permission for acl in acls if acl.covers(name)} == {ALLOW}

    def deny(self, user: str, host: str, operation: Op, resource: Resource, name: str) -> bool:
        """Say whether an ACL denies the operation, as opposed to none allowing it."""
        acls = self._deciding(user, host, operation, resource)
        return any(acl.permission == DENY and acl.covers(name) for acl in acls)

    def allow_some(self, user: str, host: str, operation: Op, resource: Resource) -> bool:
        """Say whether the operation is allowed on at least one possible resource of this type."""
        acls = self._deciding(user, host, operation, resource)
        return any(self.allow(user, host, operation, resource, acl.name) for acl in acls)

    def _deciding(self, user: str, host: str, operation: Op, resource: Resource) -> Iterator[Acl]:
        for principal in (f"User:{user}", _EVERYONE):
            for acl in self._by_principal.get(principal, ()):
                applies = acl.resource == resource and acl.host in (host, _WILDCARD)
                if applies and acl.decides(operation):
                    yield acl
