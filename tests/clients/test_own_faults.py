"""What the calling program does to its own request is not the host's failure."""

import asyncio
import gc
import io
import socket
import struct
import time
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import aiohttp
import httpx
import pytest
import requests
import urllib3
from django.http import UnreadablePostError

from cb_core import CallTimeoutError
from tests.clients import drivers
from tests.support import http

GUARDS = pytest.mark.parametrize("guards", [{}, {"timeout": "1h", "retries": 1}], ids=len)
ASYNC = (drivers.AsyncHttpx, drivers.AsyncHttpx2, drivers.Aiohttp)


@pytest.fixture
def hooked(breakers):
    def hooked(kind, **options):
        stack.enter_context(breakers.instrument({"*": options}))
        return stack.enter_context(closing(kind()))

    with ExitStack() as stack:
        yield hooked


def source_for(kind, chunks):
    async def relay():
        for chunk in chunks:
            yield chunk

    return relay() if kind in ASYNC else chunks


def failures(breakers, name):
    return breakers.control.status(name).failures


@GUARDS
@pytest.mark.parametrize("kind", drivers.HOOKED)
@pytest.mark.parametrize("error", [KeyError, FileNotFoundError, UnreadablePostError])
def test_an_upload_whose_source_breaks(hooked, server, tally, kind, guards, error):
    def chunks():
        yield b"a"
        raise error("the source broke")

    client = hooked(kind, **guards)
    client.send(f"{server.url}/200")  # The next takes the fast path, if it has no guard.
    with pytest.raises(Exception, match=r"the source broke|Can not write|Failed to send"):
        client.send(f"{server.url}/hang", "POST", source_for(kind, chunks()))
    assert tally() == (1, 0)


class Visitor(io.RawIOBase):
    """The stream of a request whose visitor has left."""

    def readinto(self, buffer):
        raise ConnectionResetError


@pytest.mark.parametrize("kind", [drivers.Requests, drivers.Urllib3, drivers.Urllib])
@pytest.mark.parametrize("shape", [lambda file: file, lambda file: iter(lambda: file.read(9), b"")])
def test_an_upload_from_a_file_that_breaks(hooked, server, tally, kind, shape):
    client = hooked(kind)
    with pytest.raises((OSError, urllib3.exceptions.ProtocolError)):
        client.send(f"{server.url}/hang", "POST", shape(Visitor()))
    assert tally() == (0, 0)


@pytest.mark.parametrize("kind", drivers.HOOKED)
def test_a_cut_download_that_is_passed_on_is_its_own_hosts_failure(hooked, breakers, server, kind):
    client = hooked(kind)
    with http.serve() as origin:
        download = requests.get(f"{origin.url}/cut", stream=True)
        with pytest.raises(Exception, match=r"IncompleteRead|Can not write"):
            client.send(f"{server.url}/hang", "POST", source_for(kind, download.iter_content(1)))
    assert (failures(breakers, origin.name), failures(breakers, server.name)) == (1, 0)


@pytest.mark.parametrize("kind", drivers.HOOKED)
def test_a_host_that_hangs_up_on_an_upload_has_failed(hooked, breakers, kind):
    class HangsUp(http.Handler):
        def do_POST(self):
            self.close_connection = True

    endless = iter(lambda: bytes(2**16), None)
    with http.serve(handler=HangsUp) as host, suppress(Exception):
        hooked(kind).send(host.url, "POST", source_for(kind, endless))
    assert failures(breakers, host.name) == 1


def test_a_wrong_content_length(breakers, server, tally):
    with closing(drivers.Httpx(breakers)) as client, pytest.raises(Exception, match="Too much"):
        client.send(f"{server.url}/hang", "POST", b"long", {"Content-Length": "1"})
    assert tally() == (0, 0)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


@GUARDS
def test_closing_an_httpx_client_during_a_request(breakers, server, tally, guards):
    async def main():
        async with httpx.AsyncClient(verify=False, timeout=None) as client:
            breakers.wrap(client, **guards)
            pending = asyncio.create_task(client.get(f"{server.url}/hang"))
            await until(lambda: server.hits)
        with pytest.raises(httpx.ReadError):
            await pending

    asyncio.run(main())
    assert (tally()[1], server.hits) == (0, 1)


@GUARDS
def test_closing_an_aiohttp_session_during_a_request(breakers, server, tally, guards):
    async def main():
        async with aiohttp.ClientSession() as session:
            breakers.wrap(session, **guards)
            pending = asyncio.ensure_future(session.get(f"{server.url}/hang"))
            await until(lambda: server.hits)
        with pytest.raises(aiohttp.ClientConnectionError):
            await pending

    asyncio.run(main())
    assert tally() == (0, 0)


def test_closing_an_aiohttp_session_frees_an_unread_responses_slot(breakers, server, tally):
    async def main():
        async with aiohttp.ClientSession() as session:
            breakers.wrap(session, name="a", max_concurrent=1)
            response = await session.get(f"{server.url}/stall")
        async with aiohttp.ClientSession() as session:
            breakers.wrap(session, name="a", max_concurrent=1)
            async with session.get(f"{server.url}/200") as second:
                await second.read()
        response.close()

    asyncio.run(main())
    assert tally() == (2, 0)


def test_a_reset_counts_and_logs_nothing_though_aiohttp_has_yet_to_read_it(breakers, tally, caplog):
    async def reset_later(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
        await has_head.wait()
        abruptly = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, abruptly)
        writer.transport.abort()

    async def main():
        host = await asyncio.start_server(reset_later, "127.0.0.1")
        url = f"http://127.0.0.1:{host.sockets[0].getsockname()[1]}"
        async with host, breakers.wrap(aiohttp.ClientSession()) as session, session.get(url):
            has_head.set()
            await until(lambda: tally() == (1, 1))

    has_head = asyncio.Event()
    asyncio.run(main())
    gc.collect()
    assert "never retrieved" not in caplog.text


@pytest.mark.parametrize("kind", drivers.HOOKED)
def test_a_timeout_that_the_reader_used_up(hooked, breakers, server, monkeypatch, kind):
    paused = [0]
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + paused[0])
    monkeypatch.setattr("cb_core.outgoing.body.time", clock)
    client = hooked(kind, timeout="1h")
    with client.stream(f"{server.url}/drip-body") as read:
        read()
        paused[0] = 3600
        with pytest.raises(CallTimeoutError):
            b"".join(iter(read, b""))
    status = breakers.control.status(server.name)
    assert (status.failures, status.timeouts) == (0, 1)
