"""Programs written for `requests` do the same with a breaker as without one."""

import base64
import io
import json
import shutil
import socket
from functools import partial

import pytest
import requests
import spnego
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import HTTPDigestAuth
from requests_ntlm import HttpNtlmAuth
from urllib3.contrib import pyopenssl

from cb_core import last_good
from tests.clients import differential
from tests.clients.differential import (
    WATCHING,
    assert_unchanged,
    observe,
    raised,
    raised_in_the_body,
)


class Handler(differential.Handler):
    """Adds /ntlm, whose handshake must stay on one connection."""

    context = None

    def do_GET(self):
        if self.path != "/ntlm":
            return super().do_GET()
        token = base64.b64decode(self.headers.get("Authorization", "NTLM ")[5:])
        challenge = b""
        if token:
            self.context = self.context or spnego.server(protocol="ntlm")
            challenge = self.context.step(token) or b""
            self.received[self.received.rindex(b"NTLM ") :] = b"(random)"
        status = 200 if token and self.context.complete else 401
        offer = f"NTLM {base64.b64encode(challenge).decode()}".strip()
        return self.reply(status, {"WWW-Authenticate": offer, "Content-Length": 2}, b"ok")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "users").write_text("shop:ann:secret")
    with differential.serve(folder, Handler) as site, pytest.MonkeyPatch.context() as patch:
        patch.setenv("NTLM_USER_FILE", str(folder / "users"))
        yield site


def seen(response):
    return response.status_code, response.url, dict(response.headers), response.content


def bodies(session, site):
    paths = ("200", "204", "404", "chunks", "gzip", "big", "until-close", *["503"] * 6)
    return [seen(session.get(f"{site.url}/{p}")) for p in paths], seen(
        session.head(f"{site.url}/200")
    )


def uploads(session, site):
    post = partial(session.post, f"{site.url}/echo")
    sent = ({"a": [1, 2]}, io.BytesIO(b"file"), iter([b"in ", b"chunks"]))
    prepared = session.prepare_request(requests.Request("PUT", f"{site.url}/echo", json={"a": 1}))
    return [seen(post(data=each)) for each in sent], seen(session.send(prepared))


def errors(session, site):
    paths = ("cut", "cut-chunks", "garbled", "drop", "302?Location=ftp://a")
    return [
        *(raised(session.get, f"{site.url}/{p}") for p in paths),
        raised_in_the_body(session.get, f"{site.url}/stall", timeout=(30, 0.02)),
        raised(session.get, f"{site.url}/200", timeout=-1),
        raised(session.get, f"{site.tls_url}/200", verify=True)[0],
        raised(session.get(f"{site.url}/500").raise_for_status),
    ]


def redirects_and_cookies(session, site):
    url = f"{site.url}/303?Location=/200&Set-Cookie=a=b"
    followed, held = session.post(url), session.get(url, allow_redirects=False)
    forgiven = session.get(f"{site.url}/302?Location=/200&Content-Encoding=gzip")
    chain = [*followed.history, followed, held, forgiven]
    return [seen(each) for each in chain], held.next.url, dict(session.cookies)


def basic_and_digest(session, site):
    url = f'{site.url}/auth?WWW-Authenticate=Digest realm="r", nonce="n"'
    digest = session.put(url, io.BytesIO(b"file"), auth=HTTPDigestAuth("ann", "secret"))
    return seen(digest), len(digest.history), seen(session.get(url, auth=("ann", "secret")))


def ntlm(session, site):
    response = session.get(f"{site.tls_url}/ntlm", auth=HttpNtlmAuth("shop\\ann", "secret"))
    assert response.status_code == 200
    return response.text, [each.status_code for each in response.history]


def hooks_that_find_the_socket(session, site):
    def hook(response, **options):
        raw = response.raw
        found.append(
            (type(raw), type(raw.connection), raw.connection.sock.getpeername(), raw.tell())
        )
        found.append((type(raw._fp.fp.raw), raw._fp.fp.raw._sock is raw.connection.sock, options))

    found = []
    for url in (site.url, site.tls_url):
        for status in (200, 200, 503):
            session.get(f"{url}/{status}", hooks={"response": hook})
    return found


def hooks_that_change_the_response(session, site):
    def mend(response, **_):
        del response.raw.headers["Content-Encoding"]

    def get(path, hook):
        return session.get(f"{site.url}/{path}", hooks={"response": hook}).content

    def replace(response, **_):
        response.close()
        return session.get(f"{site.url}/chunks")

    read = []
    return [
        get("garbled", mend),
        get("200", lambda response, **_: read.append(response.raw.read(4))),
        get("stall", lambda response, **_: response.close()),
        get("404", replace),
        read,
    ]


