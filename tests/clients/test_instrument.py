"""`instrument`: its patterns, its hooks, and that in shadow mode nothing can tell it is there."""

import asyncio
import copy
import gc
import pickle
import ssl
import subprocess
import threading
import urllib.request
from contextlib import closing
from unittest import mock

import aiohttp
import flask
import httpx
import pytest
import requests
import urllib3

from cb_core import ConfigError, RejectedError
from cb_core.outgoing import hooks
from cb_core.outgoing.hooks import Outgoing
from cb_core.util.logs import Warnings
from cb_flask import CircuitBreakers
from tests.clients import drivers
from tests.support import http
from tests.support.http import Canned, names
from tests.support.projects import script
from tests.support.servers import program

SHADOW = {"*": {"shadow": True}}
every_client = pytest.mark.parametrize("kind", drivers.HOOKED, ids=lambda kind: kind.__name__)


@pytest.fixture(autouse=True)
def fresh_warnings(monkeypatch):
    monkeypatch.setattr(hooks, "warnings", Warnings())


@pytest.fixture
def get():
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", Canned())
        session.mount("https://", Canned())
        yield session.get


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://API.Pay.invalid./charge?key=1", ["payments"]),
        ("http://api.pay.invalid:8080/", ["payments"]),
        ("https://eu.cdn.invalid/", ["cdn/eu.cdn.invalid:443"]),
        ("https://eu.cdn.invalid:8443/", []),
        ("https://health.cdn.invalid/", []),
        ("https://b\xfccher.invalid/", ["books"]),
        ("http://[::1]:81/", ["local"]),
        ("https://api.pay.invalid.evil.invalid/", []),
    ],
)
def test_the_first_pattern_that_fits_wins(breakers, get, url, expected):
    patterns = {
        " API.pay.invalid. ": "Payments",
        "health.cdn.invalid": None,
        "*.cdn.invalid:443": {"Group": "cdn", "failure-rate": "25%"},
        "B\xdcCHER.invalid": {"breaker": "books"},
        "[::1]:81": "local",
    }
    with breakers.instrument(patterns):
        get(url)
    assert [status.name for status in breakers.control.statuses() if status.calls] == expected


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["a.invalid"], "must be a dict"),
        ({"https://bob:hunter2@a.invalid/hunter2?hunter2": "a"}, "no scheme"),
        ({"": "a"}, "one host"),
        ({"a.invalid, b.invalid": "a"}, "one host"),
        ({"::1": "a"}, r"\[::1\]"),
        ({".a.invalid": "a"}, r"write \*\.a\.invalid"),
        ({"a.invalid:70000": "a"}, "from 1 to 65535"),
        ({"*": None, "a.invalid": "a"}, "can never match"),
        ({"a.invalid": None, "A.invalid:443": "a"}, "can never match"),
        ({"a.invalid": 7}, "must be text"),
        ({"a.invalid": {"shadw": True}}, "did you mean shadow"),
        ({"a.invalid": {"timeout": "soon"}}, "Invalid timeout=soon"),
        ({"a.invalid": {"retry_on": OSError}}, "does nothing without retries"),
    ],
)
def test_a_wrong_pattern_or_option_is_refused_with_its_cause(breakers, patterns, message):
    with pytest.raises(ConfigError, match=message) as caught:
        breakers.instrument(patterns)
    assert "hunter2" not in str(caught.value) and not hooks.in_force


def methods():
    return [
        vars(requests.Session)["get_adapter"],
        vars(urllib3.HTTPConnectionPool)["urlopen"],
        vars(urllib.request.AbstractHTTPHandler)["do_open"],
        vars(httpx.HTTPTransport)["handle_request"],
        vars(aiohttp.ClientSession)["_request"],
    ]


