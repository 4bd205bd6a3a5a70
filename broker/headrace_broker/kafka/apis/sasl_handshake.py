"""SaslHandshake 0-1. Sessions do not expire, so there is no re-authentication (KIP-368)."""

from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.login import MECHANISMS, Login
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    peer, offered = request.peer, tuple(MECHANISMS) * node.access.takes_passwords
    try:
        if not offered or peer.has_begun_login:
            raise ApiError(Code.ILLEGAL_SASL_STATE, "it begins a SASL login that is not expected")
        peer.has_begun_login = True
        peer.login = Login(request.body.mechanism, peer.address, is_bare=request.version == 0)
    except ApiError as refusal:
        peer.dismissal = str(refusal)
        return request.respond(error_code=refusal.code, mechanisms=offered)
    peer.caller = None  # The SASL login overrides any identity from a client certificate.
    return request.respond(error_code=Code.NONE, mechanisms=offered)


API = Api(17, range(2), handle, allows_unauthenticated=True)
