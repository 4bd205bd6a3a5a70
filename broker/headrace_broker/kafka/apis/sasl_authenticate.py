"""SaslAuthenticate 0-2. A failure closes the connection."""

from datetime import timedelta

from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError, Code
from headrace_broker.kafka.messages import Api, Body, ClientSession, Request, failure, outcome
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    try:
        token = await answer(node, request.peer, request.body.auth_bytes)
    except ApiError as refusal:
        if refusal.code == Code.REQUEST_TIMED_OUT:
            raise  # Close without a response: clients take any error here for bad credentials.
        request.peer.dismissal = str(refusal)
        return request.respond(**failure(refusal), auth_bytes=b"")
    expires_ms = caller.expires_ms if (caller := request.peer.caller) else None
    lifetime = timedelta(milliseconds=0 if expires_ms is None else max(expires_ms - now_ms(), 1))
    return request.respond(**outcome(None), auth_bytes=token, session_lifetime=lifetime)


async def answer(node: Node, peer: ClientSession, token: bytes) -> bytes:
    """Process one SASL token and return the reply. The last step sets the session's user."""
    if peer.login is None:
        raise ApiError(Code.ILLEGAL_SASL_STATE, "a SASL token has come with no handshake")
    token, caller = await peer.login.answer(node.access, token)
    if caller:
        if not node.admit(peer.state, caller):
            # Close without a response: clients take any error here for a wrong password, and stop
            # retrying.
            peer.state.abort()
            raise ApiError(
                Code.SASL_AUTHENTICATION_FAILED, "the broker or the user is at its max_connections"
            )
        peer.caller, peer.login = caller, None
    return token


API = Api(36, range(3), handle, may_park=True, allows_unauthenticated=True)
