"""`wrap`: the client's own settings hold, and so does the breaker."""

import asyncio
import copy
import inspect
import pickle
import ssl
import subprocess

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import pytest
import requests
import respx
from requests.adapters import HTTPAdapter
from requests.auth import HTTPDigestAuth

from cb_core import ConfigError, RejectedError, find_rejection
from cb_django import breakers as djangos_breakers
from cb_flask import CircuitBreakers
from tests.support import http
from tests.support.servers import program

KINDS = {
    "httpx": httpx.Client,
    "httpx-async": httpx.AsyncClient,
    "httpx2": httpx2.Client,
    "httpx2-async": httpx2.AsyncClient,
    "openai": openai.DefaultHttpxClient,
    "anthropic-async": anthropic.DefaultAsyncHttpxClient,
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """Two files, each with a key and a certificate that is its own authority."""
    files = [tmp_path_factory.mktemp("tls") / "both.pem" for _ in range(2)]
    for number, pem in enumerate(files):
        subprocess.run(
            [
                *(program("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes"),
                *("-subj", f"/CN=test{number}", "-addext", "subjectAltName=IP:127.0.0.1"),
                *("-addext", "keyUsage=keyCertSign,digitalSignature", "-keyout", pem, "-out", pem),
            ],
            check=True,
            capture_output=True,
        )
    return files


def serving(pem, clients=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    if clients:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(clients)
    return http.serve(context)


def trusting(pem):
    return ssl.create_default_context(cafile=pem)


@pytest.fixture
def get(breakers):
    """Make one request through a new wrapped client."""

    def get(kind, url, **settings):
        client = kind(**{"verify": False, **settings})
        assert breakers.wrap(client, "a") is client
        if not inspect.iscoroutinefunction(client.send):
            with client:
                return client.get(url).text

        async def main():
            async with client:
                return (await client.get(url)).text

        return asyncio.run(main())

    return get


@every_kind
def test_only_the_clients_own_authority_is_trusted(kind, get, pems, monkeypatch, tally):
    ours, other = pems
    monkeypatch.setenv("SSL_CERT_FILE", str(other))  # As if the system trusted it.
    with serving(ours) as server:
        assert get(kind, f"https://{server.name}/200", verify=trusting(ours)) == "hello"
    with serving(other) as server, pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
        get(kind, f"https://{server.name}/200", verify=trusting(ours))
    assert tally() == (2, 1)


@every_kind
def test_the_clients_certificate_is_sent(kind, get, pems):
    servers, clients = pems
    context = trusting(servers)
    with serving(servers, clients) as server:
        url = f"https://{server.name}/200"
        pytest.raises((httpx.TransportError, httpx2.TransportError, OSError), get, kind, url)
        context.load_cert_chain(clients)
        assert (get(kind, url, verify=context), server.hits) == ("hello", 1)


@every_kind
@pytest.mark.parametrize("source", ["argument", "environment"])
def test_a_proxy_is_used_and_is_no_way_around_the_breaker(
    kind, source, get, breakers, server, dead_port, monkeypatch
):
    url, settings = f"http://127.0.0.1:{dead_port}/200", {}
    if source == "argument":
        settings["proxy"] = server.url
    else:
        monkeypatch.setenv("http_proxy", server.url)
    assert get(kind, url, **settings) == "hello"
    breakers.control.force_open("a")
    pytest.raises(RejectedError, get, kind, url, **settings)
    assert server.hits == 1


@pytest.mark.parametrize("kind", [httpx.Client, httpx2.AsyncClient, openai.DefaultHttpxClient])
def test_without_trust_env_the_environments_proxy_sees_nothing(kind, get, server, monkeypatch):
    with http.serve() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert get(kind, f"{server.url}/200", trust_env=False) == "hello"
        assert (server.hits, proxy.hits) == (1, 0)


@pytest.mark.parametrize("kind", [httpx.Client, httpx.AsyncClient])
def test_a_mount_is_used_and_is_no_way_around_the_breaker(kind, get, breakers, server):
    mounted = httpx.MockTransport(lambda request: httpx.Response(200, text="mounted"))
    assert get(kind, server.url, mounts={server.url: mounted}) == "mounted"
    breakers.control.force_open("a")
    pytest.raises(RejectedError, get, kind, server.url, mounts={server.url: mounted})


@pytest.mark.parametrize("using", ["httpcore", "httpx"])
def test_a_mock_that_starts_later_still_answers(breakers, server, using, tally):
    with breakers.wrap(httpx.Client(verify=False)) as client, respx.mock(using=using) as mock:
        mock.get(server.url).respond(500, text="mocked")
        assert (client.get(server.url).text, tally()) == ("mocked", (1, 1))


def test_an_sdk_and_its_copies_send_through_a_wrapped_client(breakers, server):
    client = breakers.wrap(openai.DefaultHttpxClient(verify=False), "openai")
    breakers.control.force_open("openai")
    with openai.OpenAI(api_key="dummy", base_url=server.url, http_client=client) as sdk:
        with pytest.raises(openai.APIConnectionError) as caught:
            sdk.with_options(max_retries=0).models.list()
        with pytest.raises(ConfigError, match="not OpenAI. For an SDK"):  # noqa: RUF043
            breakers.wrap(sdk)
    assert (find_rejection(caught.value).name, server.hits) == ("openai", 0)


def test_a_session_keeps_its_adapters_and_none_is_a_way_around_the_breaker(breakers, server):
    session, before = requests.Session(), http.Canned()
    session.mount("http://", before)
    with breakers.wrap(session, "a"):
        assert (session.get(f"{server.url}/500").status_code, server.hits) == (200, 0)
        assert before.options["timeout"] == (3, 15)
        session.mount(server.url, HTTPAdapter())
        assert session.get(f"{server.url}/500").status_code == 500
        breakers.control.force_open("a")
        pytest.raises(RejectedError, session.get, f"{server.url}/200")
    assert before.closed


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_of_a_session_keeps_its_breaker(breakers, server, clone):
    breakers.control.force_open("a")
    with clone(clone(breakers.wrap(requests.Session(), "a"))) as session:
        pytest.raises(RejectedError, session.get, f"{server.url}/200")


def test_both_requests_of_digest_authentication_count(breakers, server, tally):
    with breakers.wrap(requests.Session()) as session:
        session.get(f"{server.url}/digest", auth=HTTPDigestAuth("ann", "dummy"))
    assert tally() == (2, 1)


def test_a_session_that_would_count_or_retry_twice_is_refused(breakers):
    with requests.Session() as session:
        session.mount("http://", HTTPAdapter(max_retries=2))
        with pytest.raises(ConfigError, match="would multiply"):
            breakers.wrap(session, retries=1)
        session.mount("http://", breakers.adapter())
        with pytest.raises(ConfigError, match="that or wrap"):
            breakers.wrap(session)


def test_an_aiohttp_requests_own_middlewares_are_no_way_around_the_breaker(breakers, server):
    seen = []

    def middleware(name):
        return lambda request, handler: seen.append(name) or handler(request)

    async def main():
        session = aiohttp.ClientSession(middlewares=[middleware("session")])
        async with breakers.wrap(session, "a"):
            for own in (None, [middleware("request")], ()):
                with pytest.raises(RejectedError):
                    await session.get(f"{server.url}/200", middlewares=own)

    breakers.control.force_open("a")
    asyncio.run(main())
    assert (seen, server.hits) == (["session", "request"], 0)


def test_an_aiohttp_session_that_would_count_twice_is_refused(breakers):
    async def main():
        async with aiohttp.ClientSession(middlewares=[breakers.aiohttp_middleware()]) as session:
            breakers.wrap(session)

    with pytest.raises(ConfigError, match="that or wrap"):
        asyncio.run(main())


@pytest.mark.parametrize("given", ["payments", None, httpx.Client, httpx.MockTransport(str)])
def test_what_is_no_client_is_refused(breakers, given):
    with pytest.raises(ConfigError, match="wrap takes a client of httpx"):
        breakers.wrap(given)


def test_a_client_is_wrapped_once_and_a_refused_wrap_changes_nothing(breakers):
    with httpx.Client(verify=False) as client:
        pytest.raises(ConfigError, breakers.wrap, client, timeout="soon")
        breakers.wrap(client)
        with pytest.raises(ConfigError, match="already wrapped"):
            breakers.wrap(client)


@pytest.mark.parametrize("old", ["transport", "async_transport"])
def test_the_old_names_point_to_wrap(breakers, old):
    for each in (breakers, djangos_breakers, CircuitBreakers()):
        with pytest.raises(AttributeError, match=f"^{old} is replaced by wrap"):
            getattr(each, old)
    with pytest.raises(AttributeError, match="has no attribute 'protcet'"):
        _ = breakers.protcet
