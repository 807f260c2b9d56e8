import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import ModuleType

import pytest


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.bodies.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        server.headers.append(self.headers)
        status, body, missing = server.reply
        if status == "hang":
            server.finished.wait()
        elif status != "drop":
            with suppress(ConnectionError):
                self.send_response_only(status)
                self.send_header("Content-Length", str(len(body) + missing))
                self.end_headers()
                self.wfile.write(body)

    do_POST = do_PUT = do_GET


class Upstream(ThreadingHTTPServer):
    """Keeps what it is sent, and gives every request the answer that was set last."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.headers, self.finished = [], [], threading.Event()
        self.answer(200)

    def answer(self, status, body="", missing=0):
        """`status` may also be "hang" or "drop". `missing` bytes are promised and never sent."""
        self.reply = status, (body if isinstance(body, str) else json.dumps(body)).encode(), missing

    @property
    def hits(self):
        return len(self.bodies)


@contextmanager
def serving():
    with Upstream() as server:
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        try:
            yield server
        finally:
            server.finished.set()
            server.shutdown()


@pytest.fixture
def upstream(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving() as server:
        yield server


@pytest.fixture
def load(breakers, monkeypatch):
    """Run a block as a module. Its registry is the test's, in memory and on the fake clock."""

    def run(source, name="copied"):
        module = ModuleType(name)
        with monkeypatch.context() as patch:
            patch.setattr("cb_core.Registry", lambda store: breakers)
            exec(source, vars(module))
        return module

    return run
