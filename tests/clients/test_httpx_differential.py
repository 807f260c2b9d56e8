"""A program that uses httpx or httpx2 cannot tell that a breaker watches it.

Each program is written once, as a coroutine. With a blocking client it never suspends.
"""

import asyncio
import inspect
import io
import pickle
import ssl
import warnings
from contextlib import asynccontextmanager

import httpx
import httpx2
import pytest

from tests.clients import differential
from tests.clients.differential import WATCHING, described, observe

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def outcome(function, *args, **kwargs):
    try:
        return summary(await done(function(*args, **kwargs)))
    except Exception as error:
        return described(error)


def summary(result):
    if not isinstance(result, httpx.Response | httpx2.Response):
        return result
    return (
        (type(result), type(result.stream), result.status_code, result.headers.raw, result.content),
        (str(result.url), result.request.extensions, sorted(result.extensions)),
        (result.num_bytes_downloaded, result.is_closed, [str(each.url) for each in result.history]),
    )


class Kit:
    """Hides the differences between the blocking and the async interface."""

    def __init__(self, package, is_async, site, protect):
        self.package, self.is_async, self.site, self.url = package, is_async, site, site.url
        self._protect = protect

    def new_client(self, **options):
        kind = self.package.AsyncClient if self.is_async else self.package.Client
        return self._protect(kind(**{"verify": False, "trust_env": False, **options}))

    @asynccontextmanager
    async def client(self, **options):
        client = self.new_client(**options)
        try:
            yield client
        finally:
            await self.call(client, "close")

    async def stream(self, client, path):
        return await done(client.send(client.build_request("GET", self.url + path), stream=True))

    async def call(self, target, method):
        return await done(getattr(target, "a" * self.is_async + method)())

    def iterate(self, response, method, *args):
        return getattr(response, "a" * self.is_async + method)(*args)

    async def take(self, chunks):
        return await anext(chunks, None) if self.is_async else next(chunks, None)

    async def rest(self, chunks):
        return [each async for each in chunks] if self.is_async else list(chunks)

    def hook(self, function):
        return function if self.is_async else lambda value: without_a_loop(function(value))

    async def open_connections(self):
        for _ in range(20 * self.is_async):  # The loop closes sockets and generators in its turns.
            await asyncio.sleep(0)
        return self.site.open_connections()


