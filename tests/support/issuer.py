"""An issuer of JWTs, which serves its keys on loopback."""

import json
import threading
import time
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from joserfc import jwt
from joserfc.jwk import KeySet, RSAKey


class Issuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Keys)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_up, self.fetches = True, 0
        self.rotate()

    @property
    def settings(self):
        names = {"issuer": self.url, "audience": "headrace", "jwks": f"{self.url}/jwks"}
        return {f"oauth_{name}": value for name, value in names.items()}

    def rotate(self):
        self.key = RSAKey.generate_key(2048, {"kid": uuid.uuid4().hex})

    def token(self, user="root", *, lasts_s=600, key=None, alg="RS256", **claims):
        now = int(time.time())
        usual = {"sub": user, "iss": self.url, "aud": "headrace", "iat": now, "exp": now + lasts_s}
        given = {name: value for name, value in (usual | claims).items() if value is not None}
        return jwt.encode({"alg": alg, "kid": self.key.kid}, given, key or self.key, [alg])


class _Keys(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.fetches += 1
        self.send_response(200 if self.server.is_up else 503)
        self.end_headers()
        self.wfile.write(json.dumps(KeySet([self.server.key]).as_dict(private=False)).encode())

    def log_message(self, *_):
        pass


@contextmanager
def issuing():
    with Issuer() as issuer:
        threading.Thread(target=issuer.serve_forever, args=(0.02,)).start()
        try:
            yield issuer
        finally:
            issuer.shutdown()
