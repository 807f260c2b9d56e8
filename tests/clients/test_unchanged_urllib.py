"""Programs written for `urllib.request` do the same with a breaker as without one."""

import io
import ssl
from functools import partial
from urllib import request
from urllib.error import HTTPError

import pytest

from tests.clients import differential
from tests.clients.differential import WATCHING, assert_unchanged, raised, raised_in_the_body


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with differential.serve(tmp_path_factory.mktemp("site")) as site:
        yield site


def opening(site, *handlers, proxies=None):
    tls = request.HTTPSHandler(context=ssl.create_default_context(cafile=site.ca))
    return request.build_opener(request.ProxyHandler(proxies or {}), tls, *handlers).open


def seen(open_url, *args, **kwargs):
    try:
        response = open_url(*args, **kwargs)
    except HTTPError as error:
        response = error
    with response:
        return (
            type(response),
            response.status,
            response.url,
            response.info().items(),
            response.read(),
        )


def bodies(site):
    paths, get = ("200", "204", "404", "chunks", "big", "until-close", *["503"] * 6), opening(site)
    return [seen(get, f"{site.url}/{path}") for path in paths], seen(get, f"{site.tls_url}/200")


def uploads(site):
    sent, post = (b"a=1", io.BytesIO(b"file"), iter([b"in ", b"chunks"])), opening(site)
    return [seen(post, request.Request(f"{site.url}/echo", each, method="PUT")) for each in sent]


def errors(site):
    get = opening(site)
    return [
        *(raised(seen, get, f"{site.url}/{path}") for path in ("cut", "cut-chunks", "drop")),
        raised_in_the_body(seen, get, f"{site.url}/stall", timeout=0.2),
    ]


def redirects_and_cookies(site):
    cookies = request.HTTPCookieProcessor()
    answer = seen(opening(site, cookies), f"{site.url}/303?Location=/200&Set-Cookie=a=b", b"form")
    return answer, [cookie.name for cookie in cookies.cookiejar]


def basic_and_digest(site):
    passwords = request.HTTPPasswordMgrWithDefaultRealm()
    passwords.add_password(None, site.url, "ann", "secret")
    handlers = {"Basic": request.HTTPBasicAuthHandler, "Digest": request.HTTPDigestAuthHandler}
    url = site.url + "/auth?WWW-Authenticate={}+realm=%22r%22,+nonce=%22n%22"
    return [seen(opening(site, kind(passwords)), url.format(n)) for n, kind in handlers.items()]


def a_handler_that_finds_the_socket(site):
    class Spy(request.BaseHandler):
        def http_response(self, _, response):
            found.append(
                (type(response), type(response.fp.raw), response.fp.raw._sock.getpeername())
            )
            return response

    found = []
    return seen(opening(site, Spy()), f"{site.url}/200"), found


def partial_reads(site):
    get, buffer = opening(site), bytearray(2)
    with get(f"{site.url}/chunks") as response:
        response.read = partial(response.read, 1)
        parts = [response.read()]
        del response.read
        parts += [response.peek(1)[:1], response.readinto(buffer), list(response)]
    with get(f"{site.url}/cut") as response:
        parts += [response.readline(), response.read1(2), response.read(100), response.read(100)]
    with get(f"{site.url}/stall") as response:
        parts += [response.read(3), site.open_connections()]
    with io.TextIOWrapper(get(f"{site.url}/200"), "ascii") as text:
        return parts, text.read(), site.open_connections(), get(f"{site.url}/200").read()


def abandoned_responses(site):
    opening(site)(f"{site.url}/stall")
    after_unread = site.open_connections()
    return after_unread, opening(site)(f"{site.url}/stall").read(2), site.open_connections()


def proxies(site):
    get = opening(site, proxies=dict.fromkeys(("http", "https"), f"http://ann:secret@{site.name}"))
    return [seen(get, f"{url}/200") for url in (site.url, site.tls_url)]


PROGRAMS = [
    *(bodies, uploads, errors, redirects_and_cookies, basic_and_digest),
    *(a_handler_that_finds_the_socket, partial_reads, abandoned_responses, proxies),
]


@pytest.mark.parametrize("options", WATCHING.values(), ids=WATCHING)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_cannot_tell(breakers, site, monkeypatch, program, options):
    monkeypatch.setenv("no_proxy", "")  # It may exempt the loopback address.
    assert_unchanged(program, site, breakers, options)
