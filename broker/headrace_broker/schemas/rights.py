"""What a caller may do in the registry, which has no ACLs of its own and uses those of topics.

Each subject is guarded as one topic (`topic_of`). Two further rules let a user work with a right on
a single topic, although its schemas refer to other subjects:

- Whoever may fetch a version may fetch those that it refers to, directly or not. So that this leaks
  nothing, a new reference may only point to a version that its author may fetch.
- A Protobuf serializer registers each file that it imports, under the file's name. So any producer
  may begin a `*.proto` subject, look a file up in one, or register a file that is already there.
  Registering makes it a *holder* of that version, which it may fetch, since it has shown that it
  has the contents. Only a user who may fetch the latest version may add another.

An ACL that denies the subject's topic overrides both.
"""

import asyncio
import re

from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.callers import Caller
from headrace_broker.errors import ApiError
from headrace_broker.metadata.schema_records import GLOBAL
from headrace_broker.schemas.catalog import Catalog, Entry

_CHECKS_PER_TURN = 64
_SUFFIX = re.compile(r"key|value|(?:[A-Za-z_]\w*\.)+[A-Z]\w*", re.ASCII)
"""What serializers put after a topic's name and a dash. A record's full name has no dash."""


def topic_of(subject: str) -> str:
    """Return T for `T-key`, `T-value` and `T-some.namespace.Record`, or else the subject itself."""
    topic, _, suffix = subject.rpartition("-")
    return topic if topic and _SUFFIX.fullmatch(suffix) else subject


class Rights:
    """One caller's rights in a catalog. The `require` methods raise `ApiError`."""

    def __init__(self, caller: Caller, catalog: Catalog) -> None:
        self.caller = caller
        self._catalog = catalog
        self._checks = 0

    def may(self, operation: Op, subject: str) -> bool:
        return self.caller.may(operation, Resource.TOPIC, topic_of(subject))

    def denial(self, operation: Op, subject: str) -> ApiError:
        return self.caller.denial(operation, Resource.TOPIC, topic_of(subject))

    def require(self, operation: Op, subject: str) -> None:
        """Require an operation on a subject's topic or, for `GLOBAL`, on the cluster."""
        if subject == GLOBAL:
            self.caller.require(operation, Resource.CLUSTER)
        elif not self.may(operation, subject):
            raise self.denial(operation, subject)

    def uses(self, subject: str) -> bool:
        """Say whether the caller reads or writes a subject's topic, and so needs its schemas."""
        return self.may(Op.READ, subject) or self.may(Op.WRITE, subject)

    def require_use(self, subject: str) -> None:
        if not self.uses(subject):
            raise self.denial(Op.READ, subject)

    async def may_fetch(self, entry: Entry) -> bool:
        """Say whether the caller may have a version's schema."""
        await self.take_turns()
        if self.uses(entry.key.subject):
            return True
        if self._is_denied(Op.READ, entry.key.subject):
            return False
        pending, seen = [entry.key], {entry.version.guid}
        while pending:
            await self.take_turns()
            subject, number = pending.pop()
            if version := self._catalog.subjects.get(subject, {}).get(number):
                if self.uses(subject) or self.caller.name in version.holders:
                    return True
                for guid in set(self._catalog.referring(subject, version.guid)) - seen:
                    seen.add(guid)
                    pending += self._catalog.keys_of(guid)
        return False

    async def may_list(self, entry: Entry) -> bool:
        """Say whether the caller may know that a version exists."""
        await self.take_turns()
        return self.may(Op.DESCRIBE, entry.key.subject) or await self.may_fetch(entry)

    async def take_turns(self) -> None:
        """Now and then let other requests run, since one request may check every subject."""
        self._checks += 1
        if self._checks % _CHECKS_PER_TURN == 0:
            await asyncio.sleep(0)

    def may_bring_import(self, subject: str, schema_type: str) -> bool:
        """Say whether the rule for Protobuf's imports applies."""
        return (
            schema_type == "PROTOBUF"
            and subject.endswith(".proto")
            and self.caller.may_on_some(Op.WRITE, Resource.TOPIC)
            and not any(self._is_denied(each, subject) for each in (Op.READ, Op.WRITE))
        )

    def _is_denied(self, operation: Op, subject: str) -> bool:
        return self.caller.is_denied(operation, Resource.TOPIC, topic_of(subject))
