"""Programs written for urllib3 do the same with a breaker as without one."""

import io
from functools import partial

import pytest
import urllib3
from urllib3.contrib import pyopenssl

from tests.clients import differential
from tests.clients.differential import WATCHING, assert_unchanged, raised, raised_in_the_body


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with differential.serve(tmp_path_factory.mktemp("site")) as site:
        yield site


def seen(response):
    return type(response), response.status, response.url, dict(response.headers), response.data


def stream(manager, site, path):
    return manager.request("GET", f"{site.url}/{path}", preload_content=False)


def bodies(manager, site):
    paths = ("200", "204", "404", "chunks", "gzip", "big", "until-close", *["503"] * 6)
    return [seen(manager.request("GET", f"{site.url}/{path}")) for path in paths]


def uploads(manager, site):
    post = partial(manager.request, "POST", f"{site.url}/echo")
    return [
        seen(post(json={"a": 1})),
        seen(post(fields={"file": ("a.txt", "text")}, multipart_boundary="edge")),
        *(seen(post(body=body)) for body in (io.BytesIO(b"file"), iter([b"in ", b"chunks"]))),
    ]


def errors(manager, site):
    get, retry = partial(manager.request, "GET"), urllib3.Retry(1, status_forcelist=[502])
    paths = ("cut", "cut-chunks", "garbled", "drop")
    return [
        *(raised(get, f"{site.url}/{p}", retries=each) for p in paths for each in (False, 1)),
        raised(get, f"{site.url}/502", retries=retry),
        raised_in_the_body(
            get, f"{site.url}/stall", timeout=urllib3.Timeout(read=0.02), retries=False
        ),
    ]


def redirects_cookies_and_authentication(manager, site):
    headers = {"Cookie": "a=b", **urllib3.make_headers(basic_auth="ann:secret")}
    get = partial(manager.request, "GET", f"{site.url}/302?Location=/auth&Set-Cookie=c=d")
    followed = get(headers=headers)
    return seen(followed), followed.retries.history, seen(get(redirect=False))


def streams(manager, site):
    get, buffer = partial(stream, manager, site), bytearray(100)
    text, encoded = get("200"), get("gzip")
    text.auto_close, encoded.read = False, partial(encoded.read, decode_content=False)
    with io.TextIOWrapper(text, "ascii") as lines, encoded:
        results = [list(lines), encoded.read(), type(text)]
    del encoded.read
    return [
        *results,
        *(list(get(path).stream(5)) for path in ("200", "chunks", "gzip")),
        *(list(get("chunks").read_chunked()), list(get("200")), get("200").readinto(buffer)),
        *(raised(list, get(path).stream()) for path in ("cut", "cut-chunks", "garbled")),
    ]


def partial_reads(manager, site):
    drained = stream(manager, site, "big")
    first, sock = drained.read(3), drained.connection.sock
    found = type(drained.connection), sock.getpeername(), sock.gettimeout()
    drained.drain_conn()
    with stream(manager, site, "stall") as closed:
        second, during = closed.read1(3), site.open_connections()
    return first, found, second, during, closed.read(), site.open_connections()


def abandoned_responses(manager, site):
    stream(manager, site, "stall")
    after_unread = site.open_connections()
    next(stream(manager, site, "chunks").stream(2))
    return after_unread, site.open_connections()


def a_blocking_pool(manager, site):
    with urllib3.connection_from_url(site.url, maxsize=1, block=True) as pool:
        held = pool.request("GET", "/200", preload_content=False)
        refused = raised(pool.request, "GET", "/200", pool_timeout=0.01)
        return refused, held.read(), seen(pool.request("GET", "/200")), type(pool.pool)


def proxies(manager, site):
    headers = urllib3.make_headers(proxy_basic_auth="ann:secret")
    with urllib3.ProxyManager(site.url, proxy_headers=headers, ca_certs=site.ca) as proxy:
        return [seen(proxy.request("GET", f"{url}/200")) for url in (site.url, site.tls_url) * 2]


def with_pyopenssl(manager, site):
    pyopenssl.inject_into_urllib3()
    try:
        return [seen(manager.request("GET", f"{site.tls_url}/{p}")) for p in ("200", "chunks")]
    finally:
        pyopenssl.extract_from_urllib3()


PROGRAMS = [
    *(bodies, uploads, errors, redirects_cookies_and_authentication, streams, partial_reads),
    *(abandoned_responses, a_blocking_pool, proxies, with_pyopenssl),
]


# An abandoned response's socket is closed by its finalizer, which warns.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("options", WATCHING.values(), ids=WATCHING)
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.filterwarnings("ignore:X509.get_subject is deprecated")  # Old urllib3 calls it.
def test_a_program_cannot_tell(breakers, site, program, options):
    def run(site):
        with urllib3.PoolManager(ca_certs=site.ca) as manager:
            return program(manager, site), site.open_connections()

    assert_unchanged(run, site, breakers, options)