def test_the_last_exit_takes_the_hooks_off(breakers, make_registry, get):
    before, other = methods(), make_registry()
    with breakers.instrument({"*": "outer"}):
        assert not any(old is new for old, new in zip(before, methods(), strict=True))
        with other.instrument({"b.invalid": "inner"}):
            get("http://a.invalid/"), get("http://b.invalid/")
        get("http://b.invalid/")
    get("http://b.invalid/")
    assert all(old is new for old, new in zip(before, methods(), strict=True))
    assert (breakers.get("outer").status().calls, other.get("inner").status().calls) == (2, 1)


def test_a_client_is_hooked_when_it_is_imported_and_not_before(server):
    source = """
        import sys, cb_core
        breakers = cb_core.Registry()
        assert "wrapt" not in sys.modules
        breakers.instrument({"*": "a"})
        assert not sys.modules.keys() & {"requests", "httpx", "httpx2", "aiohttp", "urllib3"}
        from cb_core.requests import RequestRejectedError
        import httpx, requests, urllib.request
        session = requests.Session()
        session.trust_env = False
        session.get(sys.argv[1]), httpx.get(sys.argv[1], trust_env=False, verify=False)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1]).read()
        print(breakers.get("a").status().calls)
    """
    done = script(source, f"{server.url}/200")
    assert (done.stdout, done.stderr) == ("3\n", "")


@pytest.mark.parametrize(
    ("ours", "methods"),
    [
        ("requests", "requests.Session.get_adapter, urllib3.HTTPConnectionPool.urlopen"),
        ("urllib3", "urllib3.HTTPConnectionPool.urlopen"),
        ("urllib", "urllib.request.AbstractHTTPHandler.do_open"),
        ("httpx", "httpx.HTTPTransport.handle_request"),
        ("aiohttp", "aiohttp.ClientSession._request"),
    ],
    ids=lambda value: value.partition(".")[0],
)
def test_a_client_is_hooked_though_our_module_for_it_is_imported_first(ours, methods):
    """Unpickling one of its errors does that."""
    source = """
        import pkgutil, sys, cb_core
        cb_core.Registry().instrument({"*": "a"})
        __import__(f"cb_core.outgoing.{sys.argv[1]}")
        print({type(pkgutil.resolve_name(name)).__name__ for name in sys.argv[2].split(", ")})
    """
    done = script(source, ours, methods)
    assert (done.stdout, done.stderr) == ("{'BoundFunctionWrapper'}\n", "")


@pytest.mark.parametrize("kind", drivers.MOUNTED, ids=lambda kind: kind.__name__)
def test_a_client_that_has_a_breaker_of_its_own_is_counted_once(breakers, server, kind):
    with breakers.instrument({"*": {}}), closing(kind(breakers, name="own", timeout=30)) as client:
        client.send(f"{server.url}/200")
    assert [(s.name, s.calls) for s in breakers.control.statuses()] == [("own", 1)]


@every_client
def test_it_adds_no_timeout_or_retry_that_the_pattern_does_not_name(make_registry, server, kind):
    breakers = make_registry(defaults={"retries": 3, "timeout": 1e-6})
    with breakers.instrument({"*": "a"}), closing(kind()) as client:
        assert client.send(f"{server.url}/500").status == 500
    assert server.hits == 1


def test_a_fault_in_a_hook_fails_no_request(breakers, server, monkeypatch, caplog):
    monkeypatch.setattr(Outgoing, "find", lambda *_: 1 / 0)
    with breakers.instrument(SHADOW):
        for kind in drivers.HOOKED:
            with closing(kind()) as client:
                assert client.send(f"{server.url}/200").body == b"hello"
    assert caplog.text.count("hook raised ZeroDivisionError") == 1


def test_a_version_that_cannot_be_hooked_is_reported_once_and_left_alone(
    breakers, get, monkeypatch, caplog
):
    monkeypatch.delattr(httpx.AsyncHTTPTransport, "handle_async_request")
    before = vars(httpx.HTTPTransport)["handle_request"]
    for _ in range(2):
        with breakers.instrument({"*": "a"}):
            assert vars(httpx.HTTPTransport)["handle_request"] is before
            get("http://a.invalid/")
    assert caplog.text.count("cannot hook httpx ") == 1
    assert breakers.get("a").status().calls == 2


