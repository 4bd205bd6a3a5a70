"""AlterUserScramCredentials 0.

Unlike in Kafka, a user has one password, which PLAIN and HTTP check against the SCRAM credentials.
A request therefore leaves a user with exactly the credentials that it sets: any other would hold
the password that is being changed or deleted. One request may set both mechanisms.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from headrace.errors import InvalidArgument
from headrace.names import check_user_name
from headrace_broker.access.acls import Op, Resource
from headrace_broker.access.scram import ITERATIONS, Mechanism, ScramCredential
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, Fields, Request, failure, outcome
from headrace_broker.node import Node

_MAX_SALT_BYTES = 1024


async def handle(node: Node, request: Request) -> Body:
    changes = defaultdict(list)
    for change in (*request.body.deletions, *request.body.upsertions):
        changes[change.name].append(change)
    return request.respond(results=[await _alter(node, request, *pair) for pair in changes.items()])


async def _alter(node: Node, request: Request, name: str, changes: Sequence[Any]) -> Fields:
    try:
        request.caller.require(Op.ALTER, Resource.CLUSTER)
        check_user_name(name)
        await node.access.change_user(name, partial(_edited, changes))
    except InvalidArgument as error:
        return {"user": name, **failure(ApiError(Code.UNACCEPTABLE_CREDENTIAL, str(error)))}
    except ApiError as refusal:
        return {"user": name, **failure(refusal)}
    return {"user": name, **outcome(None)}


def _edited(
    changes: Sequence[Any], had: Mapping[Mechanism, ScramCredential]
) -> list[ScramCredential]:
    keys = []
    if len({change.mechanism for change in changes}) < len(changes):
        raise ApiError(Code.DUPLICATE_RESOURCE, "the request changes one credential twice")
    for change in changes:
        if change.mechanism not in tuple(Mechanism):
            raise ApiError(Code.UNSUPPORTED_SASL_MECHANISM, "the SCRAM mechanism is unknown")
        mechanism = Mechanism(change.mechanism)
        if hasattr(change, "salt"):
            keys.append(_keys(mechanism, change))
        elif mechanism not in had:
            raise ApiError(Code.RESOURCE_NOT_FOUND, "the user has no such credential")
    return keys


def _keys(mechanism: Mechanism, change: Any) -> ScramCredential:
    if change.iterations not in ITERATIONS or not 0 < len(change.salt) <= _MAX_SALT_BYTES:
        raise ApiError(
            Code.UNACCEPTABLE_CREDENTIAL,
            f"it needs a salt, and from {ITERATIONS[0]} to {ITERATIONS[-1]} iterations",
        )
    return ScramCredential.of(mechanism, change.salt, change.iterations, change.salted_password)


API = Api(51, range(1), handle)
