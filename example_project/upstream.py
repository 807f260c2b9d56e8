"""A stand-in for someone else's API, which can be told to fail, hang, slow down or heal."""

import json
import threading
import time
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODES = ("healthy", "failing", "hanging", "overloaded")
_LONGEST_HANG = 60.0
_OVERLOADED_SECONDS = 0.33  # For each recommendation, one at a time. The demo asks for more.

_ANSWERS: dict[str, object] = {
    "/recommendations": ["Sencha from Shizuoka", "First-flush Darjeeling", "Cast-iron teapot"],
    "/reviews": ["A fine Sencha.", "The teapot pours well."],
    "/exchange": {"USD": 1.08},
    "/charge": {"paid": True},
    "/rates": {"carrier": "Express", "price": "4.90"},
}


class Upstream(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.mode = "healthy"
        self.mailed = 0
        self.one_at_a_time = threading.Lock()
        self.keys: deque[str] = deque(maxlen=10_000)  # Of the newest mails.
        self.mode_changed = threading.Condition()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    server: Upstream

    def do_GET(self) -> None:
        server = self.server
        if self.path in ("/mode", "/mailed"):
            return self._answer(200, server.mode if self.path == "/mode" else server.mailed)
        with server.mode_changed:
            server.mode_changed.wait_for(lambda: server.mode != "hanging", _LONGEST_HANG)
        if self.path == "/recommendations":
            # It works through its queue, even for callers who have left.
            with server.one_at_a_time:
                time.sleep(_OVERLOADED_SECONDS if server.mode == "overloaded" else 0.02)
        if server.mode in ("failing", "hanging"):
            return self._answer(500, "out of order")
        if self.path.startswith("/mail?"):
            return self._answer(200, self._mail(self.headers["Idempotency-Key"]))
        return self._answer(200 if self.path in _ANSWERS else 404, _ANSWERS.get(self.path))

    def do_POST(self) -> None:
        mode = self.path.removeprefix("/mode/")
        if mode not in MODES:
            return self.do_GET()
        with self.server.mode_changed:
            self.server.mode = mode
            self.server.mode_changed.notify_all()
        return self._answer(200, mode)

    def _mail(self, key: str) -> str:
        with self.server.mode_changed:
            if key in self.server.keys:
                return "sent before"
            self.server.keys.append(key)
            self.server.mailed += 1
            return "sent"

    def _answer(self, status: int, value: object) -> None:
        body = json.dumps(value).encode()
        with suppress(ConnectionError):  # The caller gave up during a hang.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Keep the demo's terminal for the breakers' own log."""