def without_a_loop(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("It suspended.")


@program
async def whole_responses(kit):
    paths = ("200", "204", "404", "503", "chunks", "gzip", "until-close", "200")
    async with kit.client() as client:
        seen = [await outcome(client.get, f"{kit.url}/{path}") for path in paths]
        response = await done(client.get(f"{kit.url}/gzip"))
        seen += [pickle.loads(pickle.dumps(response)).text, sorted(vars(response))]
        return seen, await outcome(client.head, f"{kit.url}/200"), await kit.open_connections()


@program
async def errors(kit):
    async with kit.client() as client:
        paths = ("cut", "cut-chunks", "garbled", "drop")
        seen = [await outcome(client.get, f"{kit.url}/{path}") for path in paths]
        timeout = kit.package.Timeout(30, read=0.02)
        with pytest.raises(kit.package.ReadTimeout) as caught:
            await done(client.get(f"{kit.url}/hang", timeout=timeout))
        return seen, type(caught.value), caught.value.request.extensions


@program
async def uploads(kit):
    async def pieces():
        yield b"one"
        yield b"two"

    multipart = {"Content-Type": "multipart/form-data; boundary=b"}
    bodies = [
        {"json": {"a": 1}},
        {"data": {"a": "é"}},
        {"files": {"a": io.BytesIO(b"file")}, "headers": multipart},
        {"content": pieces() if kit.is_async else iter([b"one", b"two"])},
    ]
    async with kit.client() as client:
        return [await outcome(client.post, f"{kit.url}/echo", **body) for body in bodies]


@program
async def event_hooks(kit):
    seen = []

    async def sign(request):
        request.headers["Signature"] = request.url.path

    async def look(response):
        peer = response.extensions["network_stream"].get_extra_info("server_addr")
        seen.append((peer, response.is_closed, response.is_stream_consumed))
        if response.url.path == "/garbled":
            del response.headers["Content-Encoding"]
        elif response.status_code == 201:
            seen.append(await kit.call(response, "read"))
        elif response.status_code == 202:
            await kit.call(response, "close")
        response.raise_for_status()

    hooks = {"request": [kit.hook(sign)], "response": [kit.hook(look)]}
    async with kit.client(event_hooks=hooks) as client:
        paths = ("200", "garbled", "201", "202", "500")
        return [await outcome(client.get, f"{kit.url}/{path}") for path in paths], seen


@program
async def authentication(kit):
    class Refreshing(kit.package.Auth):
        requires_response_body = True

        def auth_flow(self, request):
            if (yield request).status_code == 401:
                token = yield kit.package.Request("POST", f"{kit.url}/echo", content=b"token")
                request.headers["Authorization"] = token.text
                yield request

    url = f'{kit.url}/auth?WWW-Authenticate=Digest realm="r", nonce="n", qop="auth"'
    async with kit.client() as client:
        flows = (("ann", "secret"), kit.package.DigestAuth("ann", "secret"), Refreshing())
        return [await outcome(client.put, url, content=b"order", auth=flow) for flow in flows]


@program
async def cookies_and_redirects(kit):
    async with kit.client(follow_redirects=True) as client:
        urls = [f"{kit.url}/{n}?Location=/echo&Set-Cookie=c{n}=1" for n in (302, 303, 307)]
        seen = [await outcome(client.post, url, content=b"order") for url in urls]
        first = await done(client.get(urls[0], follow_redirects=False))
        return seen, await outcome(client.send, first.next_request), dict(client.cookies)


@program
async def streamed_reads(kit):
    seen = []
    async with kit.client() as client:
        for path in ("/chunks", "/gzip", "/garbled", "/cut"):
            for way in (("iter_raw", 5), ("iter_bytes", 5), ("iter_text", 5), ("iter_lines",)):
                response = await kit.stream(client, path)
                seen += [await outcome(kit.rest, kit.iterate(response, *way)), response.is_closed]
                seen.append(await outcome(kit.call, response, "read"))
                await kit.call(response, "close")
    return seen


@program
async def partial_reads(kit):
    async with kit.client() as client:
        response = await kit.stream(client, "/stall")
        chunks = kit.iterate(response, "iter_bytes")
        seen = [await kit.take(chunks), await kit.open_connections()]
        await kit.call(response, "close")
        seen += [await kit.open_connections(), await outcome(kit.rest, chunks)]
        return seen, await outcome(client.get, f"{kit.url}/200")


@program
async def abandoned_responses(kit):
    async with kit.client() as client:
        await kit.call(await kit.stream(client, "/stall"), "close")
        seen = [await kit.open_connections()]
        response = await kit.stream(client, "/stall")
        await kit.take(kit.iterate(response, "iter_raw"))
        seen += [await kit.open_connections(), response.is_closed]
        await kit.stream(client, "/stall")
        return seen, await kit.open_connections()


@program
async def an_abandoned_client(kit):
    client = kit.new_client()
    seen = await outcome(client.get, f"{kit.url}/200")
    if kit.is_async or kit.package is httpx:  # Only the collector would free their connections.
        return seen, await kit.call(client, "close")
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        del client
    return seen, await kit.open_connections()


@program
async def closed_by_another_task(kit):
    async with kit.client() as client:
        response = await kit.stream(client, "/stall")
        if not kit.is_async:
            return await outcome(response.close)
        reader = asyncio.create_task(outcome(response.aread))
        await kit.open_connections()
        return await outcome(response.aclose), (await reader)[0]


@program
async def proxies_and_tls(kit):
    trusting = ssl.create_default_context(cafile=kit.site.ca)
    async with kit.client(proxy=f"http://ann:secret@{kit.site.name}", verify=trusting) as client:
        seen = [await outcome(client.get, f"{url}/200") for url in (kit.url, kit.site.tls_url) * 2]
    async with kit.client(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)) as client:
        seen.append(await outcome(client.get, f"{kit.site.tls_url}/200"))
    assert not any(await kit.open_connections())
    return seen


@program
async def extensions_and_own_transports(kit):
    seen = []
    base = kit.package.AsyncHTTPTransport if kit.is_async else kit.package.HTTPTransport

    class Logging(base):
        def handle_request(self, request):
            seen.append(request.content)
            return super().handle_request(request)

        async def handle_async_request(self, request):
            seen.append(request.content)
            return await super().handle_async_request(request)

    async def trace_async(event, info):
        seen.append(event)

    trace = {"trace": trace_async if kit.is_async else lambda event, info: seen.append(event)}
    async with kit.client(mounts={"http://": Logging(verify=False)}) as client:
        response = await done(client.post(f"{kit.url}/echo", content=b"order", extensions=trace))
    return seen, response.text


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with differential.serve(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("is_async", [False, True], ids=["blocking", "async"])
@pytest.mark.parametrize("package", [httpx, httpx2], ids=["httpx", "httpx2"])
def test_a_program_sees_no_difference(package, is_async, name, site, make_registry):
    def run(protect=lambda client: client, context=None):
        async def main(site):
            kit = Kit(package, is_async, site, protect)
            return await PROGRAMS[name](kit), await kit.open_connections()

        return observe(
            lambda site: (asyncio.run if is_async else without_a_loop)(main(site)), site, context
        )

    expected = run()
    for way, options in WATCHING.items():
        hooked, wrapped = make_registry(), make_registry()
        assert run(context=hooked.instrument({"*": options})) == expected, f"OUTGOING, {way}"
        assert run(lambda c, b=wrapped, o=options: b.wrap(c, **o)) == expected, f"wrap, {way}"
        assert hooked.control.statuses() and wrapped.control.statuses()
