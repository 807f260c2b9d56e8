"""What an incoming request says of its visitor, from a WSGI environ or an ASGI scope.

Any header, cookie or part of the URL may be a credential or name a tenant. So all of them count,
except those that are known to change while the visitor stays the same.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cb_core.guards.keys import frozen
from cb_core.util.headers import Headers, lowered, values_of, without_tracing

_READS = ("GET", "HEAD", "OPTIONS")
# Each is the start of a name.
_PASSING_HEADERS = (
    *("cache-control", "connection", "if-modified-since", "if-none-match", "keep-alive", "pragma"),
    *("priority", "referer", "sec-fetch-", "upgrade-insecure-requests", "x-csrf", "x-xsrf"),
    # Proxies add these.
    *("cf-ray", "connect-time", "fly-request-id", "total-route-time", "via", "x-amz-cf-id"),
    *("x-arr-log-id", "x-azure-ref", "x-queue-start", "x-request-start", "x-varnish"),
)
_PASSING_COOKIES = ("_ga_", "_gat", "_dd_s", "_hj", "_pk_", "_uet", "__cf_bm", "__utm", "AWSALB")
_ADDRESS_HEADERS = ("cf-connecting-ip", "forwarded", "x-forwarded-for", "x-real-ip")
_ENVIRON = ("wsgi.url_scheme", "SERVER_NAME", "SCRIPT_NAME", "PATH_INFO", "QUERY_STRING")
_SERVERS_CREDENTIALS = ("REMOTE_USER", "SSL_CLIENT_")


class Incoming(NamedTuple):
    method: str
    headers: Headers
    address: object  # The client's, or its proxy's.
    target: object  # The URL.
    credentials: object  # Those that the server has checked, such as a client certificate.

    @property
    def has_body(self) -> bool:
        """A WebSocket has no method, and its messages are its body."""
        lengths = set(values_of(self.headers, "content-length")) - {"", "0"}
        is_chunked = values_of(self.headers, "transfer-encoding")
        return bool(self.method not in _READS or lengths or is_chunked)

    def identity(self, *, other_than: str | None = None) -> object:
        """`other_than` names a cookie that the framework's facts stand in for."""
        cookies = [
            cookie
            for cookie in map(str.strip, ";".join(values_of(self.headers, "cookie")).split(";"))
            if cookie.partition("=")[0] not in ("", other_than)
            and not cookie.startswith(_PASSING_COOKIES)
        ]
        headers = [
            (name, value)
            for name, value in self.headers
            if name not in ("cookie", *_ADDRESS_HEADERS) and not name.startswith(_PASSING_HEADERS)
        ]
        # An address changes as people move and as proxies take turns. It counts only for a
        # visitor who has nothing better to be known by.
        has_session = any("session" in cookie.partition("=")[0].lower() for cookie in cookies)
        address = None
        if not (has_session or values_of(self.headers, "authorization")):
            forwarded = frozenset(pair for pair in self.headers if pair[0] in _ADDRESS_HEADERS)
            address = forwarded, self.address
        sent = without_tracing(headers), tuple(cookies)
        return self.method, self.target, sent, address, self.credentials


def read(request: Mapping[str, Any]) -> Incoming:
    return _from_environ(request) if "REQUEST_METHOD" in request else _from_scope(request)


def _from_environ(environ: Mapping[str, Any]) -> Incoming:
    headers = lowered(
        (name.removeprefix("HTTP_").replace("_", "-"), value)
        for name, value in environ.items()
        if name.startswith("HTTP_") or (name == "CONTENT_LENGTH" and value)
    )
    checked = {key: text for key, text in environ.items() if key.startswith(_SERVERS_CREDENTIALS)}
    if hasattr(socket := environ.get("gunicorn.socket"), "getpeercert"):
        checked["certificate"] = socket.getpeercert(True)  # type: ignore[union-attr]
    target = tuple(map(environ.get, _ENVIRON))
    method, address = environ["REQUEST_METHOD"], environ.get("REMOTE_ADDR")
    return Incoming(method, headers, address, target, frozen(checked))


def _from_scope(scope: Mapping[str, Any]) -> Incoming:
    target = tuple(map(scope.get, ("scheme", "root_path", "path", "query_string")))
    certificates = (scope.get("extensions") or {}).get("tls", {}).get("client_cert_chain", ())
    headers, address = lowered(scope.get("headers", ())), (scope.get("client") or [None])[0]
    return Incoming(scope.get("method", ""), headers, address, target, frozen(certificates))
