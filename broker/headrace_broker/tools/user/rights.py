"""Converting between Kafka ACLs and the words that `headrace user` accepts and prints.

A *right* is the command's word for an ACL operation, such as `read` or `describe-configs`.
"""

from collections.abc import Mapping, Sequence

from headrace.errors import InvalidArgument, did_you_mean
from headrace_broker.access.acls import ALLOW, DENY, LITERAL, PREFIXED, Acl, Op, Resource
from headrace_broker.errors import ApiError

_COMMON = (Op.ALL, Op.DESCRIBE)
_CONFIGS = (Op.DESCRIBE_CONFIGS, Op.ALTER_CONFIGS)
_MEANINGFUL = {
    Resource.TOPIC: (Op.READ, Op.WRITE, Op.CREATE, Op.DELETE, Op.ALTER, *_CONFIGS, *_COMMON),
    Resource.GROUP: (Op.READ, Op.DELETE, *_COMMON),
    Resource.TRANSACTIONAL_ID: (Op.WRITE, *_COMMON),
    Resource.CLUSTER: (Op.CREATE, Op.DELETE, Op.ALTER, *_CONFIGS, *_COMMON),
}


def word(member: Op | Resource) -> str:
    return member.name.lower().replace("_", "-")


RIGHTS = {word(operation): operation for operation in _MEANINGFUL[Resource.TOPIC]}


def make_acls(
    user: str, rights: Sequence[str], names: Mapping[Resource, Sequence[str]], *, deny: bool
) -> set[Acl]:
    """Return an ACL for each named resource and each right that applies to its resource type.

    Raises `InvalidArgument` if no resource is named, or if no right applies to one of the types.
    """
    operations = list(map(_operation, ",".join(rights).split(",")))
    acls = {
        Acl(resource, *_pattern(name), f"User:{user}", "*", operation, DENY if deny else ALLOW)
        for resource in names
        for name in names[resource]
        for operation in operations
        if operation in _MEANINGFUL[resource]
    }
    if not any(names.values()):
        raise InvalidArgument("say on what: --topic, --group, --transactional-id or --cluster")
    for resource in (r for r in names if names[r] and all(acl.resource != r for acl in acls)):
        choices = ", ".join(map(word, _MEANINGFUL[resource]))
        raise InvalidArgument(f"none of these rights is one on a {word(resource)}; use {choices}")
    try:
        for acl in acls:
            acl.check()
    except ApiError as refusal:
        raise InvalidArgument(str(refusal)) from None
    return acls


def _operation(text: str) -> Op:
    if (name := text.strip().lower().replace("_", "-")) not in RIGHTS:
        fix = did_you_mean(name, RIGHTS) or f"use {', '.join(RIGHTS)}"
        raise InvalidArgument(f"{text!r} is not a right; {fix}")
    return RIGHTS[name]


def _pattern(name: str) -> tuple[str, int]:
    return (name[:-1], PREFIXED) if name.endswith("*") and name != "*" else (name, LITERAL)


def describe(acl: Acl) -> dict[str, str]:
    return {
        "permission": "allow" if acl.permission == ALLOW else "deny",
        "right": word(Op(acl.operation)),
        "on": word(Resource(acl.resource)),
        "name": acl.name + "*" * (acl.pattern == PREFIXED),
        "from": acl.host,
    }
