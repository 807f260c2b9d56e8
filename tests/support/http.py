"""A server on loopback that misbehaves as the path says."""

import io
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import requests
from requests.adapters import BaseAdapter

DRIPS = {
    "drip-body": b"200 OK\r\nContent-Length: 1000000\r\n\r\n",
    "drip-events": b"200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: 99999\r\n\r\n",
    "drip-error": b"500 Oh\r\nContent-Length: 1000000\r\n\r\n",
    "drip-chunk-size": b"200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
    "drip-header": b"200 OK\r\nLong: ",
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.hits += 1
        url = urlsplit(self.path)
        kind, headers = url.path.split("/")[1], dict(parse_qsl(url.query))
        status, body = 200, b"hello"
        if self.command == "PUT":
            self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        if kind.startswith("drip"):
            return self.drip(DRIPS[kind])
        if kind == "next":
            status, body = self.server.statuses.pop(0), self.headers.get("User", "").encode()
        if kind.isdigit():
            status = int(kind)
        elif kind == "digest":
            status = 500 if "Authorization" in self.headers else 401
            headers["WWW-Authenticate"] = 'Digest realm="r", nonce="n"'
        elif kind in ("cut", "stall", "cut-redirect"):
            status = 302 if kind == "cut-redirect" else 200
            headers["Content-Length"] = "100"
        elif kind in ("chunks", "cut-chunks"):
            headers["Transfer-Encoding"] = "chunked"
            body = b"2\r\nhe\r\n3\r\nllo\r\n" + (b"0\r\n\r\n" if kind == "chunks" else b"")
        elif kind == "garbled":
            headers["Content-Encoding"] = "gzip"
        elif kind == "hang":
            self.server.finished.wait()
        if "Transfer-Encoding" not in headers:
            headers.setdefault("Content-Length", str(len(body)))
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in {**headers, "Connection": "close"}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)
        if kind == "stall":
            self.server.finished.wait()

        return None

    do_HEAD = do_POST = do_PUT = do_GET

    def drip(self, start):
        """Never end, and never keep a read waiting for long."""
        self.close_connection = True
        with suppress(OSError):
            self.wfile.write(b"HTTP/1.1 " + start)
            while not self.server.finished.wait(0.01):
                self.wfile.write(b"0")


@contextmanager
def serve(tls=None, handler=Handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.hits, server.finished = 0, threading.Event()
        server.statuses, server.bodies = [], []
        server.name = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.name}"
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        try:
            yield server
        finally:
            server.finished.set()
            server.shutdown()


class Canned(BaseAdapter):
    """Answers without a socket, for hosts that do not exist. Hosts named down fail."""

    closed = False
    during = None

    def send(self, request, **options):
        self.options = options
        if self.during:
            self.during, during = None, self.during
            during()
        response = requests.Response()
        response.status_code = 500 if "//down" in request.url else 200
        response.raw, response.request, response.url = io.BytesIO(), request, request.url
        return response

    def close(self):
        self.closed = True


def names(breakers):
    return sorted(status.name for status in breakers.control.statuses())
