"""What only httpx and httpx2 have: proxies from the environment, own transports and pools."""

import asyncio
import copy
import pickle
from contextlib import suppress

import httpx
import httpx2
import pytest
import trio

from cb_core import CallTimeoutError, ConfigError, RejectedError
from tests.support.http import names
from tests.support.projects import script

QUICK = {"verify": False, "trust_env": False}
both = pytest.mark.parametrize("package", [httpx, httpx2], ids=["httpx", "httpx2"])


@both
def test_the_environments_proxies_are_kept(package, breakers, server, monkeypatch, dead_port):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, server.url)
    monkeypatch.setenv("no_proxy", "localhost")
    with breakers.wrap(package.Client(verify=False)) as client:
        assert client.get(f"http://127.0.0.1:{dead_port}/200").text == "hello"
        pytest.raises(package.ConnectError, client.get, f"http://localhost:{dead_port}/200")
    assert names(breakers) == [f"127.0.0.1:{dead_port}", f"localhost:{dead_port}"]


@both
def test_a_wait_for_our_own_pool_is_no_evidence(package, breakers, server):
    limits = package.Limits(max_connections=1)
    client = package.Client(limits=limits, timeout=package.Timeout(30, pool=0.01), **QUICK)
    with (
        breakers.wrap(client, "a", timeout=30),
        client.stream("GET", f"{server.url}/drip-events"),
    ):
        pytest.raises(package.PoolTimeout, client.get, f"{server.url}/200")
        assert breakers.get("a").status().calls == 0


@both
def test_a_mock_transport_a_name_function_a_predicate_and_a_fallback(package, breakers):
    transport = package.MockTransport(lambda request: package.Response(200, json={"ok": False}))
    client = breakers.wrap(
        package.Client(transport=transport),
        lambda request: request.url.path[1:],
        is_failure=lambda response: not response.json()["ok"],
        failure_threshold=1,
        fallback=lambda error, request: package.Response(200, json={"ok": request.method}),
    )
    with client:
        assert [client.get("http://a.invalid/b").json()["ok"] for _ in range(2)] == [False, "GET"]
    assert names(breakers) == ["b"]


def test_a_fallback_must_return_that_packages_response(breakers):
    breakers.control.force_open("a")
    client = breakers.wrap(httpx2.Client(**QUICK), "a", fallback=lambda *_: httpx.Response(200))
    with client, pytest.raises(ConfigError, match="httpx2"):
        client.get("http://a.invalid/")


def test_a_default_timeout_is_for_a_client_without_one(breakers, server):
    with breakers.wrap(httpx.Client(timeout=None, **QUICK), default_timeout=(30, "20ms")) as client:
        pytest.raises(httpx.ReadTimeout, client.get, f"{server.url}/hang")


def test_the_callers_own_mistake_is_no_evidence(breakers, server, tally):
    with breakers.wrap(httpx.Client(**QUICK), "a") as client:
        pytest.raises(httpx.UnsupportedProtocol, client.get, "ftp://a.invalid/")
        pytest.raises(httpx.LocalProtocolError, client.get, server.url, headers={"A": "b\nc"})
    assert tally() == (0, 0)


@pytest.mark.parametrize(
    "run", [lambda main: asyncio.run(main()), trio.run], ids=["asyncio", "trio"]
)
def test_a_timeout_on_either_event_loop(breakers, server, run):
    async def main():
        async with breakers.wrap(httpx.AsyncClient(**QUICK), timeout=0.1) as client:
            with pytest.raises(CallTimeoutError):
                await client.get(f"{server.url}/drip-body")

    run(main)


def test_a_rejection_can_be_unpickled_in_a_new_process(breakers):
    breakers.control.force_open("a")
    with (
        breakers.wrap(httpx2.Client(**QUICK), "a") as client,
        pytest.raises(RejectedError) as caught,
    ):
        client.get("http://a.invalid/")
    source = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])))"
    assert "forced it open" in script(source, pickle.dumps(caught.value).hex()).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verify": False}, "Give verify to the client"),
        ({"timeuot": 1}, "did you mean timeout"),
        ({"fallback": asyncio.sleep}, "it is async and the call is not"),
    ],
)
def test_bad_options(breakers, options, message):
    with pytest.raises(ConfigError, match=message):
        breakers.wrap(httpx.Client(**QUICK), **options)


@both
@pytest.mark.parametrize("options", [{}, {"timeout": 30}], ids=["plain", "timeout"])
def test_a_request_cancelled_as_it_ends_frees_its_slot(package, breakers, options):
    class CancelledAtClose(package.AsyncByteStream):
        async def __aiter__(self):
            yield b"hello"

        async def aclose(self):
            asyncio.current_task().cancel()
            await asyncio.sleep(0)

    async def main():
        replies = [package.Response(200, stream=CancelledAtClose()), package.Response(204)]
        client = package.AsyncClient(transport=package.MockTransport(lambda _: replies.pop(0)))
        async with breakers.wrap(client, "a", max_concurrent=1, **options):
            await asyncio.wait([cancelled := asyncio.create_task(client.get("http://a.invalid/"))])
            assert (await client.get("http://a.invalid/")).status_code == 204
            assert cancelled.cancelled()

    asyncio.run(main())


@both
def test_a_blocking_reader_that_leaves_frees_its_slot(package, breakers, server):
    with breakers.wrap(package.Client(**QUICK), max_concurrent=1) as client:
        response = client.send(client.build_request("GET", f"{server.url}/drip-body"), stream=True)
        next(response.iter_raw())
        assert client.get(f"{server.url}/200").text == "hello"


@both
def test_a_mirror_is_not_blamed_for_the_error_being_handled(package, breakers, server):
    client = breakers.wrap(package.Client(**QUICK), lambda request: request.url.path[1:])
    with client:
        try:
            client.get(f"{server.url}/garbled")
        except package.DecodingError:
            assert [client.get(f"{server.url}/200").text for _ in range(6)] == ["hello"] * 6
    garbled, mirror = breakers.get("garbled").status(), breakers.get("200").status()
    assert (garbled.failures, mirror.calls, mirror.failures, mirror.state) == (1, 6, 0, "closed")


@both
def test_a_decoding_error_counts_though_it_is_caught_before_the_close(
    package, breakers, server, tally
):
    async def main():
        async with (
            breakers.wrap(package.AsyncClient(**QUICK)) as client,
            client.stream("GET", f"{server.url}/garbled") as response,
        ):
            with suppress(package.DecodingError):
                await response.aread()

    asyncio.run(main())
    assert tally() == (1, 1)


def test_a_copy_of_a_wrapped_client_outlives_it(breakers, server, tally):
    with copy.copy(breakers.wrap(httpx.Client(**QUICK))) as client:
        assert client.get(f"{server.url}/200").text == "hello"
    assert tally() == (1, 0)
