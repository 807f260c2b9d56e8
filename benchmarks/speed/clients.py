"""What each HTTP client pays for a breaker, on a loopback request."""

import asyncio
import subprocess
import sys
import urllib.request
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import aiohttp
import urllib3

from benchmarks.speed.turns import FLOOR, OURS, Batch, Rounds, race
from cb_core.registry.base import BaseRegistry
from tests.support.servers import free_port

ROUNDS, REQUESTS = 200, 10
PEER = "interlock-cb"


async def application(scope: Any, receive: Any, send: Any) -> None:
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]}
    )
    await send({"type": "http.response.body", "body": b"ok"})


@contextmanager
def keep_alive_server() -> Iterator[str]:
    port = free_port()
    options = [f"--port={port}", "--lifespan=off", "--log-level=info", "--no-access-log"]
    command = [sys.executable, "-m", "uvicorn", *options, f"{__name__}:application"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr or () if "running on" in line)
            yield f"http://127.0.0.1:{port}/"
        finally:
            process.terminate()


def _repeat(get: Callable[[], bytes], count: int) -> None:
    for _ in range(count):
        if get() != b"ok":
            raise AssertionError("the server gave a wrong answer")


async def _repeat_async(get: Callable[[], Awaitable[bytes]], count: int) -> None:
    for _ in range(count):
        if await get() != b"ok":
            raise AssertionError("the server gave a wrong answer")


def _race(batches: dict[str, Batch]) -> Rounds:
    return race(batches, ROUNDS, lambda _: REQUESTS)


def _race_async(runner: asyncio.Runner, gets: dict[str, Callable[[], Awaitable[bytes]]]) -> Rounds:
    def batch(get: Callable[[], Awaitable[bytes]], count: int) -> None:
        runner.get_loop().run_until_complete(_repeat_async(get, count))

    return _race({name: partial(batch, get) for name, get in gets.items()})


def httpx(name: str, breakers: BaseRegistry, url: str) -> Rounds:
    package, peer = import_module(name), import_module(f"interlock.integrations.{name}")
    transports = {
        FLOOR: package.HTTPTransport(),
        OURS: package.HTTPTransport(),
        PEER: peer.CircuitBreakerTransport(package.HTTPTransport()),
    }

    def get(client: Any) -> bytes:
        return bytes(client.get(url).content)

    clients = {who: package.Client(transport=each) for who, each in transports.items()}
    breakers.wrap(clients[OURS])
    return _race({who: partial(_repeat, partial(get, each)) for who, each in clients.items()})


def async_httpx(name: str, breakers: BaseRegistry, url: str) -> Rounds:
    package, peer = import_module(name), import_module(f"interlock.integrations.{name}")
    transports = {
        FLOOR: package.AsyncHTTPTransport(),
        OURS: package.AsyncHTTPTransport(),
        PEER: peer.AsyncCircuitBreakerTransport(package.AsyncHTTPTransport()),
    }

    async def get(client: Any) -> bytes:
        return bytes((await client.get(url)).content)

    clients = {who: package.AsyncClient(transport=each) for who, each in transports.items()}
    breakers.wrap(clients[OURS])
    with asyncio.Runner() as runner:
        times = _race_async(runner, {who: partial(get, each) for who, each in clients.items()})
        for client in clients.values():
            runner.run(client.aclose())
    return times


def aiohttp_session(breakers: BaseRegistry, url: str) -> Rounds:
    peer = import_module("interlock.integrations.aiohttp").CircuitBreakerMiddleware()
    middlewares = {FLOOR: [], OURS: [breakers.aiohttp_middleware()], PEER: [peer]}

    async def open_sessions() -> dict[str, aiohttp.ClientSession]:
        return {who: aiohttp.ClientSession(middlewares=own) for who, own in middlewares.items()}

    async def get(session: aiohttp.ClientSession) -> bytes:
        async with session.get(url) as response:
            return await response.read()

    with asyncio.Runner() as runner:
        sessions = runner.run(open_sessions())
        times = _race_async(runner, {who: partial(get, each) for who, each in sessions.items()})
        for session in sessions.values():
            runner.run(session.close())
    return times


class _PlainPool(urllib3.HTTPConnectionPool):
    urlopen = urllib3.HTTPConnectionPool.urlopen  # As it is before any hook.


class _PlainHandler(urllib.request.HTTPHandler):
    do_open = urllib.request.HTTPHandler.do_open


def hooked(name: str, breakers: BaseRegistry, url: str) -> Rounds:
    """`OUTGOING` alone reaches these two, and the peer has nothing for them."""
    plain_pools = urllib3.PoolManager()
    plain_pools.pool_classes_by_scheme = {"http": _PlainPool}
    direct = urllib.request.ProxyHandler({})

    def get(client: Any) -> bytes:
        return bytes(
            client.request("GET", url).data if name == "urllib3" else client.open(url).read()
        )

    pools = (plain_pools, urllib3.PoolManager())
    openers = (urllib.request.build_opener(direct, *more) for more in ([_PlainHandler], []))
    clients = zip((FLOOR, OURS), pools if name == "urllib3" else openers, strict=True)
    with breakers.instrument({"*": {}}):
        return _race({who: partial(_repeat, partial(get, each)) for who, each in clients})


SCENES: dict[str, Callable[[BaseRegistry, str], Rounds]] = {
    **{name: partial(httpx, name) for name in ("httpx", "httpx2")},
    **{f"{name}, async": partial(async_httpx, name) for name in ("httpx", "httpx2")},
    "aiohttp": aiohttp_session,
    **{name: partial(hooked, name) for name in ("urllib3", "urllib.request")},
}
