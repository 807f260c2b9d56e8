"""A program that uses aiohttp cannot tell that a breaker watches it."""

import asyncio
import gc
import io
import ssl
import warnings
from functools import partial

import aiohttp
import pytest

from tests.clients import differential
from tests.clients.differential import WATCHING, described, observe

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


async def outcome(work):
    try:
        return await work
    except Exception as error:
        return described(error)


async def fetch(request):
    async def read():
        async with request as response:
            return (
                (type(response), type(response.content), response.status, response.raw_headers),
                (await response.read(), str(response.url), [r.status for r in response.history]),
            )

    return await outcome(read())


async def open_connections(site):
    for _ in range(20):  # The loop closes sockets in its turns.
        await asyncio.sleep(0)
    return site.open_connections()


@program
async def whole_responses(new_session, site):
    paths = ("200", "204", "404", "503", "chunks", "gzip", "big", "until-close", "200")
    async with new_session() as session:
        seen = [await fetch(session.get(f"{site.url}/{path}")) for path in paths]
        seen.append(await fetch(session.get(f"{site.url}/gzip", auto_decompress=False)))
        return seen, await fetch(session.head(f"{site.url}/200")), await open_connections(site)


@program
async def errors(new_session, site):
    async with new_session(raise_for_status=True) as session:
        paths = ("cut", "cut-chunks", "garbled", "drop", "500")
        seen = [await fetch(session.get(f"{site.url}/{path}")) for path in paths]
        timeout = aiohttp.ClientTimeout(sock_read=0.02)
        return seen, await fetch(session.get(f"{site.url}/hang", timeout=timeout))


@program
async def uploads(new_session, site):
    async def pieces():
        yield b"one"
        yield b"two"

    with aiohttp.MultipartWriter(boundary="b") as parts:
        parts.append("part")
    async with new_session() as session:
        bodies = ({"a": "é"}, io.BytesIO(b"file"), pieces(), parts)
        return [await fetch(session.post(f"{site.url}/echo", data=body)) for body in bodies]


@program
async def tracing_and_middlewares(new_session, site):
    seen, tracing = [], aiohttp.TraceConfig()

    async def note(session, context, event):
        seen.append(type(event).__name__)

    async def read_first(request, handler):
        request.headers["Signature"] = request.url.path
        response = await handler(request)
        seen.append(await response.read())
        return response

    for name in dir(tracing):
        if name.startswith(("on_request", "on_response", "on_connection")):
            getattr(tracing, name).append(note)
    async with new_session(trace_configs=[tracing], middlewares=[read_first]) as session:
        urls = (f"{site.url}/302?Location=/200", f"{site.url}/drop")
        results = [await fetch(session.get(url)) for url in urls]
        return results, await fetch(session.get(f"{site.url}/200", middlewares=())), seen


@program
async def authentication(new_session, site):
    async def refresh(request, handler):
        if (response := await handler(request)).status != 401:
            return response
        request.headers["Authorization"] = "token"
        return await handler(request)

    seen, url = [], f'{site.url}/auth?WWW-Authenticate=Digest realm="r", nonce="n", qop="auth"'
    for flow in (aiohttp.DigestAuthMiddleware("ann", "secret"), refresh):
        async with new_session(middlewares=[flow]) as session:
            seen.append(await fetch(session.get(url)))
    async with new_session() as session:
        return seen, await fetch(session.get(f"http://ann:secret@{site.name}/auth"))


@program
async def cookies_and_redirects(new_session, site):
    async with new_session(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:
        urls = [f"{site.url}/{n}?Location=/echo&Set-Cookie=c{n}=1" for n in (302, 303, 307)]
        seen = [await fetch(session.post(url, data=b"order")) for url in urls]
        seen.append(await fetch(session.get(urls[0], allow_redirects=False)))
        seen.append(await fetch(session.get(urls[0], max_redirects=1)))
        return seen, sorted(cookie.key for cookie in session.cookie_jar)


@program
async def streamed_reads(new_session, site):
    async def joined(chunks):
        return b"".join([c[0] if isinstance(c, tuple) else c async for c in chunks])

    async with new_session() as session:
        seen = []
        for path in ("chunks", "gzip", "big"):
            for way in (aiohttp.StreamReader.iter_any, aiohttp.StreamReader.iter_chunks):
                async with session.get(f"{site.url}/{path}") as response:
                    seen += [await joined(way(response.content)), response.content.at_eof()]
        return seen


@program
async def partial_reads(new_session, site):
    async with new_session() as session:
        async with session.get(f"{site.url}/stall") as response:
            reader = response.content
            seen = [type(reader), response.connection.transport.get_extra_info("peername")]
            seen += [await reader.readline(), await reader.readexactly(2), reader.read_nowait()]
            seen += [await outcome(asyncio.wait_for(reader.read(1), 0.001)), reader.exception()]
            seen.append(await open_connections(site))
        return seen, await outcome(response.read()), await open_connections(site)


@program
async def abandoned_responses(new_session, site):
    async with new_session() as session:
        seen = []
        for leave in (aiohttp.ClientResponse.release, aiohttp.ClientResponse.close):
            for path in ("200", "stall"):
                leave(await session.get(f"{site.url}/{path}"))
                seen.append(await open_connections(site))
        response = await session.get(f"{site.url}/stall")
        reader = asyncio.create_task(outcome(response.read()))
        await open_connections(site)
        response.close()
        seen.append((await reader)[:2])
        with warnings.catch_warnings(record=True, action="always") as caught:
            await session.get(f"{site.url}/stall")  # Nothing refers to this response.
            seen.append(await open_connections(site))
            gc.collect(0)  # aiohttp keeps it in a cycle.
        return seen, [each.category for each in caught], await open_connections(site)


@program
async def proxies_and_tls(new_session, site):
    trusting = ssl.create_default_context(cafile=site.ca)
    async with new_session(proxy=f"http://ann:secret@{site.name}") as session:
        urls = (site.url, site.tls_url) * 2
        return [await fetch(session.get(f"{url}/200", ssl=trusting)) for url in urls]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with differential.serve(tmp_path_factory.mktemp("site")) as site:
        yield site


def wrapped(breakers, options, **arguments):
    return breakers.wrap(aiohttp.ClientSession(**arguments), **options)


def with_middleware(breakers, options, middlewares=(), **arguments):
    ours = breakers.aiohttp_middleware(**options)
    return aiohttp.ClientSession(middlewares=[ours, *middlewares], **arguments)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_sees_no_difference(name, site, make_registry):
    def run(new_session, context=None):
        async def main(site):
            result = await PROGRAMS[name](new_session, site)
            await open_connections(site)
            return result

        # When the session has ended, its TLS connections close at the server's pace.
        return observe(lambda site: asyncio.run(main(site)), site, context)[:2]

    expected = run(aiohttp.ClientSession)
    for way, options in WATCHING.items():
        breakers = make_registry()
        assert run(aiohttp.ClientSession, breakers.instrument({"*": options})) == expected, way
        assert breakers.control.statuses()
        for protect in (wrapped, with_middleware):
            breakers = make_registry()
            assert run(partial(protect, breakers, options)) == expected, (protect, way)
            assert breakers.control.statuses()
