"""SaslAuthenticate 0-2. A failure closes the connection."""

from headrace_broker.errors import Code, Refused
from headrace_broker.kafka.messages import Api, Body, Peer, Request, failure, outcome
from headrace_broker.node import Node


async def handle(node: Node, request: Request) -> Body:
    try:
        token = await answer(node, request.peer, request.body.auth_bytes)
    except Refused as refusal:
        request.peer.dismissal = str(refusal)
        return request.respond(**failure(refusal), auth_bytes=b"")
    return request.respond(**outcome(None), auth_bytes=token)


async def answer(node: Node, peer: Peer, token: bytes) -> bytes:
    if peer.login is None:
        raise Refused(Code.ILLEGAL_SASL_STATE, "a SASL token has come with no handshake")
    token, peer.caller = await peer.login.answer(node.access, token)
    if peer.caller:
        peer.login = None
        peer.visit.welcome()
    return token


API = Api(36, range(3), handle, may_park=True, is_for_strangers=True)
