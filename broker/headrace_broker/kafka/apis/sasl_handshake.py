"""SaslHandshake 0-1. Only a token's session expires, so only it re-authenticates (KIP-368)."""

from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.login import OAUTHBEARER, Login, offered_mechanisms
from headrace_broker.kafka.messages import Api, Body, Request
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    peer, mechanism, offered = request.peer, request.body.mechanism, offered_mechanisms(node.access)
    may_renew = peer.caller and peer.caller.expires_ms is not None and mechanism == OAUTHBEARER
    try:
        if not offered or (peer.has_begun_login and not may_renew):
            raise ApiError(Code.ILLEGAL_SASL_STATE, "it begins a SASL login that is not expected")
        if mechanism not in offered:
            raise ApiError(Code.UNSUPPORTED_SASL_MECHANISM, "it asks for an unknown SASL mechanism")
    except ApiError as refusal:
        node.access.note_failed_login("", peer.address, "kafka", refusal)
        peer.dismissal = str(refusal)
        return request.respond(error_code=refusal.code, mechanisms=offered)
    renews = request.caller.name if may_renew else None
    peer.login = Login(mechanism, peer.address, is_bare=request.version == 0, renews=renews)
    peer.has_begun_login = True
    peer.caller = None  # The SASL login overrides any identity from a client certificate.
    return request.respond(error_code=Code.NONE, mechanisms=offered)


API = Api(17, range(2), handle, allows_unauthenticated=True)
