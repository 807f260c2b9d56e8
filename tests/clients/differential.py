"""Run one program with and without a breaker, and compare all that it and its server can see.

A program is a function of a `Site`. It makes its own client, and returns plain values. To compare
when sockets close, it includes `site.open_connections()` in them.
"""

import datetime
import gc
import gzip
import http.client
import ipaddress
import re
import select
import socket
import ssl
import threading
from contextlib import contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.calls import eventually

# The options of OUTGOING under which a program must not notice us.
WATCHING = {"shadow": {"shadow": True}, "timeout": {"timeout": 60, "failure_threshold": "off"}}
TEXT = b"one\ntwo\nthree\n"
_TLS_HANDSHAKE = b"\x16"
# What differs from run to run in any case: addresses of objects, and random parts of requests.
_NOISE = re.compile(r'0x[0-9a-f]{6,}|(?<=cnonce=")[^"]+|(?<=response=")[^"]+')


class Handler(BaseHTTPRequestHandler):
    """The first part of the path chooses the reply, and the query gives its headers.

    | /200, /503 and so on | That status, with `TEXT` |
    | /echo | The request's body |
    | /big | 1.4 MB |
    | /chunks, /gzip | `TEXT` in that encoding |
    | /until-close | `TEXT` with no length |
    | /cut, /cut-chunks, /garbled | A body that is broken in that way |
    | /stall | The start of a body, and then nothing |
    | /hang, /drop | No reply, on a connection that stays open or is closed |
    | /auth | 401, until the request has `Authorization` |

    It is also a proxy that answers for every host itself, so that nothing leaves the machine.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        _, self.received, self.handled = self.server.connections[self.request]
        super().setup()

    def handle(self):
        with suppress(OSError):
            self.start_tls_if_asked()
            super().handle()
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)

    def finish(self):
        super().finish()
        self.connection.close()
        self.handled.set()

    def start_tls_if_asked(self):
        if self.connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
            self.rfile.close()
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
            super().setup()
        self.rfile = _Recorded(self.rfile, self.received)

    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.1 200 Connected\r\n\r\n")
        self.close_connection = False
        self.start_tls_if_asked()

    def do_GET(self):
        url, sent = urlsplit(self.path), self.read_body()
        kind, headers = url.path.split("/")[1], dict(parse_qsl(url.query))
        status, body = int(kind) if kind.isdigit() else 200, TEXT
        self.close_connection |= kind in ("cut", "cut-chunks", "until-close", "drop")
        if kind in ("hang", "drop"):
            return
        if kind == "auth" and "Authorization" not in self.headers:
            status = 401
        elif kind in ("echo", "big"):
            body = sent if kind == "echo" else TEXT * 100_000
        elif kind in ("gzip", "garbled"):
            headers["Content-Encoding"] = "gzip"
            body = gzip.compress(TEXT, mtime=0) if kind == "gzip" else TEXT
        elif kind in ("cut", "stall"):
            headers["Content-Length"] = "100"
        elif kind in ("chunks", "cut-chunks"):
            headers["Transfer-Encoding"] = "chunked"
            body = b"".join(b"%x\r\n%b\r\n" % (len(line), line) for line in TEXT.splitlines(True))
            body += b"0\r\n\r\n" if kind == "chunks" else b""
        if status in (204, 304):
            body = b""
        elif "Transfer-Encoding" not in headers and kind != "until-close":
            headers.setdefault("Content-Length", str(len(body)))
        self.reply(status, headers, body)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_GET

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline() or b"0", 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def reply(self, status, headers, body):
        """Send it in one piece, so that a client's reads are alike in every run."""
        lines = [f"HTTP/1.1 {status} Reply", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        self.close_connection |= headers.get("Connection") == "close"
        self.wfile.write("\r\n".join(lines).encode() + (b"" if self.command == "HEAD" else body))


class _Recorded:
    def __init__(self, file, received):
        self._file, self._received, self.close = file, received, file.close

    def read(self, size):
        self._received.extend(data := self._file.read(size))
        return data

    def readline(self, size=-1):
        self._received.extend(data := self._file.readline(size))
        return data


class Connection(NamedTuple):
    socket: socket.socket  # A duplicate, to see the client close even after the server has.
    received: bytearray
    handled: threading.Event


class Site(ThreadingHTTPServer):
    """One port that serves `url` and `tls_url`, and is a proxy at `url`. `ca` is a file's path."""

    def __init__(self, folder, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.name = f"127.0.0.1:{self.server_port}"
        self.url, self.tls_url = f"http://{self.name}", f"https://{self.name}"
        self.ca = _write_certificate(folder / "site.pem")
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(self.ca)
        self.connections, self._accepting = {}, threading.Lock()

    def get_request(self):
        with self._accepting:
            request, address = super().get_request()
            self.connections[request] = Connection(request.dup(), bytearray(), threading.Event())
        return request, address

    def open_connections(self):
        """Tell, for each connection so far, whether the client still has it open."""
        return [not _is_closed_by_the_client(each.socket) for each in self._all_connections()]

    def reset(self):
        """Drop every connection, and return what was received on each."""
        connections = self._all_connections()
        for each in connections:
            with suppress(OSError), each.socket:
                each.socket.shutdown(socket.SHUT_RDWR)  # What has arrived can still be read.
            assert each.handled.wait(30)
        self.connections = {}
        return [_NOISE.sub("?", each.received.decode("latin-1")) for each in connections]

    def _all_connections(self):
        """A client that gives up early can be done before the server has accepted it."""

        def none_is_waiting():
            with self._accepting:
                return not _has_event(self.socket, select.POLLIN)

        eventually(none_is_waiting)
        return list(self.connections.values())


def _is_closed_by_the_client(connection):
    # A reply can wake the client while the server's thread is still in `send`, holding the kernel's
    # lock on the socket. The client's close is then queued, where `poll` does not look. Setting an
    # option waits for that lock, whose release handles the queue.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
    return _has_event(connection, select.POLLRDHUP)


def _has_event(connection, event, milliseconds=0):
    poll = select.poll()
    poll.register(connection, event)
    return bool(poll.poll(milliseconds))


def _write_certificate(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=site")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    hosts = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")]
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private)
    return str(path)


