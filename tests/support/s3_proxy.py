"""An HTTP proxy on loopback, in front of an S3 server, that is slow or refuses on request."""

import threading
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SLOW_DOWN, ACCESS_DENIED = (503, "SlowDown"), (403, "AccessDenied")
_STEP_BYTES = 65536


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        self.size_bytes = int(self.headers.get("Content-Length", 0))
        body = bytearray()
        while data := self.rfile.read(min(_STEP_BYTES, self.size_bytes - len(body))):
            body += data
            if self.command == "PUT":
                time.sleep(self.server.upload_s * len(data) / self.size_bytes)
        if refusal := self.server.refusal_of(self):
            text = f"<Error><Code>{refusal[1]}</Code></Error>".encode()
            self.answer(refusal[0], {"Content-Length": len(text)}, text)
            return
        with closing(HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            data, headers = response.read(), dict(response.headers)
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = len(data)
        self.answer(response.status, headers, data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()


@contextmanager
def s3_proxy(address):
    """Yield a proxy with an `endpoint`.

    Each PUT's body takes `upload_s` to arrive. `refusal_of(request)` may give a status and a code.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.upstream = address.removeprefix("http://")
        proxy.endpoint = f"http://127.0.0.1:{proxy.server_port}"
        proxy.upload_s, proxy.refusal_of = 0, lambda request: None
        threading.Thread(target=proxy.serve_forever, args=(0.05,)).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
