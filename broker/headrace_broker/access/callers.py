"""The identity behind a connection, and the checks of what it may do."""

import logging
from collections.abc import Callable

from headrace_broker.access.acls import CLUSTER_NAME, Op, Resource
from headrace_broker.access.audit import AuditLog
from headrace_broker.access.rules import Rules
from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError, Code

log = logging.getLogger(__name__)

_MAX_REMEMBERED = 4096
_MAX_NAME = 300
_CODES = {
    Resource.TOPIC: Code.TOPIC_AUTHORIZATION_FAILED,
    Resource.GROUP: Code.GROUP_AUTHORIZATION_FAILED,
    Resource.CLUSTER: Code.CLUSTER_AUTHORIZATION_FAILED,
    Resource.TRANSACTIONAL_ID: Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
}


class Denied(ApiError):
    """An operation that ACLs do not allow. The audit log has it already."""


class Caller:
    """A connection's principal. This base class allows everything, as when `auth` is off."""

    name = ""
    host = ""
    is_super = True
    expires_ms: int | None = None
    """When the token that the caller logged in with expires."""

    @property
    def has_expired(self) -> bool:
        return self.expires_ms is not None and now_ms() >= self.expires_ms

    @property
    def is_current(self) -> bool:
        """Whether the password that the caller logged in with, if any, is still valid."""
        return True

    def may(self, operation: Op, resource: Resource, name: str = CLUSTER_NAME) -> bool:
        return True

    def may_on_some(self, operation: Op, resource: Resource) -> bool:
        return True

    def is_denied(self, operation: Op, resource: Resource, name: str) -> bool:
        """Say whether an ACL denies the operation, as opposed to none allowing it."""
        return False

    def sees(self, topic: str) -> bool:
        return self.may(Op.DESCRIBE, Resource.TOPIC, topic)

    def require(self, operation: Op, resource: Resource, name: str = CLUSTER_NAME) -> None:
        if not self.may(operation, resource, name):
            raise self.denial(operation, resource, name)

    def refusal(self, operation: Op, resource: Resource, name: str = CLUSTER_NAME) -> Code:
        """As `require`, but return the error's code, or `Code.NONE`."""
        if self.may(operation, resource, name):
            return Code.NONE
        return self.denial(operation, resource, name).code

    def require_over_topic(self, operation: Op, name: str) -> None:
        """Require the right to create or delete a topic, on either the topic or the cluster."""
        if not self.may(operation, Resource.CLUSTER):
            self.require(operation, Resource.TOPIC, name)

    def require_by_id(self, operation: Op, topic: str) -> None:
        """As `require`, for a request that gave a topic's id.

        The error hides the topic's name unless the caller may describe the topic.
        """
        if not self.may(operation, Resource.TOPIC, topic):
            raise self.denial(operation, Resource.TOPIC, topic, hides_name=not self.sees(topic))

    def denial(
        self, operation: Op, resource: Resource, name: str, *, hides_name: bool = False
    ) -> ApiError:
        name = "(hidden)" if hides_name else name
        verb, kind = (each.name.lower().replace("_", " ") for each in (operation, resource))
        what = "the cluster" if resource is Resource.CLUSTER else f"{kind} {name[:_MAX_NAME]!r}"
        return Denied(
            _CODES[resource],
            f"user {self.name!r} has no right to {verb} on {what}; see `headrace user grant`",
        )


ANYONE = Caller()


class User(Caller):
    """An authenticated user on one connection.

    Decisions are cached, but a change to users or ACLs applies from the next request.
    """

    def __init__(
        self,
        name: str,
        host: str,
        rules: Callable[[], Rules],
        audit: AuditLog,
        *,
        is_super: bool,
        by_password: bool,
    ) -> None:
        self.name, self.host, self.is_super = name, host, is_super
        self._rules, self._audit = rules, audit
        self.keys = rules().users.get(name) if by_password else None
        self._decided_by: Rules | None = None
        self._decisions: dict[tuple[Op, Resource, str], bool] = {}
        self._has_been_denied = False

    @property
    def is_current(self) -> bool:
        return self.keys is None or self._rules().users.get(self.name) == self.keys

    def may(self, operation: Op, resource: Resource, name: str = CLUSTER_NAME) -> bool:
        rules, asked = self._rules(), (operation, resource, name)
        if rules is not self._decided_by or len(self._decisions) >= _MAX_REMEMBERED:
            self._decided_by, self._decisions = rules, {}
        if (allowed := self._decisions.get(asked)) is None:
            allowed = self.is_super or rules.acls.allow(self.name, self.host, *asked)
            allowed &= self.is_current
            if len(name) <= _MAX_NAME:
                self._decisions[asked] = allowed
        return allowed

    def may_on_some(self, operation: Op, resource: Resource) -> bool:
        acls = self._rules().acls
        return self.is_super or acls.allow_some(self.name, self.host, operation, resource)

    def is_denied(self, operation: Op, resource: Resource, name: str) -> bool:
        acls = self._rules().acls
        return not self.is_super and acls.deny(self.name, self.host, operation, resource, name)

    def denial(
        self, operation: Op, resource: Resource, name: str, *, hides_name: bool = False
    ) -> ApiError:
        refusal = super().denial(operation, resource, name, hides_name=hides_name)
        target = f"{resource.name.lower()}:{name}"
        self._audit.refusal(self.name, self.host, operation.name.lower(), target, refusal.code.name)
        if not self._has_been_denied:  # Log once per connection, since clients keep retrying.
            self._has_been_denied = True
            log.info("from %s: %s", self.host, refusal)
        return refusal