def test_an_aiohttp_requests_own_middlewares_run_too(breakers, server, tally):
    seen = []

    def middleware(name):
        return lambda request, handler: seen.append(name) or handler(request)

    async def main():
        async with aiohttp.ClientSession(middlewares=[middleware("session")]) as session:
            for own in (None, [middleware("request")], []):
                await (await session.get(f"{server.url}/200", middlewares=own)).read()

    with breakers.instrument(SHADOW):
        asyncio.run(main())
    assert (seen, tally()) == (["session", "request"], (3, 0))


def test_aiohttps_total_timeout_counts_while_it_connects(breakers, tally):
    class Silent(aiohttp.ThreadedResolver):
        async def resolve(self, *args, **kwargs):
            await asyncio.Event().wait()

    async def main():
        connector, limit = aiohttp.TCPConnector(resolver=Silent()), aiohttp.ClientTimeout(0.02)
        async with aiohttp.ClientSession(connector=connector, timeout=limit) as session:
            await session.get("http://a.invalid/")

    with breakers.instrument(SHADOW), pytest.raises(TimeoutError):
        asyncio.run(main())
    assert tally() == (1, 1)


def test_each_flask_app_has_its_own_patterns_for_as_long_as_it_lives(get):
    breakers, apps = CircuitBreakers(), [flask.Flask(name) for name in ("one", "two")]
    for app in apps:
        app.config["CIRCUIT_BREAKERS_OUTGOING"] = {"*.invalid": app.name}
        breakers.init_app(app)
    for app in apps:
        with app.app_context():
            get("http://a.invalid/")
            assert [(s.name, s.calls) for s in breakers.control.statuses()] == [(app.name, 1)]
    del app, apps
    gc.collect()
    assert not hooks.in_force and not hooks._installed


def test_a_wrong_pattern_fails_init_app():
    app = flask.Flask("shop")
    app.config["CIRCUIT_BREAKERS_OUTGOING"] = {"a.invalid/x?y": "a"}
    with pytest.raises(ConfigError, match="in OUTGOING, for 'a.invalid'"):  # noqa: RUF043
        CircuitBreakers(app)


def test_a_sessions_adapter_can_still_be_patched_mounted_and_copied(breakers, server, tally):
    url = f"{server.url}/404"
    with breakers.instrument({"*": "a"}), requests.Session() as session:
        with mock.patch.object(session.get_adapter(url), "send", Canned().send):
            assert session.get(url).status_code == 200
        adapter = session.get_adapter(url)
        adapter.send = spy = mock.Mock(wraps=adapter.send)
        assert (session.get(url).status_code, spy.call_count) == (404, 1)
        del adapter.send
        session.mount(server.url, adapter)
        for each in (session, copy.deepcopy(session), pickle.loads(pickle.dumps(session))):
            with each:
                assert each.get(url).status_code == 404
    assert tally() == (4, 0)  # The first was mocked.


@pytest.mark.parametrize("guards", [{}, {"timeout": 30}])
@pytest.mark.parametrize(("status", "failures"), [(429, 0), (503, 3)])
def test_urllib3s_last_retry_is_judged_by_its_status(
    breakers, server, tally, guards, status, failures
):
    url, retry = f"{server.url}/{status}", urllib3.Retry(1, status_forcelist=[status])
    with breakers.instrument({"*": guards}), requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        for _ in range(2):
            pytest.raises(requests.exceptions.RetryError, session.get, url)
        with urllib3.PoolManager(retries=retry) as manager:
            pytest.raises(urllib3.exceptions.MaxRetryError, manager.request, "GET", url)
    assert tally()[1] == failures


# Shadow mode.


def outcome(action):
    try:
        result = action()
    except Exception as error:
        return type(error), type(error.__cause__)
    return (result.status, dict(result.headers), result.body) if hasattr(result, "body") else result


