"""Which Kafka requests change something, and how each reads in the audit log.

Refusals are not recorded here, since `Caller.denial` records those of every API.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from headrace_broker.access.acls import ALLOW, DENY, Op, Resource
from headrace_broker.access.quotas import user_of
from headrace_broker.errors import Code
from headrace_broker.kafka.messages import Api, Body, Fields, Request
from headrace_broker.metadata.broker_config import CONFIGS
from headrace_broker.metadata.topic_config import SETTINGS
from headrace_broker.node import Node

_Change = tuple[str, Any, Fields]
"""A resource, what the request asks of it, and its part of the response."""
_Changes = Callable[[Any, Fields], Iterable[_Change]]

_CONFIG_RESOURCES = {2: "topic", 4: "broker", 8: "broker_logger"}
_CONFIG_OPERATIONS = dict(enumerate(("set", "delete", "append", "subtract")))
_NAMED_CODES = {
    "operation": {each.value: each.name.lower() for each in Op},
    "permission_type": {DENY: "deny", ALLOW: "allow"},
    "resource_type": {each.value: each.name.lower() for each in Resource},
}


def _by_name(kind: str, asked: str, answered: str, body: Any, fields: Fields) -> Iterator[_Change]:
    wanted = {each.name: each for each in getattr(body, asked, ())}
    for answer in fields[answered]:
        yield f"{kind}:{answer['name']}", wanted.get(answer["name"]), answer


_topics = partial(_by_name, "topic", "topics")


def _configs(body: Any, fields: Fields) -> Iterator[_Change]:
    for wanted, answer in zip(body.resources, fields["responses"], strict=True):
        kind = _CONFIG_RESOURCES.get(wanted.resource_type, wanted.resource_type)
        configs = list(map(_config, wanted.configs))
        yield f"{kind}:{wanted.resource_name or 'default'}", {"configs": configs}, answer


def _config(wanted: Any) -> Fields:
    """Describe one config. An unknown one's value is left out, since it may be a password."""
    is_known = wanted.name in CONFIGS or wanted.name in SETTINGS or wanted.name == "root"
    operation = _CONFIG_OPERATIONS.get(getattr(wanted, "config_operation", 0))
    return {
        "name": wanted.name,
        "operation": operation,
        "value": wanted.value if is_known else None,
    }


def _new_topics(body: Any, fields: Fields) -> Iterator[_Change]:
    for resource, wanted, answer in _topics("topics", body, fields):
        yield resource, _plain(wanted) | {"configs": list(map(_config, wanted.configs))}, answer


def _groups(body: Any, fields: Fields) -> Iterator[_Change]:
    return ((f"group:{each['group_id']}", None, each) for each in fields["results"])


def _offsets(body: Any, fields: Fields) -> Iterator[_Change]:
    if not getattr(body, "member_id", ""):  # A member's commits are its ordinary work.
        yield f"group:{body.group_id}", {"topics": body.topics}, fields


def _added_acls(body: Any, fields: Fields) -> Iterator[_Change]:
    for wanted, answer in zip(body.creations, fields["results"], strict=True):
        yield f"acl:{wanted.principal}", _with_names(dataclasses.asdict(wanted)), answer


def _removed_acls(body: Any, fields: Fields) -> Iterator[_Change]:
    for result in fields["filter_results"]:
        for acl in result["matching_acls"]:
            details = {name: value for name, value in acl.items() if not name.startswith("error")}
            yield f"acl:{acl['principal']}", _with_names(details), acl


def _with_names(acl: Fields) -> Fields:
    return {name: _NAMED_CODES.get(name, {}).get(value, value) for name, value in acl.items()}


def _users(body: Any, fields: Fields) -> Iterator[_Change]:
    given = {each.name for each in body.upsertions}
    for answer in fields["results"]:
        details = {"password": "set" if answer["user"] in given else "removed"}
        yield f"user:{answer['user']}", details, answer


def _quotas(body: Any, fields: Fields) -> Iterator[_Change]:
    for wanted, answer in zip(body.entries, fields["entries"], strict=True):
        names = (f"{each.entity_type}={each.entity_name or '<default>'}" for each in wanted.entity)
        yield f"quota:{','.join(names)}", {"ops": wanted.ops}, answer


def _elections(body: Any, fields: Fields) -> Iterator[_Change]:
    for answer in fields["replica_election_results"]:
        partitions = [each["partition_id"] for each in answer["partition_result"]]
        details = {"unclean": bool(getattr(body, "election_type", 0)), "partitions": partitions}
        yield f"topic:{answer['topic']}", details, answer


def _removed_members(body: Any, fields: Fields) -> Iterator[_Change]:
    """An operator removes a static member by its instance id alone."""
    for member in getattr(body, "members", ()):
        if not member.member_id:
            yield f"group:{body.group_id}", member, fields


_OFFSET_COMMIT = 8
_CHANGES: dict[int, tuple[str, _Changes]] = {
    _OFFSET_COMMIT: ("OffsetCommit", _offsets),
    13: ("LeaveGroup", _removed_members),
    19: ("CreateTopics", _new_topics),
    20: ("DeleteTopics", partial(_topics, "responses")),
    21: ("DeleteRecords", partial(_topics, "topics")),
    30: ("CreateAcls", _added_acls),
    31: ("DeleteAcls", _removed_acls),
    33: ("AlterConfigs", _configs),
    37: ("CreatePartitions", partial(_topics, "results")),
    42: ("DeleteGroups", _groups),
    43: ("ElectLeaders", _elections),
    44: ("IncrementalAlterConfigs", _configs),
    45: ("AlterPartitionReassignments", partial(_topics, "responses")),
    47: ("OffsetDelete", _offsets),
    49: ("AlterClientQuotas", _quotas),
    51: ("AlterUserScramCredentials", _users),
}


def audited(api: Api) -> Api:
    """Return an API whose changes, if it makes any, go to the audit log."""
    return api._replace(handle=partial(_handle, api)) if api.key in _CHANGES else api


async def _handle(api: Api, node: Node, request: Request) -> Body:
    if node.audit.path is None or getattr(request.body, "validate_only", False):
        return await api.handle(node, request)
    responses: list[Fields] = []
    body = await api.handle(node, request._replace(on_response=responses.append))
    action, changes = _CHANGES[api.key]
    for resource, wanted, answer in changes(request.body, responses[0]):
        # A request may change some partitions and fail for others, and then gets a line for each.
        for code in {code for code in _codes(answer) if "AUTHORIZATION" not in code.name}:
            node.audit.change(
                user_of(request.caller),
                request.peer.address,
                action,
                resource,
                _plain(wanted or {}) | {"client_id": request.client_id},
                error=code.name if code else None,
                is_routine=api.key == _OFFSET_COMMIT,
            )
    return body


def _codes(answer: Fields) -> Iterator[Code]:
    """Yield the error codes in part of a response, at any depth."""
    for name, value in answer.items():
        if name == "error_code":
            yield Code(value)
        elif isinstance(value, list) and name != "configs":
            yield from (code for each in value for code in _codes(each))


def _plain(value: Any) -> Any:
    """Convert part of a request to what JSON can hold."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return value
