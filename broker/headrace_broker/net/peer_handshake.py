"""Two brokers prove to each other that they know the cluster's secret, without showing it.

With TLS, each proof also covers the certificate that was presented. Whoever sat in between would
have had to present another, so brokers need no authority to trust each other.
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
_CLAIM = msgspec.msgpack.Decoder(tuple[int, bytes, bytes])


class PeerAuthenticator:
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

    def _proof(self, *facts: object) -> bytes:
        return hmac.digest(self._secret, msgspec.msgpack.encode(["peer", *facts]), "sha256")

    async def call(self, line: PeerConnection, node_id: int) -> None:
        """Raises `PeerUnavailable`, as does `answer`."""
        tls = line.transport.get_extra_info("ssl_object")
        theirs, _ = await line.receive(_BYTES, TIMEOUT_S)
        ours, certificate = secrets.token_bytes(), tls.getpeercert(True) if tls else b""
        facts = (self.node_id, node_id, ours, theirs, certificate)
        line.send((self.node_id, ours, self._proof("caller", *facts)))
        proof, _ = await line.receive(_BYTES, TIMEOUT_S)
        self._require(line, node_id, proof, self._proof("called", *facts))

    async def answer(self, line: PeerConnection) -> None:
        line.send(ours := secrets.token_bytes())
        (node_id, theirs, proof), _ = await line.receive(_CLAIM, TIMEOUT_S)
        facts = (node_id, self.node_id, theirs, ours, self._certificate)
        self._require(line, node_id, proof, self._proof("caller", *facts))
        line.send(self._proof("called", *facts))

    @staticmethod
    def _require(line: PeerConnection, node_id: int, proof: bytes, expected: bytes) -> None:
        if not hmac.compare_digest(proof, expected):
            raise PeerUnavailable("it is not the broker of this cluster that it should be")
        line.node_id = node_id