@every_client
def test_in_shadow_mode_every_outcome_is_as_without_us(breakers, server, dead_port, kind):
    def streamed(path):
        with client.stream(f"{server.url}/{path}") as read:
            return list(iter(read, b""))

    def everything():
        paths = [*["500"] * 6, "200", "404", "chunks", "cut", "garbled", "302?Location=/200"]
        return [
            *(outcome(lambda p=path: client.send(f"{server.url}/{p}")) for path in paths),
            *(outcome(lambda p=path: streamed(p)) for path in ("chunks", "cut-chunks")),
            outcome(lambda: client.send(f"{server.url}/hang", timeout=0.03)),
            outcome(lambda: client.send(f"{server.url}/200", "HEAD")),
            outcome(lambda: client.send(f"http://127.0.0.1:{dead_port}/")),
        ]

    with closing(kind()) as client:
        before = everything()
        with breakers.instrument(SHADOW):
            assert everything() == before
            status = breakers.control.status(server.name)
            assert (status.mode, status.state, status.rejections) == ("shadow", "open", 0)
            assert status.shadow_rejections > 10
            breakers.control.tune(server.name, shadow="off")
            pytest.raises(RejectedError, client.send, f"{server.url}/200")


def test_a_proxy_is_used_and_the_breaker_is_the_destinations(breakers, server):
    url, proxies = "http://a.invalid/200", {"http": server.url}

    async def by_aiohttp():
        async with aiohttp.ClientSession() as session, session.get(url, proxy=server.url) as r:
            return await r.read()

    with breakers.instrument(SHADOW), urllib3.ProxyManager(server.url) as manager:
        assert [
            requests.get(url, proxies=proxies).content,
            httpx.get(url, proxy=server.url, verify=False).content,
            manager.request("GET", url).data,
            urllib.request.build_opener(urllib.request.ProxyHandler(proxies)).open(url).read(),
            asyncio.run(by_aiohttp()),
        ] == [b"hello"] * 5
    assert [(s.name, s.calls) for s in breakers.control.statuses()] == [("a.invalid:80", 5)]


def test_tls_options_are_obeyed_and_a_bad_certificate_counts(breakers, tmp_path, tally):
    pem = tmp_path / "both.pem"
    subprocess.run(
        [
            *(program("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes"),
            *("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-addext", "keyUsage=keyCertSign,digitalSignature", "-keyout", pem, "-out", pem),
        ],
        check=True,
        capture_output=True,
    )
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(pem)

    async def by_aiohttp(url, context):
        async with aiohttp.ClientSession() as session, session.get(url, ssl=context) as r:
            return await r.read()

    def by_urllib(url, context):
        handlers = (urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
        return urllib.request.build_opener(*handlers).open(url).read()

    def by_requests(url, context):
        with requests.Session() as session:
            session.trust_env = False
            return session.get(url, verify=str(pem) if context is trusting else True).content

    clients = [
        by_requests,
        lambda url, context: httpx.get(url, verify=context, trust_env=False).content,
        lambda url, context: (
            urllib3.PoolManager(ssl_context=context, retries=0).request("GET", url).data
        ),
        by_urllib,
        lambda url, context: asyncio.run(by_aiohttp(url, context)),
    ]
    trusting, strict = (
        ssl.create_default_context(cafile=pem),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    with http.serve(serving) as server, breakers.instrument(SHADOW):
        for fetch in clients:
            assert fetch(f"https://{server.name}/200", trusting) == b"hello"
            with pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
                fetch(f"https://{server.name}/200", strict)
    assert tally() == (10, 5)


def test_threads_that_share_a_session_are_each_counted(breakers, get, tally):
    with breakers.instrument(SHADOW):
        threads = [threading.Thread(target=get, args=["http://a.invalid/"]) for _ in range(20)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert (names(breakers), tally()) == (["a.invalid:80"], (20, 0))
