"""Call a WSGI app as a server would."""

from types import SimpleNamespace
from wsgiref.util import setup_testing_defaults

HEADERS = [("Content-Type", "text/plain")]


def begin(app, path="/", **extra):
    environ = {"PATH_INFO": path, "SCRIPT_NAME": "", "QUERY_STRING": "", **extra}
    setup_testing_defaults(environ)
    sent = SimpleNamespace(status=None, headers=None, written=[])

    def start_response(status, headers, exc_info=None):
        assert sent.status is None
        sent.status, sent.headers = status, dict(headers)
        return sent.written.append

    return app(environ, start_response), sent


def call(app, path="/", **extra):
    body, sent = begin(app, path, **extra)
    try:
        sent.written.extend(body)
    finally:
        if hasattr(body, "close"):
            body.close()
    return sent.status, sent.headers, b"".join(sent.written)
