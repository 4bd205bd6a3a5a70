"""Mutual authentication of two brokers, by an HMAC challenge and response on the cluster's secret.

1. The server sends a nonce.
2. The client sends its node id, its own nonce, and an HMAC of both ids and both nonces.
3. The server checks that HMAC, and replies with its own over the same values.

With TLS, each HMAC also covers the server's certificate. A man in the middle would have had to
present a different one, so brokers need no certificate authority to trust each other.
"""

import hmac
import re
import secrets
import ssl

import msgspec

from headrace_broker.errors import StartupError
from headrace_broker.net.peer_connection import PeerConnection, PeerUnavailable
from headrace_broker.settings import Settings

TIMEOUT_S = 3.0
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_BYTES = msgspec.msgpack.Decoder(bytes)
_CLIENT_HELLO = msgspec.msgpack.Decoder(tuple[int, bytes, bytes])


class PeerAuthenticator:
    """This broker's side of the handshake, and its TLS contexts for connections between brokers."""

    def __init__(self, node_id: int, secret: bytes, settings: Settings) -> None:
        self.node_id = node_id
        self.as_server: ssl.SSLContext | None = None
        self.as_client: ssl.SSLContext | None = None
        self._secret = secret
        self._certificate = b""
        if path := settings.tls_cert:
            self.as_server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.as_server.minimum_version = ssl.TLSVersion.TLSv1_3
            self.as_server.load_cert_chain(path, settings.tls_key, password="")
            self.as_client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self.as_client.check_hostname, self.as_client.verify_mode = False, ssl.CERT_NONE
            if (first := _PEM.search(path.read_text(errors="replace"))) is None:
                raise StartupError(f"tls_cert {path} has no plain PEM certificate")
            self._certificate = ssl.PEM_cert_to_DER_cert(first[0])

    def _proof(self, *transcript: object) -> bytes:
        return hmac.digest(self._secret, msgspec.msgpack.encode(["peer", *transcript]), "sha256")

    async def call(self, connection: PeerConnection, node_id: int) -> None:
        """Run the client's side, expecting to reach `node_id`. Raises `PeerUnavailable`."""
        tls = connection.transport.get_extra_info("ssl_object")
        theirs, _ = await connection.receive(_BYTES, TIMEOUT_S)
        ours, certificate = secrets.token_bytes(), tls.getpeercert(True) if tls else b""
        transcript = (self.node_id, node_id, ours, theirs, certificate)
        connection.send((self.node_id, ours, self._proof("caller", *transcript)))
        proof, _ = await connection.receive(_BYTES, TIMEOUT_S)
        self._require(connection, node_id, proof, self._proof("called", *transcript))

    async def answer(self, connection: PeerConnection) -> None:
        """Run the server's side. Raises `PeerUnavailable`."""
        connection.send(ours := secrets.token_bytes())
        (node_id, theirs, proof), _ = await connection.receive(_CLIENT_HELLO, TIMEOUT_S)
        transcript = (node_id, self.node_id, theirs, ours, self._certificate)
        self._require(connection, node_id, proof, self._proof("caller", *transcript))
        connection.send(self._proof("called", *transcript))

    @staticmethod
    def _require(connection: PeerConnection, node_id: int, proof: bytes, expected: bytes) -> None:
        if not hmac.compare_digest(proof, expected):
            raise PeerUnavailable("it is not the broker of this cluster that it should be")
        connection.node_id = node_id
