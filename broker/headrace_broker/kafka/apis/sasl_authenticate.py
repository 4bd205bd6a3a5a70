"""SaslAuthenticate 0-2. A failure closes the connection."""

from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, ClientSession, Request, failure, outcome
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    try:
        token = await answer(node, request.peer, request.body.auth_bytes)
    except ApiError as refusal:
        request.peer.dismissal = str(refusal)
        return request.respond(**failure(refusal), auth_bytes=b"")
    return request.respond(**outcome(None), auth_bytes=token)


async def answer(node: Node, peer: ClientSession, token: bytes) -> bytes:
    """Process one SASL token and return the reply. The last step sets the session's user."""
    if peer.login is None:
        raise ApiError(Code.ILLEGAL_SASL_STATE, "a SASL token has come with no handshake")
    token, caller = await peer.login.answer(node.access, token)
    if caller:
        if not peer.state.admit(is_super=caller.is_super):
            # Close without a response: clients take any error here for a wrong password, and stop
            # retrying.
            peer.state.abort()
            raise ApiError(Code.SASL_AUTHENTICATION_FAILED, "the broker is at its max_connections")
        peer.caller, peer.login = caller, None
    return token


API = Api(36, range(3), handle, may_park=True, allows_unauthenticated=True)