@contextmanager
def serve(folder, handler=Handler):
    with Site(folder, handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.005]).start()
        try:
            yield site
        finally:
            site.reset()
            site.shutdown()


class Seen(NamedTuple):
    result: object
    wire: list  # What was sent on each connection, which also shows their reuse.
    left_open: list


def described(error):
    """Return an exception, and those that led to it, as values to compare."""
    cause = error.__cause__ or error.__context__
    return [type(error), _NOISE.sub("?", str(error)), *(described(cause) if cause else [])]


def raised(function, *args, **kwargs):
    """For a program to call what must fail."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return described(error)
    raise AssertionError("It did not raise.")


def raised_in_the_body(function, *args, **kwargs):
    """As `raised`, for a short read timeout that only starts once the reply's head has arrived."""
    begin = http.client.HTTPResponse.begin

    def begin_when_it_has_arrived(response):
        assert _has_event(response.fp, select.POLLIN, 30_000)
        begin(response)

    with mock.patch.object(http.client.HTTPResponse, "begin", begin_when_it_has_arrived):
        return raised(function, *args, **kwargs)


def observe(program, site, context=None):
    """The collector is off, so a socket that only a reference cycle holds is seen to stay open."""
    gc.disable()
    try:
        with context or nullcontext():
            result = program(site)
            left_open = site.open_connections()
    finally:
        gc.enable()
        wire = site.reset()
    return Seen(result, wire, left_open)


def assert_unchanged(program, site, breakers, options):
    expected = observe(program, site)
    found = observe(program, site, breakers.instrument({"*": options}))
    assert found == expected, f"\n{found}\n{expected}"
    assert breakers.control.statuses(), "No breaker saw the program's requests."