def raw_reads(session, site):
    def raw(path):
        return session.get(f"{site.url}/{path}", stream=True).raw

    decoded, copy, text = raw("gzip"), io.BytesIO(), raw("chunks")
    decoded.read = partial(decoded.read, decode_content=True)
    shutil.copyfileobj(decoded, copy)
    del decoded.read
    text.auto_close = False
    with io.TextIOWrapper(text, "ascii") as lines:
        return copy.getvalue(), list(lines), raw("gzip").read(), raised(raw("cut").read)


def partial_reads(session, site):
    with session.get(f"{site.url}/stall", stream=True) as response:
        first, during = next(response.iter_content(3)), site.open_connections()
    with session.get(f"{site.url}/chunks", stream=True) as response:
        lines = list(response.iter_lines())
    return first, during, lines, site.open_connections(), raised(lambda: response.content)


def abandoned_responses(session, site):
    session.get(f"{site.url}/stall", stream=True)
    after_unread = site.open_connections()
    next(session.get(f"{site.url}/chunks", stream=True).iter_content(2))
    return after_unread, site.open_connections(), seen(session.get(f"{site.url}/200"))


def proxies(session, site):
    session.proxies = dict.fromkeys(("http", "https"), f"http://ann:secret@{site.name}")
    return [seen(session.get(f"{url}/200")) for url in (site.url, site.tls_url) * 2]


def own_adapters(session, site):
    class Connection(urllib3.connection.HTTPConnection):
        def connect(self):
            self.sock = socket.create_connection((self.host, self.port))

    class Pool(urllib3.HTTPConnectionPool):
        def _new_conn(self):
            return Connection(self.host, self.port)

    class Signing(HTTPAdapter):
        def send(self, request, stream, timeout, verify, cert, proxies):
            request.headers["Signature"] = "yes"
            return super().send(request, stream, timeout, verify, cert, proxies)

    adapter = Signing(max_retries=urllib3.Retry(1, status_forcelist=[502]))
    adapter.poolmanager.pool_classes_by_scheme = {"http": Pool}
    session.mount(site.url, adapter)
    response = session.get(f"{site.url}/200")
    same = session.get_adapter(site.url) is adapter, response.connection is adapter
    return seen(response), same, raised(session.get, f"{site.url}/502")


def with_pyopenssl(session, site):
    pyopenssl.inject_into_urllib3()
    try:
        return [seen(session.get(f"{site.tls_url}/{path}")) for path in ("200", "chunks")]
    finally:
        session.close()
        pyopenssl.extract_from_urllib3()


def json_lines(session, site):
    with session.post(f"{site.url}/echo", b"1\n[2]\n", stream=True) as response:
        response.encoding = "utf-8"
        return [json.loads(line) for line in response.iter_lines(decode_unicode=True)]


PROGRAMS = [
    *(bodies, uploads, errors, redirects_and_cookies, basic_and_digest, ntlm, json_lines),
    *(hooks_that_find_the_socket, hooks_that_change_the_response, raw_reads, partial_reads),
    *(abandoned_responses, proxies, own_adapters, with_pyopenssl),
]


def in_a_session(program, prepare=lambda session: None):
    def run(site):
        with requests.Session() as session:
            session.trust_env, session.verify = False, site.ca
            prepare(session)
            return program(session, site), site.open_connections()

    return run


# An abandoned response's socket is closed by its finalizer, which warns.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("options", WATCHING.values(), ids=WATCHING)
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.filterwarnings("ignore:X509.get_subject is deprecated")  # Old urllib3 calls it.
def test_a_program_cannot_tell(breakers, site, program, options):
    assert_unchanged(in_a_session(program), site, breakers, options)

    def wrap(session):
        breakers.wrap(session, "wrapped", **options)

    def mount(session):
        for scheme in ("http://", "https://"):
            session.mount(scheme, breakers.adapter("mounted", **options))

    expected = observe(in_a_session(program), site)
    assert observe(in_a_session(program, wrap), site) == expected
    assert observe(in_a_session(program, mount), site) == expected


def a_hook_that_reads_raw(session, site):
    read = []
    hooks = {"response": lambda response, **_: read.append(response.raw.read(4))}
    return (
        seen(session.get(f"{site.url}/200?Set-Cookie=a=b", hooks=hooks)),
        read,
        dict(session.cookies),
    )


@pytest.mark.parametrize("program", [ntlm, raw_reads, redirects_and_cookies, a_hook_that_reads_raw])
def test_nor_when_a_guard_fetches_the_body_first(breakers, site, program):
    assert_unchanged(in_a_session(program), site, breakers, {"fallback": last_good(60)})
