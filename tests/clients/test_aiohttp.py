"""What only aiohttp has: it repeats a request by itself, and bodies arrive without being read."""

import asyncio
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler

import aiohttp
import pytest

from cb_core import find_rejection
from tests.clients import drivers
from tests.support import http


class DropsWhenReused(BaseHTTPRequestHandler):
    """Like a server whose keep-alive time ends just as the next request comes."""

    protocol_version = "HTTP/1.1"
    is_reused = False

    def do_GET(self):
        self.server.hits += 1
        if self.is_reused or self.path == "/drop":
            self.close_connection = True
        else:
            self.is_reused = True
            self.wfile.write(b"HTTP/1.1 204 No Content\r\n\r\n")

    do_PUT = do_POST = do_GET


@pytest.fixture
def dropping():
    with http.serve(handler=DropsWhenReused) as server:
        yield server


@pytest.fixture(params=["middleware", "wrap", "OUTGOING"])
def connect(request, breakers):
    def connect(**options):
        if request.param == "OUTGOING":
            stack.enter_context(breakers.instrument({"*": options}))
            return stack.enter_context(closing(drivers.Aiohttp()))
        kind = drivers.WrappedAiohttp if request.param == "wrap" else drivers.Aiohttp
        return stack.enter_context(closing(kind(breakers, **options)))

    with ExitStack() as stack:
        yield connect


@pytest.mark.parametrize("options", [{}, {"timeout": 30}], ids=["plain", "timeout"])
def test_a_drop_that_aiohttp_mends_is_no_failure(connect, dropping, tally, options):
    client = connect(**options)
    assert [client.send(dropping.url).status for _ in range(40)] == [204] * 40
    assert (tally(), dropping.hits) == ((40, 0), 79)


@pytest.mark.parametrize(("method", "hits"), [("GET", 4), ("POST", 2)])
@pytest.mark.parametrize("timeout", [30, None])
def test_a_drop_that_reaches_the_caller_is_one_failure(
    connect, dropping, tally, method, hits, timeout
):
    client = connect()
    for _ in range(2):
        with pytest.raises(aiohttp.ServerDisconnectedError):
            client.send(f"{dropping.url}/drop", method, timeout=timeout)
    assert (tally(), dropping.hits) == ((2, 2), hits)


def test_a_refused_repeat_of_a_write_does_not_say_that_it_never_ran(breakers, dropping):
    async def force_open_after_a_drop(request, handler):
        try:
            return await handler(request)
        except aiohttp.ServerDisconnectedError:
            breakers.control.force_open("a")
            raise

    async def main():
        session = aiohttp.ClientSession(middlewares=[force_open_after_a_drop])
        async with breakers.wrap(session, "a"):
            await session.put(f"{dropping.url}/drop")

    with pytest.raises(aiohttp.ClientConnectionError, match="was sent") as caught:
        asyncio.run(main())
    assert find_rejection(caught.value) is None


def test_a_reader_that_is_cancelled_is_no_success(breakers, server, tally):
    async def read(response):
        async with asyncio.timeout(0):
            await response.read()

    with (
        closing(drivers.Aiohttp(breakers)) as client,
        client.entered(client.client.get(f"{server.url}/stall")) as response,
    ):
        pytest.raises(TimeoutError, client.run, read(response))
    assert tally() == (0, 0)
